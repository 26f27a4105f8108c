"""The constructs around idioms: helpers, loops, branches, mapped axes and inner derivatives.

A construct takes a `Writer`, the name of an array, and a `Region`, which writes what lies inside.
"""

import dataclasses

from generated import attention, elementwise, layers, losses

BLOCKS = {
    attention.attention: 9,
    elementwise.selection: 4,
    elementwise.function: 3,
    elementwise.custom_rule: 1.5,
    elementwise.softplus: 0.5,
    elementwise.complex_function: 0.6,
    layers.softmax_family: 2,
    layers.norm: 2.5,
    layers.batch_norm: 2.5,
    layers.statistic: 1.5,
    layers.pooling: 0.7,
    layers.convolution: 0.5,
    layers.perceptron: 2,
    layers.recurrent: 0.8,
}
LOSSES = {losses.cross_entropy: 5, losses.binary_cross_entropy: 2, elementwise.selected_total: 3}


@dataclasses.dataclass(frozen=True)
class Region:
    """An idiom within `depth` constructs. Each call writes a new variant of it."""

    idiom: object
    depth: int

    @property
    def is_block(self):
        return self.idiom in BLOCKS

    def __call__(self, w, x):
        if not self.depth:
            return w.idiom(self.idiom, x)
        construct = w.weighted(_constructs(w, self))
        with w.having(nesting=[*w.nesting, construct.__name__]):
            return construct(w, x, Region(self.idiom, self.depth - 1))


def _constructs(w, region):
    """Those that can stand here, weighted towards the ones that interact with this idiom."""
    has_rules = region.idiom in (elementwise.custom_rule, elementwise.selection)
    selects = region.idiom in (elementwise.selection, elementwise.selected_total)
    has_statistics = region.idiom in (layers.norm, layers.batch_norm, layers.statistic)
    found = {helper: 4 + 8 * selects, checkpoint: 2, cond: 1, scan: 1.5, inner_derivative: 1.5}
    found |= {vmapped: 1.5 + 3 * has_statistics, cast: 0.7, closure: 0.3 + 4 * has_rules}
    found[while_loop] = 0.2 + 4 * w.eager
    if region.is_block:
        found |= {python_loop: 0.7 + 6 * has_rules, counted_loop: 1}
    if w.shape[0] % 2 == 0 and not {"sharded", "vmapped"} & {*w.nesting} and not w.eager:
        found[sharded] = 0.7 + 3 * has_statistics
    if len(w.nesting) == 0:
        found |= {python_state: 0.5 + 4 * w.eager, python_branch: 2 * w.eager}
    return found


def _function(w, region, arguments="", returns="{}"):
    """Defines a function that holds the region, maybe with code that nothing uses."""
    name, x = w.name("part"), w.name("x")
    with w.indented(f"def {name}({x}{arguments}):"):
        y = region(w, x)
        if w.chance(0.15):
            w.idiom(region.idiom, x)
        w.line(f"return {returns.format(y)}")
    return name


def helper(w, x, region):
    """A jitted function that computes the idiom several times, for results used or not."""
    name, inner, arguments = w.name("helper"), w.name("x"), w.pick("", ", p, d")
    w.line("@jax.jit")
    with w.indented(f"def {name}({inner}{arguments}):"):
        results = [region(w, inner)]
        if w.chance(0.2 if region.idiom is attention.attention else 0.65):
            results.append(w.idiom(region.idiom, inner))
        returned = w.pick(results[:1], results[:1], results[-1:], results, [*results, inner])
        w.line(f"return {', '.join(returned)}")
    y = w.let("y", f"{name}({x}{arguments})")
    if len(returned) == 1:
        return y
    uses = [f"{y}[0]", f"{y}[1]", f"{y}[0] - 0.5 * {y}[1]"] if len(results) > 1 else [f"{y}[0]"]
    return w.let("y", w.pick(*uses))


def checkpoint(w, x, region):
    policies = ("dots_saveable", 'save_only_these_names("scores", "probs", "y")')
    policy = f", policy=jax.checkpoint_policies.{w.pick(*policies)}" if w.chance(0.3) else ""
    return w.let("y", f"jax.checkpoint({_function(w, region)}{policy})({x})")


def cond(w, x, region):
    part = _function(w, region)
    other = w.pick(f"lambda x: -{part}(0.5 * x)", *["jnp.sin"] * 2 * region.is_block)
    # Devices that take different branches deadlock in JAX, which sums a weight's gradient in one.
    is_shared = w.chance(0.5) or "sharded" in w.nesting
    test = w.mask((2,)) + "[0]" if is_shared else f"{x}[0, 0, 0] > -0.5"
    return w.let("y", f"lax.cond({test}, {part}, {other}, {x})")


def scan(w, x, region):
    part = _function(w, region)
    if region.is_block and w.chance(0.6):
        if w.chance(0.3):  # the gradient reaches the carry only in the second step
            body = f"lambda carry, _: ({x}, {part}(carry))"
            start = w.data("start", w.shape, kind="plain")
            return w.let("y", f"lax.scan({body}, {start} + 0 * {w.stopped(x)}, length=2)[1][1]")
        return w.let("y", f"lax.scan(lambda x, _: ({part}(x), None), {x}, length=2)[0]")
    return w.let("y", f"lax.map({part}, jnp.stack([{x}, -0.5 * {x}])).sum(0)")


def counted_loop(w, x, region):
    return w.let("y", f"lax.fori_loop(0, 2, lambda _, x: {_function(w, region)}(x), {x})")


