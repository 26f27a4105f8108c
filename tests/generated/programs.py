"""A whole program from a seed: its text, its inputs, and how it is to be run."""

import dataclasses
import textwrap

import numpy as np
from devices import strict_attention

from generated import attention, losses
from generated.inputs import DTYPES, WIDE_DTYPES
from generated.structure import BLOCKS, LOSSES, Region
from generated.writer import Writer

_IMPORTS = """\
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding

import ferrax as fx

mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
"""

# Each returns what `value_and_grad` does: a value, and then a gradient for each entry of p.
_PLAIN = "return both(p, d)"
_MAPPED = """\
pair = jax.tree.map(lambda x: jnp.stack([x, 0.5 * x], -1), p)
return jax.vmap(both, (-1, None))(pair, d)"""
_REVERSE_OVER_REVERSE = """\
def penalty(p):
    value, grads = both(p, d)
    return sum(jnp.sum(g * g.conj()).real for g in grads.values()), value
grads, value = jax.grad(penalty, has_aux=True)(p)
return value, grads"""
_FORWARD_OVER_REVERSE = """\
primals, tangents = jax.jvp(lambda p: both(p, d), (p,), (jax.tree.map(jnp.cos, p),))
return primals[0], tangents[1]"""
_OUTERMOST = {_PLAIN: 24, _MAPPED: 1.5, _REVERSE_OVER_REVERSE: 1, _FORWARD_OVER_REVERSE: 0.7}

# A small pattern is reached only if the larger one that holds it is turned off or does not match.
_LARGER = ("attention", "normalization", "linear_into_cross_entropy")


@dataclasses.dataclass(frozen=True)
class Program:
    """The source of `program(value_and_grad, p, d)`, which differentiates with respect to `p`.

    Attributes:
        hazards: One for each case that it is called on. `None` stands for ordinary inputs.
        in_float64: Ferrax too runs it in float64, where rounding can hide no fault.
        turned_off: The rewrites that are not applied.
        is_calculus: Its gradient is the slope of its value.
        optimized: It is compiled as a user's program is, which takes longer.
        cudnn: What stands in for cuDNN.
    """

    seed: int
    source: str
    inputs: dict
    hazards: tuple
    eager: bool
    on_gpu: bool
    in_float64: bool
    turned_off: tuple
    is_calculus: bool
    optimized: bool = False
    cudnn: object = strict_attention

    def text(self, wide):
        """A module that defines the function, with its own dtypes or with the wide ones."""
        dtypes = WIDE_DTYPES if wide else DTYPES
        bound = f"{', '.join(dtypes)} = {', '.join(f'jnp.{name}' for name in dtypes.values())}"
        return f"{_IMPORTS}{bound}\n\n\n{self.source}"

    def arguments(self, case):
        """`p` and `d` in the narrow dtypes."""
        rng, hazard = np.random.default_rng([self.seed, case]), self.hazards[case]
        return tuple(
            {name: each.draw(rng, hazard) for name, each in self.inputs[group].items()}
            for group in "pd"
        )

    def script(self, case):
        """A script that prints JAX's result and Ferrax's. It needs `tests` on the path."""
        p, d = self.arguments(case)
        shapes = [f"{name} {x.dtype}{list(x.shape)}" for name, x in (p | d).items()]
        notes = [f"Seed {self.seed}", "eager" if self.eager else "under jit"]
        notes += ["as on a GPU"] * self.on_gpu + [f"without {name}" for name in self.turned_off]
        notes = f"{', '.join(notes)}. Hazard: {self.hazards[case]}. Inputs: {', '.join(shapes)}."
        return (
            textwrap.fill(notes, 100, initial_indent="# ", subsequent_indent="# ")
            + "\nimport conftest  # the settings of the tests, which must precede JAX\n"
            + "from generated.running import show\n"
            + self.text(self.in_float64)
            + f"\n\nshow(program, seed={self.seed}, case={case})\n"
        )


def _body(w, is_long):
    """Writes the loss function's lines, and returns the names of its last array and its loss."""
    x = w.let("x", w.param("x", w.shape))
    blocks = w.weighted({0: 2, 1: 6.5, 2: 1.5})
    idioms = [attention.attention] if is_long else [w.weighted(BLOCKS) for _ in range(blocks)]
    has_loss = not idioms or (not is_long and w.chance(0.12))
    for idiom in idioms:
        x = Region(idiom, w.weighted({0: 4, 1: 5, 2: 1.2}))(w, x)
    if has_loss:
        return x, Region(w.weighted(LOSSES), w.weighted({0: 4, 1: 5, 2: 1}))(w, x)
    return x, losses.weighted_sum(w, x)


def generate(seed):
    w = Writer(seed)
    if is_long := not w.eager and w.chance(0.025):  # attention is then computed in tiles
        w.shape = w.pick((2, 300, 4), (1, 530, 4))
    has_aux, outer = w.chance(0.4), w.weighted(_OUTERMOST)
    if outer in (_REVERSE_OVER_REVERSE, _FORWARD_OVER_REVERSE):
        w.differentiates_twice()
    x, loss = _body(w, is_long)
    if not w.is_traceable:
        outer = _PLAIN
    body = [*w.hoisted, *w.lines, f"return {loss}, {x}" if has_aux else f"return {loss}"]
    lines = [*w.setup, "def loss(p, d):", *(f"    {line}" for line in body)]
    lines += [f"both = value_and_grad(loss{', has_aux=True' * has_aux})", outer]
    source = "def program(value_and_grad, p, d):\n" + textwrap.indent("\n".join(lines), "    ")
    # The reference for the true slope at a softplus's kink is of one derivative, and not rounded.
    is_plain = "huge" in w.hazards and w.dtype == "f32" and "f16" not in source
    lacks_a_reference = "jnp.exp(-jnp.abs(" in source and not is_plain
    # JAX's second derivative of i0 is wrong at 0.
    if lacks_a_reference or ("jnp.i0(" in source and "huge" not in w.hazards):
        w.hazards -= {"zeros", "ties"}
    # An inner gradient shows which element wins a window with a NaN, and none has a right to.
    if "grad(part" in source and ("max_pool" in source or "lax.max" in source):
        w.hazards -= {"NaN"}
    others = sorted(w.hazards - {"masks"})
    hazards = [None, "masks", *w.random.sample(others, min(4, len(others)))]
    return Program(
        seed=seed,
        source=source + "\n",
        inputs=w.inputs,
        hazards=tuple(hazards[:3] if w.eager or is_long else hazards),
        eager=w.eager,
        on_gpu=w.on_gpu,
        # This function of JAX's has a softmax in float32 whatever it is given.
        in_float64=w.chance(0.25) and "jax.nn.dot_product_attention" not in source,
        turned_off=w.weighted({(): 8, ("where",): 3 * ("keep" in source), _LARGER: 1}),
        is_calculus=w.is_calculus and outer == _PLAIN,
    )
