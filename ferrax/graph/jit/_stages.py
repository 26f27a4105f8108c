"""The stages of compiling ahead of time: traced, lowered and compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Calling(NamedTuple):
    """How to call a compiled program with modules, and which part of its outputs is the result."""

    run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    result: Callable[[Any], Any]


class Stage:
    """A stage of `jax.jit` or `nnx.jit`, whose attributes it has. The last one takes modules."""

    def __init__(self, stage: Any, calling: Calling) -> None:
        self._stage, self._calling = stage, calling

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    @property
    def out_info(self) -> Any:
        """The shapes and dtypes of the function's result."""
        return self._calling.result(self._stage.out_info)


class Executable(Stage):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it. As in JAX, the static arguments are left out."""
        return self._calling.run(self._stage, args, kwargs)


class Lowered(Stage):
    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        return Executable(self._stage.compile(*args, **kwargs), self._calling)


class Traced(Stage):
    def lower(self, **options: Any) -> Lowered:
        return Lowered(self._stage.lower(**options), self._calling)