def _newton(w, x):
    """A square root, by a loop that ends when it has converged."""
    square = w.let("square", f"1 + {w.stopped(x) if w.chance(0.2) else x} ** 2")
    goes_on = f"lambda state: (state[0] < 9) & (jnp.abs(state[1] ** 2 - {square}).max() > 0)"
    step = f"lambda state: (state[0] + 1, (state[1] + {square} / state[1]) / 2)"
    root = w.let("root", f"lax.while_loop({goes_on}, {step}, (0, {square}))[1]")
    return w.let("x", w.pick(root, root, f"{x} / {root}"))


def while_loop(w, x, region):
    """A loop that JAX cannot differentiate in reverse, unless no gradient enters it."""
    if not region.is_block or w.chance(0.6):
        return region(w, _newton(w, x)) if w.chance(0.4) else _newton(w, region(w, x))
    start = w.stopped(x) if w.chance(0.2) else x
    body = f"lambda state: (state[0] + 1, {_function(w, region)}(state[1]))"
    y = w.let("y", f"lax.while_loop(lambda state: state[0] < 2, {body}, (0, {start}))[1]")
    return w.let("y", f"{x} + {y}") if w.chance(0.3) else y


def python_loop(w, x, region):
    carried, level = w.let("x", x), w.name("level")
    header = f"for {level} in {w.pick((2, 16), (0.5, 3), (4, 1, 2))}:"
    with w.indented(header), w.having(scalars=[*w.scalars, level]):
        w.line(f"{carried} = {region(w, carried)}")
    return carried


def closure(w, x, region):
    """A scalar for rules to close over: one computed from `x`, or a name that is bound again."""
    if w.chance(0.6):
        size = f"1 + jnp.abs({x}).max()"
        scalar = w.let("size", size if w.chance(0.1) else w.stopped(size))
    else:
        scalar = w.let("size", "2.0")
    with w.having(scalars=[*w.scalars, scalar]):
        y = region(w, w.let("x", f"{x} / {scalar}"))
    if w.chance(0.5):
        w.line(f"{scalar} = {scalar} + 1")
    return y


def cast(w, x, region):
    dtype = w.pick(*(name for name in ("f32", "bf16", "f16") if name != w.dtype))
    with w.having(dtype=dtype):
        y = region(w, w.let("x", f"{x}.astype({dtype})"))
    return w.let("y", f"{y}.astype({x}.dtype)")


def vmapped(w, x, region):
    name, axis = w.name("examples"), w.pick(0, 0, 1, 2, 3)
    with w.having(axis_names=[*w.axis_names, name]):
        part = _function(w, region)
    stacked = w.let("x", f"jnp.stack([{x}, 0.5 - jnp.flip({x}, 1)], {axis})")
    y = w.let("y", f'jax.vmap({part}, {axis}, axis_name="{name}")({stacked})')
    return w.let("y", f"{y}[0] - 0.5 * {y}[1]")


def sharded(w, x, region):
    batch, *rest = w.shape
    with w.having(shape=(batch // 2, *rest), axis_names=[*w.axis_names, "data"]):
        part = _function(w, region, returns="{}" if region.is_block else "{}[None]")
    specs = 'mesh=mesh, in_specs=P("data"), out_specs=P("data")' + ", check_vma=False" * w.chance(
        0.3
    )
    return w.let("y", f"jax.shard_map({part}, {specs})({x})" + ".mean()" * (not region.is_block))


def inner_derivative(w, x, region):
    """A gradient penalty, or a directional derivative."""
    w.differentiates_twice()
    if w.chance(0.3):
        tangent = f"jnp.cos({x})"
        y = w.let("y", f"jax.jvp({_function(w, region)}, ({x},), ({tangent},))")
        return w.let("y", f"{y}[0] + {y}[1]")
    part = _function(w, region, returns=w.total("{}") if region.is_block else "{}")
    if any("jnp.exp(-jnp.abs(" in line for line in w.lines):
        # At the zeros of a relu, a reference would need both JAX's slope and the true one.
        x = w.let("x", f"{x} + 0.3")
    y = w.let("y", f"{w.pick('jax.value_and_grad', 'value_and_grad')}({part})({x})")
    return w.let("y", f"{y}[1]" if region.is_block else f"{y}[0] + jnp.sum({y}[1] ** 2)")


def python_state(w, x, region):
    """A Python object that changes while the function runs."""
    if w.chance(0.5) or not w.eager:  # under `jit`, JAX reads a NumPy array after tracing ends
        w.setup.append(f"{(steps := w.name('steps'))} = itertools.count(2)")
        x = w.let("x", f"{x} / next({steps})")
        return python_branch(w, x, region) if w.eager and w.chance(0.6) else region(w, x)
    w.setup.append(f"{(buffer := w.name('buffer'))} = np.zeros({w.shape[-1]}, {w.dtype})")
    # JAX may save a factor for the backward pass without copying it, so a product gets a copy.
    use = w.pick("{} + {}", "{} * jnp.array({})")
    for value in (0.5, -2):
        w.line(f"{buffer}[:] = {value}")
        x = w.let("x", use.format(x, buffer))
        w.line(f"jax.block_until_ready({x})")  # or it could be refilled before it has been read
    return region(w, x)


def python_branch(w, x, region):
    w.is_traceable = False
    first = f"{x}[0, 0, 0]"
    tests = (f"{first} > -0.5", f"float(lax.stop_gradient({first})) > -0.5", f"{first}")
    y = w.let("y", f"0.5 * {x} if {w.pick(*tests)} else jnp.sin({x})")
    return region(w, y)
