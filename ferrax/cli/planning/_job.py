"""A fine-tuning job, and the memory that each way to run it takes."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ferrax import data, nn, train
from ferrax._util.nodes import count_bytes, count_weights
from ferrax.cli._language import require_language_model
from ferrax.cli._output import BadInput
from ferrax.cli.planning._machine import Machine, mesh_of
from ferrax.data.text.packer import Shape
from ferrax.models import loading
from ferrax.nn.linear import GroupedLinear, matrix_shape
from ferrax.nn.lora import adaptable_layers
from ferrax.train import lowering

_TOKENS_OF_AN_UPDATE = 8192
_RECOMPUTED = {
    False: "no recomputation",
    True: "each block recomputed",
    "offload": "each block recomputed from its input in host memory",
}


class Settings(NamedTuple):
    """One way to run a job. `rows` go through each device at a time."""

    quantize: str | None
    remat: bool | str
    rows: int

    def __str__(self) -> str:
        return ", ".join(
            (
                "weights quantized to 4 bits (NF4)" if self.quantize else "weights not quantized",
                _RECOMPUTED[self.remat],
                f"{self.rows} {'row' if self.rows == 1 else 'rows'} at a time",
            )
        )


class Need(NamedTuple):
    """The bytes that a run takes.

    Attributes:
        held: On the device throughout: the weights, the adapters and the optimizer's state.
        temporary: On the device during a step.
        offloaded: In pinned host memory during a step.
        spare: On the host, for the last good state and for writing a checkpoint.
        is_counted: These are XLA's figures for the compiled step, and not an estimate.
        failure: Why XLA could not count them, if it was asked to.
    """

    held: int
    temporary: int
    offloaded: int
    spare: int
    is_counted: bool = False
    failure: str = ""

    @property
    def device(self) -> int:
        return self.held + self.temporary


def most_rows(machine: Machine, length: int) -> int:
    """The rows that keep a device busy. More at a time are no faster."""
    return max((512 if machine.platform == "cpu" else 2048) // length, 1)


def rows_of_an_update(
    machine: Machine, length: int, batch_size: int | None, tokens: float = math.inf
) -> int:
    """The rows that a device gets in an update on a file of `tokens`."""
    wanted = batch_size or max(int(min(tokens / 32, _TOKENS_OF_AN_UPDATE)) // length, 1)
    each, most = math.ceil(wanted / machine.devices), most_rows(machine, length)
    return each if batch_size or each < most else each - each % most


def _objective(model: Any, batch: Any) -> jax.Array:
    return model.loss(**batch)


def scoring(beta: float | None) -> dict[str, Any]:
    """The arguments that `evaluate` and `fit` share: for preferences if there is a `beta`."""
    if beta is None:
        return {"objective": _objective, "batch_weight": data.count_targets}
    return {"objective": train.dpo_objective(beta), "batch_weight": data.count_pairs}


@dataclasses.dataclass(frozen=True)
class Job:
    """Train a model on `rows` of `length` tokens for each device and update.

    Attributes:
        rank: Of the adapters, or `None` to train every weight, in float32.
        beta: Of DPO, if the rows hold preferences.
        shape: That of the epoch's rows, if it is known. Otherwise every token may be learned.
        shards: The number of devices over which the weights and the optimizer's state are split.
    """

    source: str
    revision: str | None
    dtype: str
    rank: int | None
    alpha: float | None
    targets: list[str] | None
    length: int
    rows: int
    beta: float | None = None
    shards: int = 1
    shape: Shape | None = None
    _models: dict[str | None, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls,
        args: argparse.Namespace,
        revision: str | None,
        dtype: str,
        length: int,
        rows: int,
        devices: int,
        beta: float | None = None,
    ) -> "Job":
        given = [x for x in ("rank", "alpha", "targets") if getattr(args, x) is not None]
        if args.full and given:
            raise BadInput(f"--full trains no adapters. Leave out --{given[0]}.")
        targets = None if "all-linear" in (args.targets or ()) else args.targets
        rank, alpha = (None, None) if args.full else (args.rank or 8, args.alpha or 16.0)
        shards = devices if args.full else 1
        return cls(args.model, revision, dtype, rank, alpha, targets, length, rows, beta, shards)

    @property
    def is_full(self) -> bool:
        return self.rank is None

    @property
    def work(self) -> float:
        """That of an epoch, to compare with the same job in other rows."""
        return self.shape.work if self.shape else 1

    def most_at_a_time(self, machine: Machine) -> int:
        """The most rows that are worth running at once, and that divide an update."""
        most = min(self.rows, most_rows(machine, self.length))
        return next(n for n in range(most, 0, -1) if self.rows % n == 0)

    @property
    def dtypes(self) -> dict[str, Any]:
        """The arguments that load the model. Most updates are too small for half precision."""
        if self.is_full:
            return {"dtype": jnp.dtype(self.dtype), "param_dtype": jnp.dtype("float32")}
        return {"param_dtype": jnp.dtype(self.dtype)}

    @property
    def precision(self) -> str | None:
        """That of `fit`, which then scales the loss."""
        return "float16" if self.dtype == "float16" else None

    def adapt(self, model: Any, seed: int = 0) -> Any:
        if self.rank and self.alpha:
            nn.add_lora(model, self.rank, self.alpha, self.targets, rngs=nnx.Rngs(seed))
        return model

    def trained(self, model: Any) -> Any:
        return nnx.state(model, nnx.Param if self.is_full else nnx.LoRAParam)

    def parameter_counts(self, model: Any) -> dict[str, int]:
        trained = sum(x.size for x in jax.tree.leaves(self.trained(model)))
        return {"parameters": count_weights(model), "trained_parameters": trained}

    def describe(self, say: Callable[..., None], model: Any) -> None:
        total, trained = self.parameter_counts(model).values()
        if self.is_full:
            split = f", split over {self.shards} devices" * (self.shards > 1)
            say("weights", f"all {total:,} are trained, and held in float32{split}")
        else:
            say("adapters", f"rank {self.rank}, {trained:,} of {total:,} parameters")

    def training(self, settings: Settings, rate: float = 1e-4, updates: int = 100) -> Any:
        """The arguments of `fit` that shape its step."""
        warmup = math.ceil(updates / 20)
        schedule = optax.warmup_cosine_decay_schedule(
            rate / 10, rate, warmup, updates + 1, rate / 10
        )
        return scoring(self.beta) | {
            "optimizer": optax.adam(schedule),
            "accumulate": self.rows // settings.rows,
            "clip_norm": 1.0,
            "precision": self.precision,
            "shard_state": self.shards > 1,
        }

    def abstract(self, settings: Settings) -> Any:
        """The model with its adapters, and no weights."""
        if (model := self._models.get(settings.quantize)) is None:
            options: Any = {"quantize": settings.quantize, "revision": self.revision}
            base = loading.abstract(self.source, **self.dtypes, **options)
            require_language_model(base, self.source)
            model = self._models[settings.quantize] = nnx.eval_shape(self.adapt, base)
        model.remat = settings.remat
        return model

    def lower(self, settings: Settings, device: Any) -> jax.stages.Lowered:
        """The step for one device or, if the state is split, for all that JAX has."""
        rows = jax.ShapeDtypeStruct((settings.rows * self.shards, self.length), jnp.int32)
        layout = "subtree_sizes" if self.shape and self.shape.is_tree else "segment_ids"
        batch = dict.fromkeys(("token_ids", "targets", layout), rows)
        if self.shape and self.shape.targets < self.shape.length:
            width = min(self.shape.targets, self.length)
            batch["target_indices"] = rows.update(shape=(len(rows), width))
        if self.beta is not None:
            batch |= {"pair_ids": rows, "reference": rows.update(dtype=jnp.float32)}
        options = self.training(settings) | {"device": device, "mesh": mesh_of(self.shards)}
        return lowering.lower_step(self.abstract(settings), batch, **options)

    def count(self, settings: Settings, machine: Machine) -> Need:
        """Compile the step that `fit` would run."""
        with machine.compiling() as backend:
            step = self.lower(settings, backend.devices()[0])
            memory = step.compile().memory_analysis()
        assert memory is not None
        lent, spare = (n // self.shards for n in lowering.bytes_beside_step(step))
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        held += lent - memory.alias_size_in_bytes
        temporary, offloaded = memory.temp_size_in_bytes, memory.host_temp_size_in_bytes
        return Need(held, temporary, offloaded, spare, is_counted=True)

    def estimate(self, settings: Settings) -> Need:
        """A rough figure that takes no compiler. `benchmarks/qlora.py` compares it with XLA's."""
        model, item = self.abstract(settings), jnp.dtype(self.dtype).itemsize
        trained, weights = (
            count_bytes(x) // self.shards for x in (self.trained(model), nnx.state(model))
        )
        state = trained * (3 + (self.rows > settings.rows))  # with Adam's two, and a sum
        tokens, width = settings.rows * self.length, model._output.features
        blocks, outputs, largest = _layer_sizes(model)
        inputs = tokens * blocks * (width * item + 4 * (self.dtype == "float16"))  # and a scale
        block = tokens * outputs // blocks * item
        temporary = {False: block * blocks, True: inputs, "offload": 0}[settings.remat]
        temporary += 2 * trained + largest * item + block + model.vocab_size * 1024 * 4
        offloaded = inputs if settings.remat == "offload" else 0
        beside = lowering.Bytes.beside(trained, state)
        return Need(weights + state - trained + beside.device, temporary, offloaded, beside.host)


def _layer_sizes(model: Any) -> tuple[int, int, int]:
    """The number of blocks, the outputs of their products for a token, and the largest kernel."""
    config = getattr(model, "config", None)
    outputs = largest = 0
    for layer in adaptable_layers(model).values():
        *stack, inputs, width = matrix_shape(layer)
        if isinstance(layer, GroupedLinear):
            inputs, stack[-1] = inputs * stack[-1], model.config.mixture.active
        outputs, largest = outputs + math.prod(stack) * width, max(largest, inputs * width)
    return config.num_layers if config else len(model.blocks), outputs, largest
