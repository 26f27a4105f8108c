"""One training step of each GPU workload, compiled for a GPU and not run."""

import argparse
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from gpu_workloads import WORKLOADS, Workload, ferrax_gradient, flax_gradient
from harness import markdown
from workloads import step_with, with_optimizer

import ferrax as fx

# Gains must not depend on round sizes. float32 shows attention without cuDNN.
VARIANTS = {
    "gpt2, width 1280": WORKLOADS["gpt2"].but(width=1280, heads=20, depth=8, vocabulary=32003),
    "gpt2, 777 tokens": WORKLOADS["gpt2"].but(12, length=777, width=512, heads=8, vocabulary=30522),
    "gpt2, float32": WORKLOADS["gpt2"].but(dtype=jnp.float32),
    "llama, 2,047 tokens": WORKLOADS["llama"].but(
        3, length=2047, width=2048, hidden=5632, depth=4, vocabulary=128256
    ),
    "resnet18, 161 pixels": WORKLOADS["resnet50"].but(200, side=161, depth=18),
    "lstm, 101 steps": WORKLOADS["lstm"].but(50, length=101, inputs=300, hidden=650),
}


def explained(workload: Workload, ours: bool) -> fx.graph.Explanation:
    """Call it within `fx.target`. Both libraries donate the model and the optimizer."""
    library = fx.nn if ours else nnx
    state = nnx.eval_shape(lambda: with_optimizer(workload.model(library)))
    if ours:
        step = fx.compile(step_with(ferrax_gradient), donate=True)
    else:
        step = nnx.jit(step_with(flax_gradient), donate_argnums=(0, 1))
    return fx.explain(step, *state, *workload.batch_types())


def explained_unchanged(workload: Workload) -> fx.graph.Explanation:
    """The Flax model as it is usually written, with `fx.grad` and `fx.compile` swapped in."""
    state = nnx.eval_shape(lambda: with_optimizer(workload.without_cudnn().model(nnx)))
    step = fx.compile(step_with(functools.partial(flax_gradient, library=fx)), donate=True)
    return fx.explain(step, *state, *workload.batch_types())


def row(name: str, workload: Workload, target: str, unchanged: bool) -> list[str]:
    if target == "t4" and workload.dtype == jnp.bfloat16:  # which a T4 does not have
        workload = workload.but(dtype=jnp.float16)
    has_cudnn = jnp.dtype(workload.dtype).itemsize == 2 and target != "t4"
    ours, flax = (
        explained_unchanged(workload) if unchanged else explained(workload, True),
        explained(workload if has_cudnn else workload.without_cudnn(), False),
    )
    cells = [name]
    for figure, unit in (("modelled_seconds", 1e-3), ("peak_bytes", 2**30), ("moved_bytes", 1e9)):
        a, b = (getattr(report, figure) / unit for report in (ours, flax))
        cells += [f"**{a / b:.2f}** ({a:.3g} / {b:.3g})"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the rows; by default all")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--unchanged", action="store_true", help="run the Flax models under Ferrax")
    args = parser.parse_args()
    chosen = {
        name: workload
        for name, workload in (WORKLOADS | VARIANTS).items()
        if any(part in name for part in args.names or [""])
    }
    with fx.target(args.target):
        rows = [
            row(name, workload, args.target, args.unchanged) for name, workload in chosen.items()
        ]
    print(f"Ferrax / Flax, compiled for {args.target} with jax {jax.__version__}, not run\n")
    print(markdown(["", "Modelled time, ms", "Peak memory, GiB", "Moved, GB"], rows))


if __name__ == "__main__":
    main()
