"""Writing a program line by line, and the mutations that any idiom can use.

An idiom is a function of a `Writer` and the name of an array of shape `writer.shape`. It writes
some lines, and returns the name of its result. A block's result has the shape and the dtype of its
argument, and a loss's result is a scalar.
"""

import contextlib
import itertools
import random

import jax.numpy as jnp

from generated.inputs import DTYPES, HAZARDS, Input


class Writer:
    """The random choices and the text of one program.

    Attributes:
        shape: Batch, length and features. A mapped function has a smaller batch.
        setup: Lines before the loss function, which hold Python state.
        hoisted: The first lines of the loss function, outside any helper.
        inputs: The entries of `p`, which is differentiated, and of `d`, which is not.
        scalars: Names in scope that a custom rule may close over.
        axis_names: The named axes in scope.
        nesting: The constructs around the present line.
        hazards: Those for which float64 is exact enough to judge this program.
        is_calculus: Whether the gradient is the slope of the value, as finite differences give it.
        is_traceable: Whether Python branches on no value.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.eager, self.on_gpu = self.chance(0.13), self.chance(0.25)
        self.dtype = self.pick("f32", "bf16", "f16", *["bf16"] * self.on_gpu, "f32", "f32", "f32")
        self.shape = self.pick((2, 4, 4), (4, 4, 4), (2, 6, 4), (2, 4, 8))
        self.mutation_rate = self.pick(0, 0, 0.04, 0.12)
        self.setup, self.hoisted, self.lines = [], [], []
        self.inputs = {"p": {}, "d": {}}
        self.scalars, self.axis_names, self.nesting = [], [], []
        self.hazards = set(HAZARDS)
        self.is_calculus = self.is_traceable = True
        self._count, self._depth, self._also_used = itertools.count(1), 0, []

    def pick(self, *options):
        return self.random.choice(options)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability):
        return self.random.random() < probability

    def mutates(self):
        return self.chance(self.mutation_rate)

    def name(self, stem):
        return f"{stem}{next(self._count)}"

    def line(self, text):
        self.lines.append("    " * self._depth + text)

    def let(self, stem, expression):
        self.line(f"{(name := self.name(stem))} = {expression}")
        return name

    def let_anywhere(self, stem, expression):
        """A value that needs only the inputs, made here or outside the helpers around this line."""
        if self.chance(0.5):
            return self.let(stem, expression)
        self.hoisted.append(f"{(name := self.name(stem))} = {expression}")
        return name

    @contextlib.contextmanager
    def indented(self, header):
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def having(self, **attributes):
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        yield
        vars(self).update(before)

    def param(self, stem, shape, dtype=None, **options):
        return self._input("p", stem, Input(tuple(shape), dtype or self.dtype, **options))

    def data(self, stem, shape, dtype=None, **options):
        return self._input("d", stem, Input(tuple(shape), dtype or self.dtype, **options))

    def _input(self, group, stem, described):
        self.inputs[group][name := self.name(stem)] = described
        return f'{group}["{name}"]'

    def kernel(self, *shape):
        return self.param("w", shape, number=shape[-2] ** -0.5)

    def mask(self, shape, axis=-1):
        return self.data("mask", shape, kind="mask", axis=axis)

    def fill(self, dtype):
        """The text and the value of a number that masks, and that `dtype` can hold."""
        lowest = float(jnp.finfo(DTYPES[dtype]).min)
        fills = {f'jnp.finfo("{DTYPES[dtype]}").min': 7, "-jnp.inf": 2, "-1e4": 1, "-3.0": 0.4}
        if dtype != "f16":
            fills |= {"-1e9": 4, "-1e30": 0.5, "-2.3819763e38": 0.5}
        text = self.weighted(fills | {"0.0": 0.2, "1e4": 0.1})
        return text, lowest if "finfo" in text else float(text.replace("jnp.", ""))

    def differentiates_twice(self):
        """The terms of a second derivative are squares, and of huge ones no digit would be left."""
        self.hazards -= {"huge", "offset", "extremes"}

    def stopped(self, x):
        self.is_calculus = False
        return f"lax.stop_gradient({x})"

    def number(self, usual):
        """A constant of an idiom, or as a mutation another one."""
        return self.pick(0.5, 2.0, 1.01, 0.0, -1.0) if self.mutates() else usual

    def axis(self, usual, rank=3):
        return self.random.randrange(rank) if self.mutates() else usual

    def same(self, x, shape=None):
        """A second use of `x`, or as a mutation another array of its shape."""
        if not self.mutates():
            return x
        shape = shape or self.shape
        pairs = itertools.combinations(range(len(shape)), 2)
        swaps = [f"{x}.swapaxes({i}, {j})" for i, j in pairs if shape[i] == shape[j]]
        other = self.pick(f"jnp.flip({x}, -1)", f"(0.5 * {x})", None, *swaps)
        return other or self.stopped(x)

    def reduced(self, function, x, axis, shape=None):
        """A reduction that broadcasts against `x`. Mutated, it lands on other axes."""
        shape = shape or self.shape
        axis = self.axis(axis, len(shape))
        axes = sorted(i % len(shape) for i in (axis if isinstance(axis, tuple) else [axis]))
        kept = tuple(n for i, n in enumerate(shape) if i not in axes)
        if kept == tuple(shape[len(axes) :]) and (self.mutates() or self.mutates()):
            return f"{function}({x}, {axis})"
        if self.chance(0.2):
            return f"jnp.expand_dims({function}({x}, {axis}), {tuple(axes)})"
        return f"{function}({x}, {axis}, keepdims=True)"

    def step(self, stem, expression):
        """An intermediate value of an idiom. A mutation puts something after it."""
        x = self.let(stem, expression)
        if not self.mutates():
            return x
        choice = self.pick("use", "use", "cast", "stop", "name", "shard", "reshape", "jit")
        if choice == "use":
            self._also_used.append(x)
            return x
        if choice == "stop":
            return self.let(
                stem, self.pick("{1}", "0.5 * {0} + 0.5 * {1}").format(x, self.stopped(x))
            )
        if choice == "cast":
            return self.let(
                stem, f"{x}.astype({self.pick('f32', 'bf16', 'f16')}).astype({x}.dtype)"
            )
        if choice == "reshape":
            return self.let(stem, f"{x}.ravel().reshape({x}.shape)")
        if choice == "jit":
            return self.let(stem, f"jax.jit(lambda x: x)({x})")
        return self.annotated(stem, x)

    def annotated(self, stem, x):
        """`x` with a name for checkpoints, or with a sharding constraint."""
        if self.eager or "sharded" in self.nesting or self.chance(0.6):
            return self.let(stem, f'checkpoint_name({x}, "{stem}")')
        return self.let(stem, f"lax.with_sharding_constraint({x}, NamedSharding(mesh, P()))")

    def idiom(self, write, x):
        """The result of an idiom, plus a term for each intermediate value that is also used."""
        with self.having(_also_used=[]):
            y = write(self, x)
            for used in self._also_used:
                y = self.let("y", f"{y} + jnp.arctan({used}).mean().astype({y}.dtype)")
        return y

    def total(self, x):
        """A scalar that gives each element of `x` a cotangent of its own."""
        weights = self.data("weights", self.shape, self.pick("f32", self.dtype), kind="plain")
        return f"jnp.sum({x} * {weights})"
