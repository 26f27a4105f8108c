"""`ferrax rules`."""

import argparse
import json

from rich.table import Table

from ferrax.cli._output import console
from ferrax.rules.declaration import Rule
from ferrax.verify.targets import built_in


def _call(rule: Rule) -> str:
    parameters = rule.signature.parameters.values()
    parts = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    keywords = [i for i, p in enumerate(parameters) if p.kind is p.KEYWORD_ONLY]
    if keywords:
        parts.insert(keywords[0], "*")
    return f"{rule.name}({', '.join(parts)})"


def families() -> dict[str, list[Rule]]:
    """Ferrax's rules by the module that declares them, such as `ops.activations`."""
    grouped: dict[str, list[Rule]] = {}
    for target in built_in():
        rule = target.fn.rule  # type: ignore[attr-defined]
        grouped.setdefault(rule.body.__module__.removeprefix("ferrax."), []).append(rule)
    return dict(sorted(grouped.items(), key=lambda item: (item[0].startswith("losses"), item[0])))


def markdown() -> str:
    lines = []
    for family, rules in families().items():
        lines += [f"### {family}", "", "| Op | Value | Gradient |", "|---|---|---|"]
        for rule in rules:
            value = (rule.body.__doc__ or "").splitlines()[0].replace("*", "\\*")
            cells = [f"`{_call(rule)}`", value, f"`{rule.formula}`"]
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    if args.json:
        entries = [
            {"name": rule.name, "family": family, "call": _call(rule), "formula": rule.formula}
            for family, rules in families().items()
            for rule in rules
        ]
        print(json.dumps({"rules": entries}))
    elif args.markdown:
        print(markdown(), end="")
    else:
        table = Table("op", "gradient (g comes in, y is the output)", box=None, pad_edge=False)
        for family, rules in families().items():
            table.add_row()
            table.add_row("", family, style="bold")
            for rule in rules:
                table.add_row(rule.name, rule.formula)
        table.columns[0].no_wrap = True
        with (out := console()).capture() as captured:
            out.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    return 0
