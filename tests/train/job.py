"""A run with every kind of state. Tests import it, and start it as a process to kill."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import ferrax as fx

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(43, 8)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


def build(width=8):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(8, width, use_bias=False, rngs=rngs),
        nnx.BatchNorm(width, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(width, 2, rngs=rngs),
    )


def run(model, data=(X, Y), **options):
    """The history and the final state, as lists of numbers."""
    defaults = {
        "loss": fx.losses.cross_entropy,
        "optimizer": optax.sgd(optax.linear_schedule(0.2, 0.1, 30), momentum=0.9),
        "epochs": 3,
        "batch_size": 16,
        "progress": False,
    }
    history = fx.fit(model, data, **defaults | options)
    state = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
    whole = (fx.train.loop._sharding.on_host(x).ravel().tolist() for x in state)
    return [*history.values(), *whole]


def shares(process):
    """This process's half of fixed batches. The last one does not divide among four devices."""
    return [(X[rows][process::2], Y[rows][process::2]) for rows in (slice(32), slice(32, 42))]


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if largest := options.pop("largest_file", None):
        import resource

        sys.dont_write_bytecode = True  # a later import would leave a truncated cache for good
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    if "process" in options:
        process, address = options.pop("process"), options.pop("address")
        result = Path(options.pop("result"))  # Gloo writes to standard output too
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            address,
            2,
            process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        options["mesh"] = jax.make_mesh((4,), ("data",))
        run(build(), **options | {"epochs": 1})
        own = run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), shares(process), mesh=options["mesh"])
        # The first axis spans the processes, and splits the kernel and not the batch.
        split = {"out_sharding": (None, "model"), "eager_sharding": False}
        model = nnx.Linear(8, 2, kernel_metadata=split, rngs=nnx.Rngs(0))
        tensor = run(model, shares(process), mesh=jax.make_mesh((2, 2), ("model", "data")))
        result.write_text(json.dumps([run(build(), **options), own, tensor]))
    else:
        run(build(), **options)
