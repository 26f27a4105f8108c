"""The loop of `fit` against a bare one. With --sharded, its step compiled for eight H100s."""

import argparse
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from harness import hardware, markdown
from overheads import bare, step_of
from workloads import with_optimizer

import ferrax as fx
from ferrax.train.loop._frozen import trained_paths
from ferrax.train.loop._objective import Objective
from ferrax.train.loop._sharding import Layout
from ferrax.train.loop._step import Settings, Steps

RNG = np.random.default_rng(0)
# The inputs and hidden sizes of an MLP, its batch size, and the steps in an epoch.
MODELS = {
    "tiny": (16, [16], 32, 1000),
    "mlp": (784, [256, 128], 128, 300),
    "wide": (1024, [2048, 2048], 64, 100),
}


def against_a_loop(name: str, *callbacks: Any, **options: Any) -> str:
    """The median ratio of an epoch of `fit` to one of a bare donating loop, taken in turns."""
    inputs, hidden, size, steps = MODELS[name]
    data = (
        RNG.normal(size=(size * steps, inputs)).astype(np.float32),
        RNG.integers(0, 10, size * steps),
    )

    def model() -> nnx.Module:
        return fx.models.MLP(inputs, hidden, 10, rngs=nnx.Rngs(0))

    call = bare(step_of(fx), with_optimizer(model()), donate=True)
    marks, ratios = [time.perf_counter()], []

    def a_bare_epoch(run: fx.train.Run) -> None:
        start = time.perf_counter()
        jax.block_until_ready([call(*batch) for batch in fx.data.batches(data, size, seed=0)])
        marks.append(time.perf_counter())
        ratios.append((start - marks[-2]) / (marks[-1] - start))

    options |= {"loss": fx.losses.cross_entropy, "optimizer": optax.adamw(1e-3), "progress": False}
    fx.fit(
        model(), data, epochs=8, batch_size=size, callbacks=[*callbacks, a_bare_epoch], **options
    )
    return f"{np.median(ratios[1:]):.2f}x"


def loops() -> str:
    rows = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            logged = against_a_loop(name, fx.train.TensorBoard(folder))
        metrics = against_a_loop(name, metrics=["grad_norm", "learning_rate"])
        rows.append([name, against_a_loop(name), logged, metrics])
    return markdown(["Model", "fit", "With TensorBoard", "With grad_norm and learning_rate"], rows)


def memory_of_a_long_run() -> str:
    import psutil

    sizes = []
    fx.fit(
        nnx.Linear(8, 2, rngs=nnx.Rngs(0)),
        (RNG.normal(size=(40_000, 8)), RNG.integers(0, 2, 40_000)),
        loss=fx.losses.cross_entropy,
        optimizer=optax.adamw(1e-3),
        batch_size=4,
        callbacks=[lambda run: sizes.append(psutil.Process().memory_info().rss / 2**20)],
        progress=False,
    )
    return f"Resident memory: {sizes[0]:.0f} MiB at step 10,000 and {sizes[-1]:.0f} MiB at 100,000."


def annotate_for_tensor_parallelism(model: fx.models.GPT) -> None:
    """Split each block by heads and by hidden units, and the embedding by tokens."""
    model.tokens.embedding.set_metadata(out_sharding=("model", None))
    for block in model.blocks:
        attention = block.attention
        for layer in attention.query, attention.key, attention.value:
            layer.kernel.set_metadata(out_sharding=(None, "model", None))
        attention.out.kernel.set_metadata(out_sharding=("model", None, None))
        block.mlp_in.kernel.set_metadata(out_sharding=(None, "model"))
        block.mlp_out.kernel.set_metadata(out_sharding=("model", None))


def sharded_step(
    data: int,
    tensor: int,
    split: bool = True,
    *,
    width: int = 2048,
    depth: int = 4,
    length: int = 1024,
    vocabulary: int = 50_304,
) -> tuple[int, Any]:
    """The bytes of a GPT's weights and AdamW state, and the memory of one H100 in its step."""
    sizes = {"context_length": length, "features": width, "num_heads": width // 128}
    model = nnx.eval_shape(
        lambda: fx.models.GPT(vocabulary, num_layers=depth, rngs=nnx.Rngs(0), **sizes)
    )
    if tensor > 1:
        annotate_for_tensor_parallelism(model)
    with fx.target("h100") as target:
        devices = np.reshape(target.devices(data * tensor), (data, tensor))
        layout = Layout.of(model, jax.sharding.Mesh(devices, ("data", "model")), split=split)
        objective = Objective.of(fx.losses.cross_entropy, None, ())
        settings = Settings(clip_norm=1.0, dtype=jnp.dtype(jnp.bfloat16), layout=layout)
        steps = Steps(model, objective, optax.adamw(1e-3), trained_paths(model, ()), settings)
        rows = jax.NamedSharding(layout.mesh, jax.P(layout.data_axes))
        ids = jax.ShapeDtypeStruct((8, length), jnp.int32, sharding=rows)
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            compiled = steps.lower((ids, ids)).compile()
    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(steps.shapes))
    return whole, compiled.memory_analysis()


def sharded() -> str:
    rows = []
    for data, tensor, split in (8, 1, False), (8, 1, True), (1, 8, False), (4, 2, True):
        whole, memory = sharded_step(data, tensor, split)
        held, temporary = memory.alias_size_in_bytes, memory.temp_size_in_bytes
        cells = f"{held / whole:.3f}", f"{held / 2**30:.2f}", f"{temporary / 2**30:.2f}"
        rows.append([f"{data} x {tensor}", str(split), *cells])
    header = ["Data x model", "shard_state", "Share of the state", "State, GiB", "Temporaries, GiB"]
    return markdown(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="needs the extra named target")
    if parser.parse_args().sharded:
        print(f"jax {jax.__version__}, compiled and not run", sharded(), sep="\n")
    else:
        print(hardware(), loops(), memory_of_a_long_run(), sep="\n")
