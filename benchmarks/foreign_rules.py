"""Functions that use the custom rules of Equinox, diffrax, lineax, optimistix, tokamax and Pallas.

Each case is built on demand, as it needs its library. The Pallas kernels run in interpret mode.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from corpus import normal
from jax import Array

Fn = Callable[..., Any]
V, SQUARE = normal(3), normal(3, 3)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function from float arrays to one, with an example and, for a kernel, a reference."""

    fn: Fn
    args: Sequence[Array]
    reference: Fn | None = None


def equinox_loop(kind: str) -> Case:
    from equinox.internal import scan

    def fn(h: Array, xs: Array) -> Array:
        return scan(lambda h, x: (jnp.sin(h + x), None), h, xs, kind=kind)[0]

    return Case(fn, [V, normal(4, 3)])


def equinox_error_if() -> Case:
    import equinox as eqx

    return Case(lambda x: jnp.sin(eqx.error_if(x, jnp.isnan(x), "NaN", on_error="nan")), [V])


def equinox_nextafter() -> Case:
    from equinox.internal import nextafter

    return Case(lambda x: nextafter(x) * x, [V])


def diffrax_solve(adjoint: str) -> Case:
    import diffrax

    def fn(y: Array, rate: Array) -> Array:
        term = diffrax.ODETerm(lambda t, y, rate: -rate * jnp.sin(y))
        options = {"adjoint": getattr(diffrax, adjoint)(), "max_steps": 16}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 0.5, 1 / 32, y, rate, **options).ys

    return Case(fn, [V[:2], jnp.array([0.5, 1.0])])


def lineax_solve(solver: str) -> Case:
    import lineax as lx

    def fn(m: Array, b: Array) -> Array:
        if solver in ("LU", "QR"):
            operator = lx.MatrixLinearOperator(m + 4 * jnp.eye(3))
        else:
            operator = lx.MatrixLinearOperator(m @ m.T + jnp.eye(3), lx.positive_semidefinite_tag)
        method = lx.CG(1e-6, 1e-6) if solver == "CG" else getattr(lx, solver)()
        return lx.linear_solve(operator, b, method, throw=False).value

    return Case(fn, [SQUARE, V])


def lineax_norm(name: str) -> Case:
    import lineax as lx

    return Case(getattr(lx.internal, name), [V])


def optimistix_root() -> Case:
    import optimistix as optx

    def fn(a: Array) -> Array:
        solver = optx.Newton(1e-6, 1e-6)
        return optx.root_find(lambda y, a: y**3 + y - a, solver, 0 * a, a, throw=False).value

    return Case(fn, [V])


def optimistix_fixed_point() -> Case:
    import optimistix as optx

    def fn(w: Array, x: Array) -> Array:
        def step(z: Array, args: Any) -> Array:
            return jnp.sin(args[0] @ z + args[1])

        solver = optx.FixedPointIteration(1e-6, 1e-6)
        return optx.fixed_point(step, solver, 0 * x, (w, x), throw=False).value

    return Case(fn, [0.1 * SQUARE, V])


def tokamax_op(name: str) -> Case:
    import tokamax

    op = functools.partial(getattr(tokamax, name), implementation="xla")
    shapes = {
        "layer_norm": [(3, 4), (4,), (4,)],
        "gated_linear_unit": [(3, 4), (4, 2, 3)],
        "dot_product_attention": [(1, 4, 1, 4)] * 3,
    }[name]
    op = functools.partial(op, activation=jax.nn.swish) if name == "gated_linear_unit" else op
    return Case(lambda *xs: op(*xs), [normal(*shape, seed=i) for i, shape in enumerate(shapes)])


def half(*shapes: tuple[int, ...]) -> list[Array]:
    return [normal(*shape, seed=i, dtype=jnp.bfloat16) for i, shape in enumerate(shapes)]


def causal_attention(q: Array, k: Array, v: Array, scale: float = 1) -> Array:
    logits = q @ k.mT * scale
    return jax.nn.softmax(logits, where=jnp.tril(jnp.ones(logits.shape, bool))) @ v


def splash(kernel: Fn) -> Case:
    """Splash attention leaves the scale to its caller."""
    q, k, v = half(*[(1, 256, 128)] * 3)
    return Case(lambda q, k, v: kernel(q, k, v), [q * 128**-0.5, k, v], causal_attention)


def tokamax_splash() -> Case:
    from tokamax._src.ops.splash_attention import splash_attention_kernel as kernels
    from tokamax._src.ops.splash_attention.splash_attention_mask import CausalMask

    config = dataclasses.replace(kernels.SplashConfig.get_default(), interpret=True)
    return splash(kernels.make_splash_mha_single_device(CausalMask((256, 256)), config=config))


def pallas_splash() -> Case:
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    mask = kernels.MultiHeadMask([kernels.CausalMask((256, 256))])
    return splash(kernels.make_splash_mha_single_device(mask, interpret=True))


def pallas_grouped_matmul() -> Case:
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    sizes = jnp.array([100, 0, 156])
    return Case(
        lambda a, b: gmm(a, b, sizes, a.dtype, interpret=True),
        half((256, 128), (3, 128, 128)),
        lambda a, b: jnp.concatenate([a[:100] @ b[0], a[100:] @ b[2]]),
    )


def pallas_triton_attention() -> Case:
    from jax.experimental.pallas.ops.gpu.attention import mha

    def reference(*qkv: Array) -> Array:
        return causal_attention(*(x.swapaxes(1, 2) for x in qkv), 0.125).swapaxes(1, 2)

    def fn(q: Array, k: Array, v: Array) -> Array:
        return mha(q, k, v, None, sm_scale=0.125, causal=True, interpret=True)

    return Case(fn, half(*[(1, 256, 1, 64)] * 3), reference)


def pallas_triton_norm(name: str) -> Case:
    module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")

    def fn(x: Array, weight: Array, bias: Array) -> Array:
        return getattr(module, name)(x, weight, bias, interpret=True)

    args = [normal(2, 24, 96), normal(96), normal(96, seed=1)]
    return Case(fn, args, getattr(module, f"{name}_reference"))


def _each(label: str, build: Fn, *options: str) -> dict[str, Callable[[], Case]]:
    return {f"{label} {option}": functools.partial(build, option) for option in options}


CASES: dict[str, Callable[[], Case]] = {
    **_each("equinox scan", equinox_loop, "checkpointed"),
    "equinox error_if": equinox_error_if,
    "equinox nextafter": equinox_nextafter,
    **_each("diffrax", diffrax_solve, "RecursiveCheckpointAdjoint"),
    **_each("lineax", lineax_solve, "LU", "QR", "Cholesky", "CG"),
    **_each("lineax", lineax_norm, "two_norm", "max_norm"),
    "optimistix root_find": optimistix_root,
    "optimistix fixed_point": optimistix_fixed_point,
    **_each("tokamax", tokamax_op, "layer_norm", "gated_linear_unit", "dot_product_attention"),
    "tokamax splash attention": tokamax_splash,
    "Pallas splash attention": pallas_splash,
    "Pallas megablox gmm": pallas_grouped_matmul,
    # JAX 0.10 has these Triton kernels, and JAX 0.12 does not.
    "Pallas Triton attention": pallas_triton_attention,
    **_each("Pallas Triton", pallas_triton_norm, "layer_norm", "rms_norm"),
}
