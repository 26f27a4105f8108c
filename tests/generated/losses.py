"""Cross-entropy over classes and binary cross-entropy, in their usual spellings."""

from generated import elementwise, layers


def _logits(w, x, classes):
    """A linear layer's result, and the shape of its rows."""
    batch, length, features = w.shape
    rows = w.pick((batch, length), (batch * length,))
    if flattens_first := len(rows) == 1 and w.chance(0.5):
        x = w.let("x", f"{x}.reshape(-1, {features})")
    if w.chance(0.25):
        product = f"{x} @ {w.kernel(classes, features)}.T"
    elif w.chance(0.2):
        product = f"jnp.matmul({x}, {w.kernel(features, classes)}, preferred_element_type=f32)"
    else:
        product = w.pick("{} @ {}", 'jnp.einsum("...d,dc->...c", {}, {})')
        product = product.format(x, w.kernel(features, classes))
    logits = w.step("logits", product)
    if w.chance(0.5):
        shape = (1 if flattens_first else length, 1) if w.mutates() else (classes,)
        logits = w.step("logits", f"{logits} + {w.param('bias', shape, w.pick(w.dtype, 'f32'))}")
    if w.chance(0.4):
        logits = w.step("logits", f"{logits}.astype(f32)")
    if w.mutates():
        # If all were hidden, float64 too would lose the log of their count beside the fill.
        seen = f"{w.mask((classes,))}.at[0].set(True)"
        hidden = f"jnp.where({seen}, {logits}, {w.fill(w.dtype)[0]})"
        logits = w.let("logits", w.pick(f"{logits} / 0.5", f"5 * jnp.tanh({logits} / 5)", hidden))
    if len(rows) == 1 and not flattens_first:
        logits = w.step("logits", f"{logits}.reshape(-1, {classes})")
    return logits, rows


def _gathered(w, x, labels, rows):
    if w.chance(0.5):
        mode = w.pick(', mode="clip"', ', mode="fill", fill_value=0') if w.chance(0.15) else ""
        return f"jnp.take_along_axis({x}, {labels}[..., None], -1{mode})[..., 0]"
    if len(rows) == 2:
        return f"jax.vmap(jax.vmap(lambda row, label: row[label]))({x}, {labels})"
    order = w.pick("[::-1]", " // 2") if w.mutates() else ""
    return f"{x}[jnp.arange({rows[0]}){order}, {labels}]"


def _distribution(w, labels, shape, dtype):
    targets = w.step("targets", f"jax.nn.one_hot({labels}, {shape[-1]}, dtype={dtype})")
    spellings = {
        targets: 6,
        f"optax.smooth_labels({targets}, 0.1)": 1.5,
        f"({targets} * {w.number(0.9)} + 0.1 / {shape[-1]})": 1.5,
        None: 1,
    }
    # Soft targets need not add up to 1, and may get a gradient.
    return w.weighted(spellings) or w.pick(w.data, w.param)("targets", shape, dtype, kind="target")


def _row_losses(w, logits, labels, shape):
    spellings = {"optax": 6, "soft optax": 1.5, "one-hot": 3, "gather": 3, "logsumexp": 2, "log": 1}
    spelling, rows = w.weighted(spellings), shape[:-1]
    if spelling == "optax":
        where = f", where={w.mask(shape)}" if w.mutates() else ""
        return f"optax.softmax_cross_entropy_with_integer_labels({logits}, {labels}{where})"
    if spelling == "logsumexp":
        picked = _gathered(w, w.same(logits, shape), labels, rows)
        return f"jax.nn.logsumexp({logits}, -1) - {picked}"
    if spelling == "log":
        return f"-jnp.log({_gathered(w, layers.softmax(w, logits, -1, shape), labels, rows)})"
    if spelling == "gather":
        return f"-{_gathered(w, layers.log_softmax(w, logits, -1, shape), labels, rows)}"
    targets = _distribution(w, labels, shape, w.pick(w.dtype, "f32"))
    if spelling == "soft optax":
        name = w.pick(
            "softmax_cross_entropy", "softmax_cross_entropy", "safe_softmax_cross_entropy"
        )
        return f"optax.losses.{name}({logits}, {targets})"
    logp = layers.log_softmax(w, logits, -1, shape)
    return w.pick(
        f"-jnp.{'mean' if w.mutates() else 'sum'}({targets} * {logp}, -1)",
        f"jnp.sum(-{logp} * {targets}, -1)",
        f'-jnp.einsum("...c,...c->...", {targets}, {logp})',
    )


def cross_entropy(w, x):
    classes = w.pick(3, w.shape[1], w.shape[0] * w.shape[1])
    if w.chance(0.3):  # with no linear layer, hazards reach the logits as they are
        logits, rows, classes = x, w.shape[:-1], w.shape[-1]
    else:
        logits, rows = _logits(w, x, classes)
    labels = w.data("labels", rows, kind="labels", number=classes)
    given = f"jnp.maximum({labels}, 0)" if w.chance(0.1) else labels
    losses = w.step("losses", _row_losses(w, logits, given, (*rows, classes)))
    if w.chance(0.5):
        return w.let("loss", f"{losses}.{w.pick('sum', 'mean', 'mean')}()")
    keep = w.mask(rows) if w.chance(0.4) else f"({labels} >= 0) & ({labels} < {classes})"
    keep = w.let("keep", keep)
    spellings = (
        f"jnp.sum({losses} * {keep}) / jnp.maximum({keep}.sum(), 1)",
        f"jnp.where({keep}, {losses}, 0).sum()",
        f"jnp.mean({losses}, where={keep})",
    )
    return w.let("loss", w.pick(*spellings))


def binary_cross_entropy(w, x):
    y = w.weighted({w.data: 4, w.param: 1})("targets", w.shape, kind="target")
    spelling = w.pick("stable", "stable", "logs", "log_sigmoid", "optax", "ferrax", "ferrax")
    if spelling == "stable":
        losses = elementwise.softplus(w, x, f" - {w.same(x)} * {y}")
    elif spelling == "optax":
        losses = w.let("losses", f"optax.sigmoid_binary_cross_entropy({x}, {y})")
    elif spelling == "log_sigmoid":
        terms = f"-{y} * jax.nn.log_sigmoid({x}) - (1 - {y}) * jax.nn.log_sigmoid(-{w.same(x)})"
        losses = w.let("losses", terms)
    else:
        p = w.step("probs", f"jax.nn.sigmoid({x})")
        p = w.let("probs", f"jnp.clip({p}, 0.01, 0.99)") if w.mutates() else p
        terms = f"-{y} * jnp.log({p}) - (1 - {y}) * jnp.log({w.number(1)} - {w.same(p)})"
        if spelling == "ferrax":
            terms = f'fx.losses.binary_cross_entropy({p}, {y}, "none")'
        losses = w.let("losses", terms)
    if w.chance(0.25):
        losses = f"jnp.where({w.mask(w.shape)}, {losses}, 0)"
    return w.let("loss", f"{losses}.{w.pick('sum', 'mean')}()")


def weighted_sum(w, x):
    return w.let("loss", w.total(x))
