"""What the command's options, the model and an earlier run leave to choose from."""

import argparse
import itertools
from collections.abc import Mapping
from typing import Any

from ferrax.cli._language import quantization
from ferrax.cli._output import BadInput
from ferrax.cli.planning._job import Settings
from ferrax.cli.planning._machine import Machine
from ferrax.models import families
from ferrax.models.pretrained.hub import Pretrained

_MAX_LENGTH = 2048


def max_length(given: int | None, source: Pretrained) -> int:
    config = families.text_config(source.config, source.name)
    context = config.get("max_position_embeddings") or config.get("n_positions")
    if not isinstance(context, int):
        return given or _MAX_LENGTH
    if (given or 0) > context:
        raise BadInput(f"The model's context holds {context:,} tokens. Lower --max-length to that.")
    return given or min(context, _MAX_LENGTH)


def allowed(
    args: argparse.Namespace,
    source: Pretrained,
    machine: Machine,
    most_rows: int,
    stored: Mapping[str, Any],
) -> list[Settings]:
    """A run keeps its `stored` weights and batches. Recomputing changes no result."""
    quantize = quantization(source, args.quantize or stored.get("quantize"))
    if args.full and quantize == "nf4":
        raise BadInput(
            "Weights in 4 bits cannot be trained. Leave out --full, or give it a model that is "
            "not quantized, and no --quantize."
        )
    storage = [None] if args.full else [x for x in (None, "nf4") if quantize in (None, x or "none")]

    if args.offload and args.remat is False:
        raise BadInput("--offload recomputes each block. Leave out --no-remat.")
    is_llama = source.config.get("model_type") in families.BY_TYPE
    if args.offload and not is_llama:
        raise BadInput(f"The blocks of {source.name} cannot be offloaded. Leave out --offload.")
    can_offload = is_llama and machine.platform != "cpu"
    remat: list[bool | str] = [False, True] if args.remat is None else [args.remat]
    if args.offload:
        remat = ["offload"]
    elif args.offload is None and can_offload and True in remat:
        remat.append("offload")

    rows = [n for n in range(1, most_rows + 1) if most_rows % n == 0]
    if stored:  # before version 3, a run took the most
        total = stored.get("rows", most_rows * machine.devices)
        for count in (total, stored.get("batch_size", total)):
            if count % machine.devices:
                raise BadInput(
                    f"The run was started with batches of {count}, which {machine.devices} devices "
                    "cannot share. Resume it on as many devices as it had, or use another --out."
                )
        rows = [total // machine.devices]
    return list(itertools.starmap(Settings, itertools.product(storage, remat, rows)))
