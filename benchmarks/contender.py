"""One contender of `steps.py`, in a process of its own, with its own memory and cold caches.

A workload of `gpu_steps.py` is named as "gpu:gpt2", or with its tiny sizes as "small:gpt2".
It reads one JSON request a line, `[method, *arguments]`, and answers each with one line.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def _workload(name: str) -> Any:
    import gpu_workloads
    import workloads

    kind, _, name = name.rpartition(":")
    return {"": workloads.WORKLOADS, "gpu": gpu_workloads.WORKLOADS, "small": gpu_workloads.SMALL}[
        kind
    ][name]


class Jax:
    def __init__(self, mode: str, workload: str, folder: Path) -> None:
        import gpu_workloads
        import jax
        import workloads
        from flax import nnx

        import ferrax as fx

        self.folder, self.workload = folder, _workload(workload)
        self.batch, ours = jax.device_put(self.workload.batch()), mode == "ferrax"
        self.model = self.workload.model(fx.nn if ours else nnx)
        module = gpu_workloads if ":" in workload else workloads
        self.gradient = module.ferrax_gradient if ours else module.flax_gradient
        if (folder / "weights.npz").exists():
            params = jax.tree.structure(nnx.state(self.model, nnx.Param))
            weights = jax.device_put(list(np.load(folder / "weights.npz").values()))
            nnx.update(self.model, params.unflatten(weights))
        step, state = workloads.step_with(self.gradient), workloads.with_optimizer(self.model)
        self.arguments = *state, *self.batch
        if mode == "jit_partial":
            self.compiled = nnx.jit_partial(step, *state, donate_argnums=0, graph=False)
            self.arguments = self.batch
        else:
            self.compiled = fx.compile(step, donate=True) if ours else nnx.jit(step)
        jax.block_until_ready(state)

    def step(self) -> None:
        self.compiled(*self.arguments).block_until_ready()

    def _loss_and_gradients(self) -> tuple[float, dict[str, np.ndarray]]:
        from flax import nnx

        self.model.set_attributes(deterministic=True, raise_if_not_found=False)
        loss, grads = nnx.jit(self.gradient)(self.model, *self.batch)
        return float(loss), self._by_name(grads)

    @staticmethod
    def _by_name(state: Any) -> dict[str, np.ndarray]:
        from flax import nnx

        return {".".join(map(str, k)): np.asarray(v[...]) for k, v in nnx.to_flat_state(state)}

    def write_reference(self) -> None:
        from flax import nnx

        loss, grads = self._loss_and_gradients()
        np.savez(self.folder / "weights.npz", **self._by_name(nnx.state(self.model, nnx.Param)))
        np.savez(self.folder / "grads.npz", **grads)
        np.savez(self.folder / "batch.npz", x=self.batch[0], y=self.batch[1], loss=loss)

    def disagreement(self) -> tuple[float, float]:
        loss, grads = self._loss_and_gradients()
        return _errors(
            self.folder, loss, grads.values(), np.load(self.folder / "grads.npz").values()
        )

    def temporaries(self) -> int:
        analysis = self.compiled.lower(*self.arguments).compile().memory_analysis()
        return analysis.temp_size_in_bytes

    def device_peak(self) -> int | None:
        return (self.batch[0].device.memory_stats() or {}).get("peak_bytes_in_use")

    def describe(self) -> str:
        import flax
        import jax

        return f"jax {jax.__version__}, Flax {flax.__version__}"

    def device_name(self) -> str:
        return self.batch[0].device.device_kind

    def matmul_rate(self) -> float:
        """The FLOP/s of a large matrix product."""
        import jax
        from harness import take_turns

        a, product = jax.random.normal(jax.random.key(0), (2048, 2048)), jax.jit(jax.numpy.matmul)
        return 2 * len(a) ** 3 / take_turns({"": lambda: product(a, a)}, 9)[""].low


class Torch:
    def __init__(self, mode: str, workload: str, folder: Path) -> None:
        import torch

        self.folder, self.device = folder, "cuda" if torch.cuda.is_available() else "cpu"
        torch.set_num_threads(
            len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        )
        torch.backends.cudnn.benchmark = True
        if self.device == "cuda":
            torch.set_float32_matmul_precision("high")  # JAX's default there
        for_gpu = ":" in workload
        model, batch = self._for_a_gpu(workload) if for_gpu else self._like_flax(workload)
        self.model = model.to(self.device)
        x, y = (torch.from_numpy(array).to(self.device) for array in batch)
        self.x, self.y = x.permute(0, 3, 1, 2) if x.ndim == 4 else x, y.long()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=1e-4, fused=True)

        def loss(x: Any, y: Any) -> Any:
            with torch.autocast(self.device, torch.bfloat16, enabled=for_gpu):
                return torch.nn.functional.cross_entropy(self.model(x).flatten(0, -2), y.flatten())

        self.loss = torch.compile(loss) if mode == "torch.compile" else loss

    def _like_flax(self, workload: str) -> tuple[Any, list[np.ndarray]]:
        import torch
        from torch_workloads import MODELS

        model = MODELS[workload]()
        weights = model.weights(np.load(self.folder / "weights.npz"))
        with torch.no_grad():
            for name, param in model.named_parameters():
                param.copy_(torch.from_numpy(weights[name]))
        return model, [np.load(self.folder / "batch.npz")[k] for k in "xy"]

    @staticmethod
    def _for_a_gpu(name: str) -> tuple[Any, list[np.ndarray]]:
        from torch_gpu_workloads import MODELS

        workload = _workload(name)
        return MODELS[name.partition(":")[2]](**workload.sizes), workload.batch()

    def step(self) -> None:
        self.optimizer.zero_grad()
        loss = self.loss(self.x, self.y)
        loss.backward()
        self.optimizer.step()
        loss.item()  # waits for an accelerator

    def disagreement(self) -> tuple[float, float]:
        import torch

        for module in self.model.modules():
            module.train(not isinstance(module, torch.nn.Dropout))
        loss = self.loss(self.x, self.y)
        loss.backward()
        expected = self.model.weights(np.load(self.folder / "grads.npz"))
        grads = {name: p.grad.cpu().numpy() for name, p in self.model.named_parameters()}
        return _errors(self.folder, loss.item(), grads.values(), [expected[k] for k in grads])

    def device_peak(self) -> int | None:
        import torch

        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None

    def describe(self) -> str:
        import torch

        return f"PyTorch {torch.__version__}"

    def device_name(self) -> str:
        import torch

        return torch.cuda.get_device_name() if self.device == "cuda" else "cpu"


def _errors(folder: Path, loss: float, got: Any, expected: Any) -> tuple[float, float]:
    """The relative errors of the loss, and of all gradients as one vector."""
    a, b = (
        np.concatenate([np.ravel(x) for x in arrays], dtype=float) for arrays in (got, expected)
    )
    wanted = float(np.load(folder / "batch.npz")["loss"])
    return abs(loss / wanted - 1), float(np.linalg.norm(a - b) / np.linalg.norm(b))


def _timed(contender: Any, steps: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(steps):
        contender.step()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def _forget_peak(contender: Any) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak(contender: Any) -> int | None:
    """Bytes of the accelerator, or else of the whole process since `forget_peak`, on Linux."""
    status = Path("/proc/self/status")
    if contender.device_peak() or not status.exists():
        return contender.device_peak()
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])


def serve(mode: str, workload: str, folder: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # compilers print too
    contender = (Torch if mode.startswith("torch") else Jax)(mode, workload, Path(folder))
    shared = {"timed": _timed, "forget_peak": _forget_peak, "peak": _peak}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        method = shared.get(name) or getattr(type(contender), name)
        print(json.dumps(method(contender, *arguments)), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
