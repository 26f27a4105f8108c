"""The softmax family, norms, pooling, convolutions and perceptrons."""

from generated import elementwise


def softmax(w, x, axis, shape, may_be_huge=False):
    axis = w.axis(axis, len(shape))
    spellings = {"library": 8, "shifted": 3, "naive": 1, "exp of log": 0.5}
    # Where XLA fuses a multiply-add, x - logsumexp(x) is off by a rounding of x, in JAX too.
    spellings["logsumexp"] = 0 if may_be_huge else 1
    spelling = w.weighted(spellings)
    if spelling == "library":
        return w.step("probs", f"jax.nn.softmax({x}, {axis})")
    if spelling == "exp of log":
        return w.step("probs", f"jnp.exp(jax.nn.log_softmax({x}, {axis}))")
    if spelling == "logsumexp":
        w.hazards -= {"huge", "extremes"}
        return w.step("probs", f"jnp.exp({x} - {w.reduced('jax.nn.logsumexp', x, axis, shape)})")
    x = _shifted(w, x, axis, shape) if spelling == "shifted" else x
    powers = w.step("powers", f"jnp.exp({x})")
    total = w.step("total", w.reduced("jnp.sum", w.same(powers, shape), axis, shape))
    total = f"({total} + 1e-3)" if w.mutates() else total
    return w.step("probs", f"{powers} / {total}")


def _shifted(w, x, axis, shape):
    peak = w.reduced("jnp.min" if w.mutates() else "jnp.max", w.same(x, shape), axis, shape)
    if w.chance(0.5):  # unless a mutation is near, the shift cancels and the gradient stays true
        peak = w.stopped(peak) if w.mutation_rate else f"lax.stop_gradient({peak})"
    return w.step("shifted", f"{x} - {peak}")


def log_softmax(w, x, axis, shape):
    spelling = w.weighted({"library": 6, "log": 2, "logsumexp": 1.5, "shifted": 1, "naive": 1})
    if spelling == "library":
        return w.step("logp", f"jax.nn.log_softmax({x}, {w.axis(axis, len(shape))})")
    if spelling == "log":
        return w.step("logp", f"jnp.log({softmax(w, x, axis, shape)})")
    if spelling == "logsumexp":
        total = w.reduced("jax.nn.logsumexp", w.same(x, shape), axis, shape)
        return w.step("logp", f"{x} - {total}")
    x = _shifted(w, x, axis, shape) if spelling == "shifted" else x
    total = w.reduced("jnp.sum", f"jnp.exp({w.same(x, shape)})", axis, shape)
    return w.step("logp", f"{x} - jnp.log({total})")


def softmax_family(w, x):
    axis, y = w.pick(-1, -1, 1, 0, (1, 2)), x
    if w.chance(0.2):
        mask, name = w.mask(w.shape), w.pick("softmax", "log_softmax", "logsumexp")
        keep = ", keepdims=True" * (name == "logsumexp")
        y = w.step("y", f"jax.nn.{name}({x}, axis={axis}, where={mask}{keep})")
        return w.let("y", f"jnp.where({mask}, {y}, {x})")
    if w.chance(0.3):
        y = w.step("x", f"jnp.where({w.mask(w.shape)}, {x}, {w.fill(w.dtype)[0]})")
    return w.pick(softmax, softmax, log_softmax)(w, y, axis, w.shape)


def _square(w, x):
    return w.pick(f"jnp.square({x})", f"{x} ** {3 if w.mutates() else 2}", f"{x} * {w.same(x)}")


def _statistics(w, x, axes, is_centered):
    """The mean, or `None`, and the variance about it."""
    mask = w.mask(w.shape) if w.chance(0.12) else None
    named = w.pick(*w.axis_names) if w.axis_names and w.chance(0.8) else None

    def mean_of(terms):
        mean = w.reduced("jnp.mean", terms, axes)
        if mask and not w.mutates():
            mean = f"jnp.mean({terms}, {axes}, keepdims=True, where={mask})"
        if named and not w.mutates():
            mean = f'lax.{"psum" if w.mutates() else "pmean"}({mean}, "{named}")'
        return mean

    if not is_centered:
        return None, w.step("var", mean_of(_square(w, x)))
    mean, spelling = w.step("mean", mean_of(x)), w.pick("one pass", "two passes", "library")
    if spelling == "library" and not (mask or named):
        return mean, w.step("var", f"jnp.var({x}, {axes}, keepdims=True, ddof={int(w.mutates())})")
    if spelling == "two passes":
        return mean, w.step("var", mean_of(_square(w, w.let("x", f"{w.same(x)} - {mean}"))))
    variance = f"{mean_of(_square(w, x))} - {w.pick('jnp.square({})', '{} ** 2').format(mean)}"
    if w.chance(0.7):
        variance = f"jnp.maximum({w.number(0.0)}, {variance})"
    return mean, w.step("var", variance)


