"""A run that sends SIGTERM to its own process group, as Slurm would. Tests start it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import ferrax as fx

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(400, 8)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


def train(data, **options):
    """The weights. The first layer is frozen, and large enough for a folder of its own."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 2048, rngs=rngs), nnx.Linear(2048, 2, rngs=rngs))
    options |= {"optimizer": optax.sgd(1e-3, momentum=0.9), "frozen": "layers.0"}
    fx.fit(model, data, loss=fx.losses.cross_entropy, batch_size=8, progress=False, **options)
    return model


def loader(process=0, processes=1, **options):
    import torch

    rows = torch.utils.data.TensorDataset(*(torch.tensor(x[process::processes]) for x in (X, Y)))
    return torch.utils.data.DataLoader(rows, 8 // processes, **options)


def launch(folder, processes, **options):
    """Run the job in a group for each process. Returns their exit codes and their last steps."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        options["address"] = f"127.0.0.1:{server.getsockname()[1]}"
    options |= {"folder": str(folder), "processes": processes}
    commands = [[__file__, json.dumps(options | {"process": i})] for i in range(processes)]
    jobs = [subprocess.Popen([sys.executable, *c], start_new_session=True) for c in commands]
    try:
        codes = [job.wait(timeout=400) for job in jobs]
    finally:
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return codes, [int(Path(folder, f"last-step-{i}").read_text()) for i in range(processes)]


def main(folder, processes, process, address, signalled, workers=0):
    class Terminate(fx.train.Callback):
        def on_step(self, run):
            Path(folder, f"last-step-{process}").write_text(str(run.step))
            if run.step == 3 and process in signalled:
                os.killpg(0, signal.SIGTERM)

    options = {"checkpoint_dir": Path(folder, "run"), "callbacks": [Terminate()], "epochs": 10**3}
    jax.config.update("jax_platforms", "cpu")
    if processes > 1:
        jax.distributed.initialize(
            address,
            processes,
            process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        options |= {"mesh": jax.make_mesh((processes,), ("data",)), "shard_state": True}
        options["checkpoint_every"] = 2
    train(loader(process, processes, num_workers=workers) if workers else (X, Y), **options)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
