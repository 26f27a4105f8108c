"""Finding the layers that repeat, so that a table or a drawing can show them once."""

import collections
import functools
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ferrax.graph.inspect._steps import Step

_Path = tuple[str, ...]


def originals(items: Sequence[Hashable]) -> list[int]:
    """For each item, the position of the one that it repeats, or else its own.

    Only a pattern that directly follows itself counts. Its last round may be cut short.

    >>> originals("abcbcbda")
    [0, 1, 2, 1, 2, 1, 6, 7]
    """

    def length(start: int, period: int) -> int:
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        return end - start if end - start >= 2 * period else 0

    found: list[int] = []
    while (start := len(found)) < len(items):
        periods = range(1, (len(items) - start) // 2 + 1)
        period = max(periods, key=functools.partial(length, start), default=1)
        if count := length(start, period):
            pattern = originals(items[start : start + period])
            found += [start + pattern[i % period] for i in range(count)]
        else:
            found.append(start)
    return found


def costs(steps: Sequence[Step]) -> Hashable:
    """What has to be equal for two lists of steps to be shown as one."""
    work = [step for step in steps if step.flops or not step.is_plumbing]
    ops = tuple((step.name, step.phase, step.rule, step.rewrite, step.flops) for step in work)
    return ops, sum(step.saved_bytes for step in steps)


def first_alike(steps: Mapping[str, Sequence[Step]], kinds: Mapping[str, str]) -> dict[str, str]:
    """For each module, the one that stands for it: its counterpart in the first of a run of layers.

    Layers are alike if their names differ in a final number only, and all the modules inside them
    have the same names, classes and `costs`. `steps` has each module's, in order of first call.
    """
    paths = {tuple(path.split(".")): path for path in steps}
    children: dict[_Path, dict[str, None]] = collections.defaultdict(dict)
    for parts in paths:
        for depth, name in enumerate(parts):
            children[parts[:depth]][name] = None

    @functools.cache
    def contents(parts: _Path) -> Hashable:
        own = (kinds[paths[parts]], costs(steps[paths[parts]])) if parts in paths else None
        return own, tuple((name, contents((*parts, name))) for name in children[parts])

    @functools.cache
    def stand_ins(parent: _Path) -> dict[str, str]:
        names = list(children[parent])
        layers = [
            (_stem(name), contents((*parent, name))) if _stem(name) != name else name
            for name in names
        ]
        return {name: names[i] for name, i in zip(names, originals(layers), strict=True)}

    return {
        path: ".".join(stand_ins(parts[:depth])[name] for depth, name in enumerate(parts))
        for parts, path in paths.items()
    }


def title(paths: Sequence[Any], kinds: Mapping[str, str]) -> str:
    """The name and the class of modules that are alike.

    >>> title(["blocks.0.norm", "blocks.1.norm", "blocks.2.norm"], {"blocks.0.norm": "RMSNorm"})
    'blocks.0-2.norm: RMSNorm'
    """
    if paths[0] is None:
        return "(outside modules)"
    levels = zip(*(path.split(".") for path in paths), strict=True)
    name = ".".join(_span(list(dict.fromkeys(names))) for names in levels)
    return f"{name or '(model)'}: {kinds[paths[0]]}"


def _stem(name: str) -> str:
    return re.sub(r"[0-9]+\Z", "", name)


def _span(names: Sequence[str]) -> str:
    """Names that differ in a final number, as `Dense_0-11`, `0,2,...,10` or `0,1,5`."""
    if len(names) == 1:
        return names[0]
    stem = _stem(names[0])
    numbers = sorted((name.removeprefix(stem) for name in names), key=int)
    strides = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
    if strides == {1}:
        return f"{stem}{numbers[0]}-{numbers[-1]}"
    if len(strides) == 1 and len(numbers) > 4:
        numbers[2:-1] = ["..."]
    return stem + ",".join(numbers)
