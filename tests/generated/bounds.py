"""The bound on one array's error, and the verdict that follows from it."""

import jax
import jax.numpy as jnp
import numpy as np

from generated.running import smallest_on_a_cpu, widened

ROUNDINGS = 8  # as in `support.assert_close`
MARGIN = 2  # two errors, each as large as the largest that was measured, can add up
# A bound that admits an error of this share of an array's largest element shows nothing.
_MEANINGLESS = 1 / 8

IDENTICAL = "identical to JAX"
CLOSE = "within the bound"
BY_DIFFERENCES = "finite differences agree"
BOTH_RAISE = "both raise"
DIFFERENT = "different"
FAILED_STEP = "unjudged, as neither has a finite loss"
NO_REFERENCE = "unjudged, as JAX has no number"
ILL_CONDITIONED = "unjudged, as rounding decides it"
BEYOND_CUDNN = "programs in which cuDNN gave NaN for huge scores"
BY_CUDNN = "programs that differ only by cuDNN's own rounding"
NO_NUMBER = "no number where JAX has one"


def largest_finite(x):
    return np.max(np.abs(x), initial=0, where=np.isfinite(x))


def distance(a, b):
    """The distance between finite elements, and 0 for the others."""
    return np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b), 0)


class Leaf:
    """One array of Ferrax's result, with what is known so far of its true value.

    Attributes:
        param: The entry of p that it is the gradient of, if any.
        narrow: JAX's result in the program's dtypes, or NaN if there is none.
        wide: JAX's result in float64, or NaN until that is computed.
        by_rounding: How far rounding has been seen to move `wide`.
        by_jax: How far `narrow` has been seen to be from `wide`, or to move.
        may_overflow: Where JAX gives NaN or infinity at inputs a few roundings away, or has no
            digit right after a step that overflows.
        is_fragile: Where rounding can turn `wide` into NaN or infinity.
        needs_the_range: Where `wide` is what it is only because no step overflows in float64.
        slopes: Finite differences, or NaN.
        largest_slope: Of Ferrax's, with respect to any entry of p.
    """

    def __init__(self, path, got, narrow, terms, error_of_float64, coarsest_eps):
        self.name = f"result{jax.tree_util.keystr(path)}"
        self.param = getattr(path[-1], "key", None)
        limits = jnp.finfo(got.dtype)
        eps, self.tiny, self.largest = map(float, (limits.eps, limits.tiny, limits.max))
        self.smallest = smallest_on_a_cpu(limits)
        # Sums accumulate in float32 at least, and their errors add up as a random walk.
        self.precision = ROUNDINGS * eps + terms**0.5 * min(eps, 2.0**-23)
        self.got, self.error_of_float64 = widened(got), error_of_float64
        self.wide, self.slopes = (np.full(got.shape, np.nan) for _ in range(2))
        self.narrow = self.wide if narrow is None else widened(narrow)
        self.by_rounding, self.by_jax, self.slope_errors = (np.zeros(got.shape) for _ in range(3))
        flags = [np.zeros(got.shape, bool) for _ in range(3)]
        self.may_overflow, self.is_fragile, self.needs_the_range = flags
        self.coarsest_eps, self.alternatives, self.largest_slope = coarsest_eps, [], 0

    def bound(self, reference):
        floor = self.precision * max(largest_finite(reference), self.tiny) + self.error_of_float64
        return floor + MARGIN * (self.by_rounding + self.by_jax)

    def is_near_where_jax_has_none(self):
        """The rounding within JAX's functions cannot be measured there, so half of the digits of
        float32 have to be right."""
        allowed = self.bound(self.wide) + min(self.coarsest_eps, 2.0**-23) ** 0.5 * self.size()
        return ~np.isfinite(self.narrow) & (np.abs(self.got - self.wide) <= allowed)

    def error(self):
        """The distance to the nearest reference that accepts each element, or else infinity."""
        errors = []
        for reference in (self.narrow, self.wide, *self.alternatives):
            error = np.abs(self.got - reference)
            is_near = np.isfinite(error) & (error <= self.bound(reference))
            errors.append(np.where(is_near, error, np.inf))
        # NaN and infinity both say that there is no number, but an infinity has a sign.
        is_alike = ~np.isfinite(self.got) & ~np.isfinite(self.narrow) & (self.got != -self.narrow)
        is_alike |= (np.abs(self.wide) > self.largest) & (self.got == np.sign(self.wide) * np.inf)
        return np.where(is_alike, 0, np.min(errors, 0))

    def size(self):
        reference = self.wide if np.isfinite(self.wide).any() else self.narrow
        return max(largest_finite(reference), self.tiny)

    def is_open(self):
        return np.isinf(self.error())

    def is_sharp(self):
        """Whether every element is accepted, and by a bound that means something."""
        return self.error().max(initial=0) <= _MEANINGLESS * self.size() + self.error_of_float64

    def lacks_a_reference(self):
        """Where JAX has no right number that Ferrax should have matched."""
        allowed = _MEANINGLESS * np.abs(self.wide) + MARGIN * self.by_rounding
        allowed += self.error_of_float64
        jax_fails = (distance(self.narrow, self.wide) > allowed) | self.may_overflow
        jax_fails |= np.isinf(self.narrow) & (np.abs(self.wide) <= self.largest)
        is_noise = self.is_fragile | (self.by_jax * _MEANINGLESS > self.size())
        return ~np.isfinite(self.wide) | is_noise | (~np.isfinite(self.got) & jax_fails)

    def matches_the_slope(self):
        # No rounding can be measured on NaN, so there half of the digits have to be right.
        # A tiny slope may be what is left of terms near 1, or as large as another slope, so it is
        # allowed their rounding.
        size = max(largest_finite(self.slopes), largest_finite(self.got), self.coarsest_eps**0.5)
        size = max(size, MARGIN * self.coarsest_eps**0.5 * self.largest_slope)
        is_measured = np.isfinite(self.wide) & ~self.is_fragile
        unmeasured = np.where(is_measured, 0, self.coarsest_eps**0.5 * size)
        bound = self.bound(self.slopes) + unmeasured + MARGIN * self.slope_errors
        return np.abs(self.got - self.slopes) <= bound

    def verdict(self):
        """The verdict, and where the array is wrong."""
        is_open, has_slope = self.is_open(), np.isfinite(self.slopes) & np.isfinite(self.got)
        confirmed = has_slope & self.matches_the_slope()
        wrong = is_open & ~confirmed & (has_slope | ~self.lacks_a_reference())
        wrong &= ~self.is_near_where_jax_has_none()
        if wrong.any():
            return DIFFERENT, wrong
        if is_open.any():
            return (BY_DIFFERENCES if confirmed.any() else NO_REFERENCE), wrong
        return (CLOSE if self.is_sharp() else ILL_CONDITIONED), wrong

    def describe(self, wrong):
        """The kind of a difference, and the numbers at its worst element."""
        excess = np.nan_to_num(np.abs(self.got - self.wide) / self.bound(self.wide), nan=np.inf)
        i = np.unravel_index(np.argmax(np.where(wrong, excess, -1)), wrong.shape)
        kind = "another number"
        if not np.isfinite(self.got[i]):
            kind = NO_NUMBER
        elif self.needs_the_range[i] and not np.isfinite(self.narrow[i]):
            kind = "a wrong number where JAX overflows"
        elif not np.isfinite(self.narrow[i]):
            kind = "a wrong number where JAX has none"
        numbers = {"Ferrax": self.got, "JAX": self.narrow, "float64": self.wide}
        numbers |= {"bound": self.bound(self.wide), "finite differences": self.slopes}
        listed = ", ".join(f"{name} {np.asarray(x)[i]:.6g}" for name, x in numbers.items())
        place = f"{self.name} at {list(map(int, i))}"
        return kind, f"{wrong.sum()} of {wrong.size} elements, as {place}: {listed}"
