"""The record that declares an op."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ferrax.rules.implementations import Implementation
from ferrax.rules.signatures import needs

# What a gradient formula may ask for beside the op's own arguments.
_PROVIDED = ("g", "y", "like")


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """All that is declared about one op. `ferrax.rule` describes the fields."""

    body: Callable[..., Any]
    _: dataclasses.KW_ONLY
    grads: Mapping[str, Callable[..., Any]] | Sequence[str]
    value: Callable[..., Any] | None = None
    forward: Callable[..., tuple[Any, Any]] | None = None
    backward: Callable[..., Mapping[str, Any]] | None = None
    elementwise: bool = False
    discrete: Sequence[str] = ()
    integers: bool = False
    widen: bool | Literal["if_mixed"] = True
    validate: Callable[..., Any] | None = None
    formula: str = ""
    domain: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    kinks: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()
    surrogate: Callable[..., Any] | None = None
    implementations: Sequence[Implementation] = ()
    package: str = "user"

    def __post_init__(self) -> None:
        self._validate_form()
        self._validate_implementations()
        self._validate_names()

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def label(self) -> str:
        """The op's name in traces and profiles, such as `ferrax.tanh`."""
        return f"{self.package}.{self.name}"

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        """The arguments that are arrays. The others are static options."""
        arrays = {*self.grads, *self.discrete}
        return tuple(name for name in self.signature.parameters if name in arrays)

    def _validate_form(self) -> None:
        if not self.grads or isinstance(self.grads, str):
            raise TypeError(
                f"{self.name}: grads= must name the arguments that get a gradient, "
                "as in grads={'x': lambda g, x: ...} or, in the long form, grads=['x']."
            )
        if isinstance(self.grads, Mapping):
            if self.forward or self.backward:
                raise TypeError(
                    f"{self.name}: give either a formula per argument in grads=, "
                    "or forward= and backward= with a list of names in grads=, not both."
                )
            for name, formula in self.grads.items():
                if not callable(formula):
                    raise TypeError(
                        f"{self.name}: the gradient of {name} must be a function such as "
                        f"lambda g, {name}: ..., not {formula!r}. "
                        "List an integer or boolean argument in discrete=."
                    )
        elif not (self.forward and self.backward):
            raise TypeError(
                f"{self.name}: grads= has no formulas, so both forward= and backward= are needed."
            )
        elif self.value or self.elementwise:
            raise TypeError(
                f"{self.name}: value= and elementwise= belong to the short form. "
                "Remove them, or give a formula per argument in grads=."
            )

    def _validate_implementations(self) -> None:
        given = self.implementations
        if not isinstance(given, Sequence) or not all(isinstance(i, Implementation) for i in given):
            raise TypeError(
                f"{self.name}: implementations= must be a list of ferrax.rules.Implementation."
            )
        if len({each.name for each in given}) < len(given):
            raise TypeError(f"{self.name}: two implementations have one name. Rename one of them.")

    def _validate_names(self) -> None:
        parameters = self.signature.parameters
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(
                    f"{self.name}: every argument needs a name that works as a keyword. "
                    "Spell out *args and **kwargs, and remove any '/'."
                )
            if parameter.name in ("g", "like", "saved"):
                raise TypeError(
                    f"{self.name}: gradient formulas use the name {parameter.name!r} "
                    "for themselves. Rename that argument."
                )

        def require(field: str, names: Any, extra: Sequence[str] = ()) -> None:
            known = dict.fromkeys([*extra, *parameters])
            for name in names:
                if name not in known:
                    raise TypeError(
                        f"{self.name}: {field} names {name!r}, "
                        f"which is not one of: {', '.join(known)}."
                    )

        for field in ("grads", "discrete", "domain", "kinks"):
            require(f"{field}=", getattr(self, field))
        for sample in self.samples:
            require("a sample", sample)
        for field in ("value", "forward", "validate"):
            if function := getattr(self, field):
                require(f"{field}=", needs(function), ["like"] * (field == "forward"))
        if self.surrogate:
            require("surrogate=", needs(self.surrogate), ["g"])
        backwards = {"backward=": self.backward} if self.backward else {}
        for each in self.implementations:
            require(f"forward= of {each.name!r}", needs(each.forward), ["like"])
            for field in ("why_unsupported", "why_slower"):
                require(f"{field}= of {each.name!r}", needs(getattr(each, field)), ["device"])
            if callable(each.self_test):
                require(f"self_test= of {each.name!r}", needs(each.self_test))
            backwards[f"backward= of {each.name!r}"] = each.backward
        for field, backward in backwards.items():
            require(field, needs(backward), ["g", "saved", "like"])
            if unsaved := [name for name in needs(backward) if name in self.operands]:
                raise TypeError(
                    f"{self.name}: {field} asks for the array {unsaved[0]!r}. "
                    "Return it from forward= among the saved values, and read it from `saved`."
                )
        if isinstance(self.grads, Mapping):
            for name, formula in self.grads.items():
                require(f"the gradient of {name}", needs(formula), _PROVIDED)
