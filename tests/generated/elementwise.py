"""Elementwise functions, the user's own rules for them, and selections among them."""

# Each has its argument as {x}. A mutation may make {same} another array, and {one} another number.
_ACTIVATIONS = (
    *("jax.nn.sigmoid({x})", "jnp.tanh({x})", "jax.nn.gelu({x})", "jax.nn.silu({x})"),
    *("jax.nn.relu({x})", "jax.nn.elu({x})", "jax.nn.softplus({x})", "jax.nn.mish({x})"),
)
_SPELLINGS = (
    "{one} / ({one} + jnp.exp(-{x}))",
    "{x} * jax.nn.sigmoid({same})",
    "0.5 * {x} * ({one} + jnp.tanh(0.7978845608028654 * ({same} + 0.044715 * {x} ** 3)))",
    "jnp.log(jax.nn.sigmoid({x}))",
    "jnp.log({one} - jax.nn.sigmoid({x}))",
    "jnp.log1p(-jax.nn.sigmoid({x}))",
    "jnp.log(jax.nn.sigmoid({x}).astype(f32)).astype({x}.dtype)",
    "jnp.log({one} + jnp.exp({x}))",
    "jnp.log1p(jnp.exp({x}))",
    "jnp.log(jnp.exp({x}) + jnp.exp(-{same}))",
    "{x} / ({one} + {same} ** 2)",
    "jnp.exp(jnp.log(jnp.abs({x})))",
)
_OTHERS = (
    *("jax.nn.selu({x})", "jax.nn.celu({x}, 0.5)", "jax.nn.log_sigmoid({x})", "jnp.expm1({x})"),
    *("jax.nn.soft_sign({x})", "jax.nn.squareplus({x})", "jax.nn.gelu({x}, approximate=False)"),
    *("jnp.sinc({x})", "jnp.i0({x})", "jnp.arcsinh({x})", "jnp.arctan2({x}, {same} + 1)"),
    *("jnp.logaddexp({x}, -{same})", "jnp.logaddexp2({x}, {one})", "jnp.hypot({x}, {one})"),
    *("jax.nn.leaky_relu({x})", "jnp.clip({x}, -1, {one})", "jax.nn.hard_swish({x})"),
)
_SIMPLE = ("{x} ** 2", "jnp.abs({x})", "jnp.sin({x})", "jnp.exp({x})", "{x} * {same}")
# These have a pole or no value at some arguments, and come with a test that avoids those.
_PARTIAL = {
    "jnp.sqrt({x})": "{x} > 0",
    "jnp.log({x})": "{x} > 0",
    "{x} * jnp.log({same})": "{x} > 0",
    "{x} ** 1.5": "{x} > 0",
    "lax.rsqrt({x})": "{x} > 0.25",
    "jnp.log1p({x})": "{x} > -0.75",
    "{one} / {x}": "jnp.abs({x}) > 0.25",
    "jnp.arcsin({x})": "jnp.abs({x}) < 0.875",
    "jnp.arccos({x})": "jnp.abs({x}) < 0.875",
    "jnp.arccosh({x})": "{x} > 1.125",
}


def _filled(w, template, x):
    same = w.same(x) if "{same}" in template else None
    return template.format(x=x, same=same, one=w.number(1))


def activation(w, x):
    return w.step("y", _filled(w, w.pick(*_ACTIVATIONS), x))


def function(w, x):
    kind = w.weighted({_ACTIVATIONS: 3, _SPELLINGS: 4, _OTHERS: 3, _SIMPLE: 1})
    return w.step("y", _filled(w, w.pick(*kind), x))


def softplus(w, x, between=""):
    """The stable spelling, whose two kinks at 0 cancel. `between` is a further term."""
    first = w.pick(*[f"jnp.maximum({x}, {w.number(0)})"] * 3, f"jax.nn.relu({x})")
    return w.step("y", f"{first}{between} + jnp.log1p(jnp.exp(-jnp.abs({w.same(x)})))")