def _written_norm(w, x, axes, is_centered=True):
    wide = w.let("x", f"{x}.astype(f32)") if w.chance(0.5) else x
    mean, var = _statistics(w, wide, axes, is_centered)
    y = w.step("y", f"{w.same(wide)} - {mean}") if mean else w.same(wide)
    epsilon = w.number(w.pick(1e-5, 1e-3, 0.1))
    shape = w.pick(w.shape, (w.shape[1], 1), ()) if w.mutates() else w.shape[-1:]
    scale = w.param("scale", shape, w.pick(w.dtype, "f32")) if w.chance(0.75) else None
    if scale and w.chance(0.4):
        y = w.step("y", f"{y} * (lax.rsqrt({var} + {epsilon}) * {scale})")
    else:
        spellings = {
            f"{y} * lax.rsqrt({var} + {epsilon})": 4,
            f"{y} / jnp.sqrt({var} + {epsilon})": 4,
            f"{y} * (1 / jnp.sqrt({epsilon} + {var}))": 1,
            f"{y} / (jnp.sqrt({var}) + {epsilon})": 1,
            f"{y} * ({var} + {epsilon}) ** -0.5": 0.5,
        }
        y = w.step("y", w.weighted(spellings))
        y = w.let("y", f"{y}.astype({x}.dtype)") if w.chance(0.3) else y
        y = w.step("y", f"{y} * {w.pick(scale, scale, f'(1 + {scale})')}") if scale else y
    if w.chance(0.6 if is_centered else 0.1):
        y = w.step("y", f"{y} + {w.param('bias', shape)}")
    return w.let("y", f"{y}.astype({x}.dtype)")


def _flax_norm(w, x, layer):
    features = w.shape[-1:]
    names = ["scale"] if layer == "RMSNorm" else ["scale", "bias"]
    dtype = w.pick(w.dtype, "f32")
    params = ", ".join(f'"{name}": {w.param(name, features, dtype)}' for name in names)
    options = {"GroupNorm": ["num_groups=2"], "BatchNorm": ["False", "momentum=0.5"]}.get(layer, [])
    options += ["use_fast_variance=False"] * w.chance(0.25)
    options += [f'axis_name="{name}"' for name in w.axis_names[-1:] if w.chance(0.8)]
    mask = f", mask={w.mask(w.shape)}" if w.chance(0.15) else ""
    module = w.let("layer", f"linen.{layer}({', '.join(options)})")
    if layer != "BatchNorm":
        return w.let(
            "y", f'{module}.apply({{"params": {{{params}}}}}, {x}{mask}).astype({x}.dtype)'
        )
    running = f'{{"mean": jnp.zeros({features}, f32), "var": jnp.ones({features}, f32)}}'
    variables = w.let("variables", f'{{"params": {{{params}}}, "batch_stats": {running}}}')
    y, state = w.name("y"), w.name("state")
    w.line(f"{y}, {state} = {module}.apply({variables}, {x}{mask}, mutable=True)")
    if w.chance(0.3):
        y = w.let("y", f'{y} + {state}["batch_stats"]["{w.pick("mean", "var")}"]')
    return w.let("y", f"{y}.astype({x}.dtype)")


def norm(w, x):
    if w.chance(0.3):
        return _flax_norm(w, x, w.pick("LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"))
    if w.chance(0.07):
        return w.let("y", f"jax.nn.standardize({x}, {w.pick(-1, 1)})")
    return _written_norm(w, x, w.pick(-1, -1, -1, 1, (1, 2), 0), is_centered=w.chance(0.7))


def batch_norm(w, x):
    """A batch norm, maybe with the ReLU and the pooling or convolution that usually follow."""
    y = _flax_norm(w, x, "BatchNorm") if w.chance(0.5) else _written_norm(w, x, (0, 1))
    if w.chance(0.75):
        y = elementwise.activation(w, y) if w.mutates() else w.step("y", f"jax.nn.relu({y})")
    after = w.weighted({None: 1 + 3 * w.on_gpu, pooling: 3, convolution: 1})
    return after(w, y) if after else y


