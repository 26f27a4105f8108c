"""Attention, in the layouts and with the masks that models use.

Axes have letters: b for the batch, t for queries, s for keys, n for heads, which are k key heads
of g each, m for the batch and the heads merged, and h for features.
"""

from generated import layers


class _Scores:
    """Scores on their way from the first product to the softmax."""

    def __init__(self, w, name, axes, sizes, dtype):
        self.w, self.name, self.axes, self.sizes, self.dtype = w, name, axes, sizes, dtype

    def shape(self, spans=None):
        return tuple(self.sizes[a] if a in (spans or self.axes) else 1 for a in self.axes)

    def update(self, expression):
        self.name = self.w.step("scores", expression)

    def positional_mask(self):
        w, queries, keys = self.w, self.sizes["t"], self.sizes["s"]
        row, column = f"jnp.arange({queries})[:, None]", f"jnp.arange({keys})"
        offset = w.pick(-1, 1, keys - queries) if w.mutates() else 0
        window = w.pick(1, 2, queries // 2)
        spellings = {
            f"jnp.tri({queries}, {keys}, {offset}, dtype=bool)": 3,
            f"np.tri({queries}, {keys}, {offset}, dtype=bool)": 1,
            f"jnp.tril(jnp.ones(({queries}, {keys}), bool), {offset})": 1,
            f"({row} >= {column})": 1,
            f"(({row} >= {column}) & ({row} - {column} < {window}))": 1.5,
            f"(jnp.abs({row} - {column}) <= {window})": 0.5,
            f"({row} {w.pick('>', '<=')} {column})": 0.5,
        }
        mask = w.weighted(spellings)
        if (self.axes.index("s") < self.axes.index("t")) != (queries == keys and w.mutates()):
            mask += ".T"
        if not self.axes.endswith(("ts", "st")) or w.chance(0.3):
            mask += f".reshape{self.shape('ts')}"
        return w.let_anywhere("causal", mask)

    def _padding_shape(self):
        return self.shape(self.w.pick("bms", "bms", "bms", "bmts", "ts", self.axes, "bmt"))

    def mask(self, positional=0.55):
        w = self.w
        if w.chance(positional):
            return self.positional_mask()
        mask = w.mask(self._padding_shape(), self.axes.index("s"))
        return w.let("mask", f"{mask} & {self.positional_mask()}") if w.chance(0.2) else mask

    def select(self):
        w, mask, fill = self.w, self.mask(), self.w.fill(self.dtype)[0]
        spellings = {
            f"jnp.where({mask}, {self.name}, {fill})": 5,
            f"jnp.where(~{mask}, {fill}, {self.name})": 1,
            f"jnp.where({mask}.astype(f32) == 0, {fill}, {self.name})": 1,
        }
        self.update(w.weighted(spellings))

    def padding(self):
        """A bias that masks. Like a stored mask, it may have a narrower dtype than the scores."""
        w = self.w
        dtype = w.weighted({"f32": 3, "f16": 4, "bf16": 1}) if self.dtype == "f32" else self.dtype
        dtype = "f32" if w.chance(0.1) else dtype
        fill, value = w.fill(dtype)
        w.is_calculus &= abs(value) < 1e5  # in float64 too, a small step would be absorbed
        if w.chance(0.5):
            shape, axis = self._padding_shape(), self.axes.index("s")
            bias = w.data("padding", shape, dtype, kind="padding", number=value, axis=axis)
        else:
            mask = self.mask(positional=0.3)
            spellings = [f"jnp.where({mask}, 0, {fill}).astype({dtype})"] * 2
            spellings += [f"(1 - {mask}.astype({dtype})) * {fill}"] * ("inf" not in fill)
            is_local = not any(line.startswith(f"{mask} =") for line in w.hoisted)
            let = w.let if is_local and "[" not in mask else w.let_anywhere
            bias = let("padding", w.pick(*spellings))
        if dtype != self.dtype:
            self.dtype = "f32"
            bias += ".astype(f32)" * w.chance(0.8)
        return bias

    def learned_bias(self):
        w = self.w
        self.dtype = "f32" if w.chance(0.15) else self.dtype
        shape = self.shape(w.pick("nkgts", "ts", self.axes, "s"))
        return w.pick(w.param, w.param, w.data)("bias", shape, self.dtype)

    def add_padding(self):
        self._add(self.padding())

    def add_learned_bias(self):
        self._add(self.learned_bias())

    def _add(self, bias):
        x = self.name
        self.update(self.w.weighted({f"{x} + {bias}": 6, f"{bias} + {x}": 1, f"{x} - -{bias}": 1}))

    def scale(self):
        w, features = self.w, self.sizes["h"]
        spellings = {f"* {features**-0.5}": 2, f"/ jnp.sqrt({features})": 1, "/ 0.5": 3, "* 3": 1}
        if self.dtype != "f16" and "huge" in w.hazards:
            spellings["* 1e10"] = 0.3
        factor = f"* {w.number(2.0)}" if w.mutates() else w.weighted(spellings)
        if w.mutates():
            factor = f"* {w.param('temperature', (), self.dtype)}"
        self.update(f"{self.name} {factor}")

    def widen(self):
        self.dtype = "f32"
        self.update(f"{self.name}.astype(f32)")

    def cap(self):
        w, x = self.w, self.name
        cap = w.pick(0.5, 5, 50)
        if w.mutates():
            cap = w.pick(-2, f"(2 + {w.param('cap', (), self.dtype)} ** 2)")
        spellings = {
            f"{cap} * jnp.tanh({x} / {cap})": 3,
            f"jnp.tanh({x} * (1 / {cap})) * {cap}": 2,
            f"{cap} * jnp.tanh({x} / ({cap} * {self.sizes['h'] ** 0.5}))": 1,
            f"({cap} * jnp.tanh({x}.astype(f32) / {cap})).astype({x}.dtype)": 1,
            f"jnp.tanh({x})": 0.5,
        }
        self.update(w.weighted(spellings))

    def annotate(self):
        self.name = self.w.annotated("scores", self.name)

    def weights(self):
        w = self.w
        odds = {self.cap: 0.2, self.widen: 0.3, self.add_learned_bias: 0.25}
        odds |= {self.add_padding: 0.5, self.select: 0.6, self.annotate: 0.08}
        if w.on_gpu and w.dtype != "f32" and w.chance(0.6):  # cuDNN takes no bias
            odds = {self.widen: 0.3, self.select: 0.8}
        steps = [step for step, probability in odds.items() if w.chance(probability)]
        steps += [w.pick(self.select, self.add_padding)] * w.chance(0.15)
        if w.chance(0.4):
            w.random.shuffle(steps)
        if w.chance(0.85):
            steps.insert(w.pick(0, len(steps)), self.scale)
        if self.add_padding in steps and w.chance(0.3):  # a temperature, which scales masks too
            steps.append(self.scale)
        for step in steps:
            step()
        axis = self.axes.index("s") - len(self.axes)
        if w.chance(0.06):
            weights = w.step("probs", f"jax.nn.softmax({self.name}, {axis}, where={self.mask()})")
        else:
            weights = layers.softmax(w, self.name, axis, self.shape(), may_be_huge=True)
        if w.mutates():
            weights = w.let("probs", f"jnp.where({w.mask(self.shape())}, {weights} / 0.75, 0)")
        weights = w.annotated("probs", weights) if w.chance(0.05) else weights
        if self.dtype != w.dtype and w.chance(0.8):
            weights = w.let("probs", f"{weights}.astype({w.dtype})")
        return weights


def _first_product(w, equation, q, k):
    """The scores and their dtype."""
    if w.chance(0.12):
        return w.step(
            "scores", f'jnp.einsum("{equation}", {q}, {k}, preferred_element_type=f32)'
        ), "f32"
    return w.step("scores", f'jnp.einsum("{equation}", {q}, {k})'), w.dtype


def _repeated(w, x, sizes):
    if sizes["g"] == 1:
        return x
    if w.mutates() or w.chance(0.1):  # this pairs the heads differently
        return w.step("x", f"jnp.tile({x}, (1, 1, {sizes['g']}, 1))")
    return w.step("x", f"jnp.repeat({x}, {sizes['g']}, 2)")


def _by_einsum(w, q, k, v, sizes):
    k, v, axes = (
        _repeated(w, k, sizes),
        _repeated(w, v, sizes),
        w.pick("bnts", "bnts", "btns", "nbst"),
    )
    scores, dtype = _first_product(w, f"btnh,bsnh->{axes}", q, k)
    weights = _Scores(w, scores, axes, sizes, dtype).weights()
    if sizes["t"] == sizes["s"] and w.mutates():
        axes = axes.translate(str.maketrans("ts", "st"))
    if w.chance(0.2):
        return f'jnp.einsum("bsnh,{axes}->btnh", {v}, {weights})'
    return f'jnp.einsum("{axes},bsnh->btnh", {weights}, {v})'


def _heads_first(w, q, k, v, sizes):
    arrays = zip("qkv", (q, _repeated(w, k, sizes), _repeated(w, v, sizes)), strict=True)
    return [w.let(stem, f"{x}.swapaxes(1, 2)") for stem, x in arrays]


def _by_matmul(w, q, k, v, sizes):
    q, k, v = _heads_first(w, q, k, v, sizes)
    scores = w.step("scores", f"{q} @ {k}.mT")
    return f"({_Scores(w, scores, 'bnts', sizes, w.dtype).weights()} @ {v}).swapaxes(1, 2)"


def _regrouped(w, x, axes, sizes, first):
    """A reshape that merges or splits axes. Mutated, it pairs the two from `first` wrongly."""
    if w.mutates():
        x = f"{x}.swapaxes({first}, {first + 1})"
    return w.step("x", f"{x}.reshape{tuple(sizes[a] for a in axes)}")


def _with_heads_in_the_batch(w, q, k, v, sizes):
    q, k, v = (
        w.let("x", f"{x}.reshape({sizes['m']}, -1, {sizes['h']})")
        for x in _heads_first(w, q, k, v, sizes)
    )
    scores = w.step("scores", f"{q} @ {k}.mT")
    if w.chance(0.6):
        scores = _Scores(w, _regrouped(w, scores, "bnts", sizes, 0), "bnts", sizes, w.dtype)
        weights = _regrouped(w, scores.weights(), "mts", sizes, 0)
    else:
        weights = _Scores(w, scores, "mts", sizes, w.dtype).weights()
    return f"({weights} @ {v}).reshape{tuple(sizes[a] for a in 'bnth')}.swapaxes(1, 2)"


def _in_groups(w, q, k, v, sizes):
    q, axes = _regrouped(w, q, "btkgh", sizes, 1), w.pick("btkgs", "bkgts")
    scores, dtype = _first_product(w, f"btkgh,bskh->{axes}", q, k)
    if w.chance(0.65):  # as in Gemma, whose softmax sees one axis of heads
        merged, first = axes.replace("kg", "n"), axes.index("k")
        scores = _Scores(w, _regrouped(w, scores, merged, sizes, first), merged, sizes, dtype)
        weights = _regrouped(w, scores.weights(), axes, sizes, first - 1)
    else:
        weights = _Scores(w, scores, axes, sizes, dtype).weights()
    return f'jnp.einsum("{axes},bskh->btkgh", {weights}, {v})'


def _one_row_at_a_time(w, q, k, v, sizes):
    """Matrices, as in Equinox, with a `vmap` over the heads and one over the batch."""
    k, v, head = _repeated(w, k, sizes), _repeated(w, v, sizes), w.name("head")
    with w.indented(f"def {head}(q, k, v):"), w.having(_also_used=[]):
        scores = _Scores(w, w.step("scores", "q @ k.T"), "ts", sizes, w.dtype)
        w.line(f"return {scores.weights()} @ v")
    head = w.pick(head, head, f"jax.checkpoint({head})")
    return f"jax.vmap(jax.vmap({head}, 1, 1))({q}, {k}, {v})"


def _from_a_library(w, q, k, v, sizes):
    scores, options = _Scores(w, None, "bnts", sizes, w.dtype), ""
    if w.chance(0.5):
        options += f", bias={w.pick(scores.padding, scores.learned_bias)()}"
        options += f" * jnp.ones((1, 1, 1, 1), {w.dtype})" * ("[" not in options)
    # The library's fill is the lowest number of the dtype. In float64 that is another program, in
    # which it no longer competes with float16's lowest bias.
    if w.chance(0.6) and not (w.dtype == "f16" and "padding" in options):
        options += f", mask=jnp.broadcast_to({scores.mask()}, {scores.shape()})"
    if w.chance(0.5):
        k, v = _repeated(w, k, sizes), _repeated(w, v, sizes)
        return f"linen.dot_product_attention({q}, {k}, {v}{options})"
    options += w.pick("", ", is_causal=True", ", is_causal=True, local_window_size=(2, 0)")
    return f"jax.nn.dot_product_attention({q}, {k}, {v}{options})"


_LAYOUTS = {
    _by_einsum: 4,
    _by_matmul: 4,
    _with_heads_in_the_batch: 1.5,
    _in_groups: 2.5,
    _one_row_at_a_time: 1.5,
    _from_a_library: 1.5,
}


def attention(w, x):
    batch, length, features = w.shape
    heads, key_heads = w.pick((1, 1), (2, 2), (2, 2), (2, 1), (4, 2), (4, 4))
    width = 8 if w.on_gpu and w.dtype != "f32" else w.pick(2, 4)  # cuDNN takes multiples of 8
    keys = length + w.pick(0, 0, 0, 0, 0, 2, -1)
    sizes = {"b": batch, "t": length, "s": keys, "n": heads, "k": key_heads, "h": width}
    sizes |= {"g": heads // key_heads, "m": batch * heads}

    def projected(stem, count):
        y = (
            x
            if stem == "q" and count * width == features
            else f"({x} @ {w.kernel(features, count * width)})"
        )
        return w.let(stem, f"{y}.reshape({batch}, {length}, {count}, {width})")

    q = projected("q", heads)
    q = w.let("q", f"{q} * {width**-0.5}") if w.chance(0.15) else q
    k, v = (
        projected(stem, key_heads)
        if keys == length and w.chance(0.25)
        else w.weighted({w.param: 6, w.data: 1})(stem, (batch, keys, key_heads, width))
        for stem in "kv"
    )
    y = w.let("y", w.weighted(_LAYOUTS)(w, q, k, v, sizes))
    y = w.let("y", f"{y}.reshape({batch}, {length}, -1).astype({x}.dtype)")
    return (
        y if heads * width == features else w.let("y", f"{y} @ {w.kernel(heads * width, features)}")
    )