# A function of x and maybe of a scalar c, and its slope.
_WITH_SLOPES = {
    "{c} * x": "{c}",
    "x": "1",
    "jnp.round(x * {c}) / {c}": "(jnp.abs(x * {c}) < 4)",
    "jnp.sin({c} * x)": "{c} * jnp.cos({c} * x)",
    "jnp.tanh(x)": "(1 - jnp.tanh(x) ** 2)",
    "jax.nn.relu(x)": "jnp.where(x > 0, 1, 0.125)",
    "jnp.logaddexp(x, 0)": "jax.nn.sigmoid({c} * x)",
}
# What a rule does with the product t of the slope and the tangent or cotangent.
_LINEAR_RULES = ("{t}", "{t}", "{t} / {c}", "-{t}", "{t} - jnp.mean({t})", "jnp.flip({t}, -1)")
_BACKWARD_RULES = ("jnp.clip({t}, -0.5, 0.5)", "{t} / (1 + jnp.linalg.norm({t}))", "{t} + 0.125")
_OF_JAX = ("jax.nn.relu", "jax.nn.softplus", "jax.nn.silu", "jnp.tanh", "jnp.logaddexp")


def custom_rule(w, x):
    """A `custom_jvp` or `custom_vjp`, whose rule need not be the derivative."""
    w.is_calculus = False
    rule, kind = w.name("rule"), w.pick("custom_jvp", "custom_vjp")
    c = w.pick(*w.scalars) if w.scalars and w.chance(0.85) else w.pick("2", "0.5")
    value = w.pick(*_WITH_SLOPES)
    slope, names, arguments = _WITH_SLOPES[value].format(c=c), "x", x
    if w.chance(0.25):  # the rule then has the name and the source line of JAX's function
        wrapped = w.pick(*_OF_JAX)
        wrapped += w.pick("", ".fun") if wrapped == "jax.nn.relu" else ""
        w.line(f"{rule} = jax.{kind}({wrapped})")
        if wrapped == "jnp.logaddexp":
            names, arguments = "x, y", f"{x}, jnp.zeros_like({x})"
    else:
        w.line(f"@jax.{kind}")
        with w.indented(f"def {rule}(x):"):
            w.line(f"return {value.format(c=c)}")
    change = w.pick(*_LINEAR_RULES, *_BACKWARD_RULES * (kind == "custom_vjp")).format(t="t", c=c)
    if kind == "custom_jvp":
        w.line(f"@{rule}.defjvp")
        with w.indented(f"def {rule}_jvp(primals, tangents):"):
            w.line("x = primals[0]")
            w.line(f"t = ({slope} * tangents[0]).astype(x.dtype)")
            w.line(f"return {rule}(*primals), {change}")
    else:
        with w.indented(f"def {rule}_forward({names}):"):
            w.line(f"return {rule}({names}), x")
        with w.indented(f"def {rule}_backward(x, g):"):
            w.line(f"t = ({slope} * g).astype(x.dtype)")
            w.line(f"return ({change},{' None' * ('y' in names)})")
        w.line(f"{rule}.defvjp({rule}_forward, {rule}_backward)")
    return w.let("y", f"{rule}({arguments})")


def _branch(w, x):
    """A value to select from, and a test of where it is wanted."""
    kind = w.weighted({"partial": 4, "simple": 4, "function": 2, "rule": 2.5, "missing": 1})
    if kind == "partial":
        template = w.pick(*_PARTIAL)
        return w.step("y", _filled(w, template, x)), _PARTIAL[template].format(x=x)
    if kind == "missing":
        target = w.data("target", w.shape)
        return w.step("y", f"({x} - {target}) ** 2"), f"jnp.isfinite({target})"
    if kind == "simple":
        y = w.step("y", _filled(w, w.pick(*_SIMPLE), x))
    else:
        y = custom_rule(w, x) if kind == "rule" else function(w, x)
    batch, length, features = w.shape
    if w.chance(0.25):
        return y, f"{x} {w.pick('>', '<', '>=')} 0"
    return y, w.mask(w.pick(w.shape, w.shape, (batch, length, 1), (features,)))


