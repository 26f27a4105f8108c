"""Both passes of one layer of experts in bfloat16, compiled for a GPU and not run."""

import argparse
import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx
from harness import markdown

import ferrax as fx
from ferrax.models.decoder._experts import Experts, MixtureOfExperts


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int
    spec: Experts

    @property
    def expert_size(self) -> int:
        return 3 * self.width * self.spec.features

    def active_flops(self, tokens: int) -> int:
        """Of three products, with the router and with each token's own experts."""
        return 6 * tokens * (self.spec.active * self.expert_size + self.width * self.spec.count)

    def active_bytes(self, tokens: int) -> int:
        """Of the kernels, if the tokens choose as many different experts as they can."""
        return 2 * self.expert_size * min(tokens * self.spec.active, self.spec.count)


LAYERS = {
    "Qwen3-30B-A3B": Layer(2048, Experts(128, 8, 768)),
    "Mixtral 8x7B": Layer(4096, Experts(8, 2, 14336)),
    "8 of 64, width 1024": Layer(1024, Experts(64, 8, 512)),
}
LENGTHS = (1024, 1531, 8192)
DECODED = (1, 8)


def _both_passes(block: MixtureOfExperts, x: jax.Array, g: jax.Array) -> object:
    y, pullback = jax.vjp(lambda block, x: block(x)[0], block, x)
    return y, pullback(g)


def _forward(block: MixtureOfExperts, x: jax.Array, _: jax.Array) -> jax.Array:
    return block(x)[0]


def explained(layer: Layer, tokens: int, trains: bool = True) -> fx.graph.Explanation:
    """Call it within `fx.target`. No loop's length depends on the routing, so neither does this."""
    types = {"dtype": None, "param_dtype": jnp.bfloat16}
    graph, state = nnx.split(
        nnx.eval_shape(
            lambda: MixtureOfExperts(layer.width, layer.spec, "silu", **types, rngs=nnx.Rngs(0))
        )
    )
    x = jax.ShapeDtypeStruct((tokens, layer.width), jnp.bfloat16)
    run = _both_passes if trains else _forward
    return fx.explain(jax.jit(lambda state, *xs: run(nnx.merge(graph, state), *xs)), state, x, x)


def flops_over_active(report: fx.graph.Explanation, layer: Layer, tokens: int) -> float:
    return sum(report.flops_by_dtype.values()) / layer.active_flops(tokens)


def training_row(name: str, tokens: int) -> list[str]:
    layer, cells = LAYERS[name], [name, f"{tokens:,}"]
    with_jax = mock.patch.object(fx.ops, "grouped_matmul", jax.lax.ragged_dot)
    for product in (contextlib.nullcontext(), with_jax):
        with product:
            report = explained(layer, tokens)
        cells += [
            f"{flops_over_active(report, layer, tokens):.2f}",
            f"{report.modelled_seconds * 1e3:.1f}",
            f"{report.peak_bytes / 2**30:.2f}",
        ]
    return cells


def decoding_row(name: str, tokens: int) -> list[str]:
    report = explained(LAYERS[name], tokens, trains=False)
    moved = report.moved_bytes / LAYERS[name].active_bytes(tokens)
    return [name, str(tokens), f"{moved:.2f}", f"{report.modelled_seconds * 1e3:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the rows; by default all")
    parser.add_argument("--target", default="h100")
    args = parser.parse_args()
    names = [name for name in LAYERS if any(part in name for part in args.names or [""])]
    with fx.target(args.target):
        training = [training_row(name, tokens) for name in names for tokens in LENGTHS]
        decoding = [decoding_row(name, tokens) for name in names for tokens in DECODED]
    print(f"One layer, compiled for {args.target} with jax {jax.__version__}, not run\n")
    figures = ["FLOPs / active", "Modelled time, ms", "Peak memory, GiB"]
    others = [f"With `ragged_dot`: {figures[0]}", *figures[1:]]
    print(markdown(["Training", "Tokens", *figures, *others], training), end="\n\n")
    print(markdown(["Decoding", "Tokens", "Moved / active kernels", figures[1]], decoding))


if __name__ == "__main__":
    main()
