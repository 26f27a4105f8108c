"""Judging many seeds, and printing what was found."""

import collections
import traceback

import jax

import ferrax as fx
from generated.oracle import Difference, Report, judge
from generated.programs import generate


def judge_seeds(seeds):
    reports = []
    for seed in seeds:
        try:
            reports.append(judge(generate(seed)))
        except Exception:  # it fails the run, but does not end it
            failure = Difference(0, "the oracle raises", traceback.format_exc())
            reports.append(Report(seed, differences=[failure]))
    jax.clear_caches()  # thousands of live executables would use up the process's memory maps
    return reports


def described(report):
    """A seed's differences, and a script that shows the first."""
    program = generate(report.seed)
    lines = [
        f"Seed {report.seed}, case {case} ({program.hazards[case] or 'ordinary'}): {kind}: {detail}"
        for case, kind, detail in report.differences
    ]
    lines.append(f"Rewrites: {', '.join(sorted(report.fired)) or 'none seen'}\n")
    return "\n".join([*lines, program.script(report.differences[0].case)])


def summary(reports):
    fired = collections.Counter(name for report in reports for name in report.fired)
    verdicts = sum((report.verdicts for report in reports), collections.Counter())
    seeds = collections.defaultdict(list)
    for report in reports:
        for kind in {difference.kind for difference in report.differences}:
            seeds[kind].append(report.seed)
    return "\n".join(
        [
            f"Of {len(reports)} programs, each rewrite fired in:",
            *(f"{fired[name]:8}  {name}" for name in fx.graph.REWRITES),
            f"Of {verdicts.total()} arrays in their results:",
            *(f"{n:8}  {n / verdicts.total():6.1%}  {name}" for name, n in verdicts.most_common()),
            f"{sum(bool(report.differences) for report in reports)} programs have a difference.",
            *(f"{len(found):8}  {kind}: seeds {found}" for kind, found in sorted(seeds.items())),
        ]
    )