def _rearranged(w, y):
    """Steps between a branch and its selection, which a mask has to be carried back through."""
    templates = ["{y} * {scale}", "{y} + {scale}", "jnp.sin({y})", "jnp.flip({y}, 1)"]
    templates += ["{y} + {y}.sum(-1, keepdims=True)", "jnp.roll({y}, 1, -1)", "jnp.cumsum({y}, 1)"]
    templates += ["{y}.swapaxes(1, 2).reshape({y}.shape)", "{y}.astype(f32).astype({y}.dtype)"]
    template = w.pick(*templates)
    scale = w.param("scale", w.pick((), w.shape[-1:])) if "{scale}" in template else None
    return w.step("y", template.format(y=y, scale=scale))


def selection(w, x):
    y, test = _branch(w, x)
    test = w.let("keep", test)
    y = _rearranged(w, y) if w.chance(0.25) else y
    other = w.weighted({"0": 5, x: 1, None: 2}) or _branch(w, w.let("x", f"-{x}"))[0]
    spellings = {
        f"jnp.where({test}, {y}, {other})": 8,
        f"jnp.where(~{test}, {other}, {y})": 2,
        f"jnp.select([{test}], [{y}], {other})": 1,
        f"jnp.where({test}, jnp.where({x} < 1.5, {y}, {x}), {other})": 1,
        f"jnp.maximum({y}, 0.25)": 0.5,
        f"{x}.at[:, 1:].set({y}[:, :-1])": 0.5,
        f"({y} * {test})": 0.5,
    }
    return w.let("y", f"{w.weighted(spellings)}.astype({x}.dtype)")


def selected_total(w, x):
    """A loss over only some elements."""
    y, test = _branch(w, x)
    spellings = {
        f"jnp.where({test}, {y}, 0).sum()": 6,
        f"jnp.where({test}, {y}, 0).sum() / jnp.sum({test})": 1,
        f"jnp.sum({y}, where={test})": 1,
        f"jnp.mean({y}, where={test})": 1,
        f"jnp.nansum({y})": 1,
        f"jnp.max({y}, where={test}, initial=-1)": 1,
        f"{y}[:, 0, 1:].sum()": 0.5,
    }
    return w.let("loss", w.weighted(spellings))


def complex_function(w, x):
    z = w.let("z", f"{x}.astype(c64) * {w.param('z', w.shape[-1:], 'c64')}")
    templates = (
        *("jnp.tanh({z})", "jnp.expm1({z})", "1 / (1 + jnp.exp(-{z}))", "{z} / (2 + {z} ** 2)"),
        *("jnp.log(1 + jnp.exp({z}))", "jnp.where({z}.real > 0, jnp.sqrt({z}), {z})"),
        *("jnp.cumprod({z}, -1)", "jnp.arcsinh({z})", "{z} * jnp.std({z}, -1, keepdims=True)"),
        "{z} / jnp.linalg.norm({z}, axis=-1, keepdims=True)",
        "{z} * jnp.sqrt(jnp.sum({z} ** 2, -1, keepdims=True))",
        "{z} * lax.rsqrt(jnp.mean({z} * {z}, -1, keepdims=True) + 1e-5)",
        "jnp.exp({z}) / jnp.exp({z}).sum(-1, keepdims=True)",
        "{z} - jnp.log(jnp.exp({z}).sum(-1, keepdims=True))",
    )
    z = w.let("z", w.pick(*templates).format(z=z))
    return w.let("y", f"jnp.{w.pick('real', 'imag', 'abs')}({z}).astype({x}.dtype)")
