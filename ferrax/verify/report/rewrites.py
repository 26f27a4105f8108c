"""What `check_rewrites` returns."""

import dataclasses
import math
from typing import Literal

from ferrax._util.tables import Table
from ferrax._util.text import escaped, printable
from ferrax.verify.report._finding import Verdict
from ferrax.verify.report.results import SEVERITY, HasVerdict

Outcome = Literal["gained", "lost", "unjudged"]

_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Difference:
    """A result of `ferrax.value_and_grad` that differs from JAX's by more than rounding.

    Attributes:
        name: `"value"`, or the path of the array whose gradient it is.
        outcome: Whether Ferrax `"gained"` digits or `"lost"` them. It is `"unjudged"` if float64
            gives no answer either.
        verdict: What that means for the report.
        rewrites: The rewrites behind it.
        error: Ferrax's largest error where the two differ, relative to the true values there. It
            is infinite for a NaN, and NaN if the true values are not known.
        jax_error: The same for JAX.
    """

    name: str
    outcome: Outcome
    verdict: Verdict
    rewrites: tuple[str, ...]
    error: float
    jax_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class RewriteReport(HasVerdict):
    """The result of `check_rewrites`. It prints as text, and shows as HTML in a notebook.

    Attributes:
        name: What was checked.
        rewrites: The names of the rewrites that fired.
        differences: The results that differ, the worst first.
    """

    name: str
    rewrites: tuple[str, ...]
    differences: tuple[Difference, ...]

    @property
    def verdict(self) -> Verdict:
        """`"pass"` if every difference is a gain, and `"wrong"` if one is a loss.

        It is `"inconclusive"` if float64 cannot judge one. It is `"fragile"` for a loss that is
        negligible beside the other elements, or that is gone at inputs nearby, as at a tie.
        """
        return min((each.verdict for each in self.differences), key=SEVERITY.index, default="pass")

    def _table(self) -> Table:
        rows = [
            [
                d.name,
                _OUTCOMES[d.outcome],
                ", ".join(d.rewrites),
                *map(_shown, (d.error, d.jax_error)),
            ]
            for d in self.differences[:_MOST_ROWS]
        ]
        notes = [f"and {len(self.differences) - len(rows)} more"] * (
            len(self.differences) > len(rows)
        )
        notes.append(f"Rewrites: {', '.join(self.rewrites) or 'none'}")
        if not rows:
            notes.append("The value and the gradients are JAX's, to rounding.")
        blamed = [name for d in self.differences if d.verdict == "wrong" for name in d.rewrites]
        if blamed:
            notes.append(f"This is a bug in Ferrax. Pass rewrites={dict.fromkeys(blamed, False)}.")
        return Table(["Result", "Ferrax", "Through", "Its error", "JAX's error"], rows, 2, notes)

    def __repr__(self) -> str:
        table = self._table()
        body = table.text() if table.rows else "\n".join(table.notes)
        return f"{printable(self.name)}: {self.verdict}\n{body}"

    def _repr_html_(self) -> str:
        table = self._table()
        body = table.html() if table.rows else f"<p>{'<br>'.join(map(escaped, table.notes))}</p>"
        return f"<p><b>{escaped(self.name)}: {self.verdict}</b></p>{body}"


_OUTCOMES = {"gained": "gained digits", "lost": "lost digits", "unjudged": "differs, unjudged"}


def _shown(error: float) -> str:
    return "unknown" if math.isnan(error) else "not finite" if math.isinf(error) else f"{error:.1e}"