def statistic(w, x):
    """`x`, scaled by a length, a spread or a product of its own elements."""
    axis = w.pick(-1, -1, 1, (0, 1))
    if w.chance(0.2):
        return w.let("y", f"({x} * {_statistics(w, x, axis, True)[1]}).astype({x}.dtype)")
    spellings = (
        f"jnp.linalg.norm({x}, axis={axis}, keepdims=True)",
        f"jnp.linalg.norm({x}, {w.pick(1, 3, 1.5, 'jnp.inf')}, {w.pick(1, 2)}, keepdims=True)",
        f"jnp.sqrt({w.reduced('jnp.sum', _square(w, x), axis)})",
        f"jnp.std({x}, {axis}, ddof={w.pick(0, 1)}, keepdims=True)",
        w.reduced("jnp.nanstd", x, axis),
        w.reduced("jnp.prod", x, w.pick(1, -1)),
        f"jnp.cumprod({x}, {w.pick(1, 2)})",
    )
    size = w.step("size", w.pick(*spellings))
    uses = (f"{x} / {size}", f"{x} * {size}", f"{x} / jnp.maximum({size}, 0.25)", f"{x} + {size}")
    return w.let("y", w.pick(*uses))


def _resized(w, y):
    return w.let("y", f"jnp.resize({y}, {w.shape})")


def pooling(w, x):
    # Beside one extreme number, a norm makes all others equal in float64 too. That tie is not real.
    w.hazards -= {"extremes"}
    batch, length, features = w.shape
    window, stride, padding = w.pick(2, 2, 3), w.pick(1, 2, 2), w.pick("SAME", "VALID")
    if w.chance(0.25):
        x = w.let("x", f"{x}.reshape({batch}, {length // 2}, 2, {features})")
        pooled = f'nnx.max_pool({x}, ({window}, 2), ({stride}, 1), "SAME")'
    elif w.chance(0.6):
        name = w.pick("avg_pool", "min_pool") if w.mutates() else "max_pool"
        pooled = f'nnx.{name}({x}, ({window},), ({stride},), "{padding}")'
    else:
        sizes = w.pick((1, 1, window), (1, window, 2)) if w.mutates() else (1, window, 1)
        pads = w.pick(f'"{padding}"', ((0, 0), (1, 0), (0, 0)), ((0, 0), (1, 1), (0, 0)))
        pooled = f"lax.reduce_window({x}, -jnp.inf, lax.max, {sizes}, (1, {stride}, 1), {pads})"
    return _resized(w, w.step("y", pooled))


def convolution(w, x):
    w.hazards -= {
        "infinities",
        "NaN",
    }  # whether XLA multiplies these by padding depends on the dtype
    features, groups = w.shape[-1], w.pick(1, 1, 2, w.shape[-1])
    taps = w.pick(1, 2, 3)
    kernel = w.kernel(taps, features // groups, features)
    # With more padding than this, JAX's own gradient changes from call to call on jax 0.10.2.
    padding = [(w.random.randrange(taps), w.random.randrange(taps))]
    dilations = f"({w.pick(1, 1, 1, 2)},), ({w.pick(1, 1, 2)},)"
    layout = '("NWC", "WOI", "NWC")' if groups == 1 and w.mutates() else '("NWC", "WIO", "NWC")'
    arguments = f"{x}, {kernel}, ({w.pick(1, 1, 2)},), {padding}, {dilations}, {layout}, {groups}"
    return _resized(w, w.step("y", f"lax.conv_general_dilated({arguments})"))


def perceptron(w, x):
    features = w.shape[-1]
    y = elementwise.activation(w, w.step("x", f"{x} @ {w.kernel(features, features)}"))
    if w.chance(0.4):
        y = w.step("y", f"{y} * ({x} @ {w.kernel(features, features)})")
    y = w.step("y", f"{y} @ {w.kernel(features, features)}")
    return w.let("y", f"{x} + {y}") if w.chance(0.3) else y


def recurrent(w, x):
    """A gated cell, scanned along the length."""
    features = w.shape[-1]
    cell, h, step = w.name("cell"), w.name("h"), w.name("x")
    with w.indented(f"def {cell}({h}, {step}):"):
        mixed = w.step("x", f"{step} + {h} @ {w.kernel(features, features)}")
        gate = w.step("gate", f"{w.pick('jax.nn.sigmoid', 'jnp.tanh')}({mixed})")
        new = w.step("new", w.pick(f"jnp.tanh({step})", step, gate))
        y = w.step("y", w.pick(f"{gate} * {new}", f"(1 - {gate}) * {h} + {new} * {gate}"))
        w.line(f"return {y}, {y}")
    scanned = w.let("y", f"lax.scan({cell}, {x}[:, 0], {x}.swapaxes(0, 1))[1]")
    return w.let("y", f"{scanned}.swapaxes(0, 1)")
