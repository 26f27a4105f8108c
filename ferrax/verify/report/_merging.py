"""Combining the reports on several examples into one."""

import dataclasses
import re
from collections.abc import Sequence

from ferrax.verify.report._finding import Finding
from ferrax.verify.report.results import SEVERITY, Report


def merged(reports: Sequence[Report]) -> Report:
    """Combine reports, keeping the first finding of each verdict for each rule, the worst first.

    A "wrong" finding drops the milder findings about the same rule, and those that name no rule.
    """
    first: dict[tuple[str | None, str], Finding] = {}
    for finding in (finding for report in reports for finding in report.findings):
        first.setdefault((finding.rule, finding.verdict), finding)
    wrong = {rule for rule, verdict in first if verdict == "wrong"}
    silenced = wrong | {None} if wrong else wrong
    kept = [f for f in first.values() if f.verdict == "wrong" or f.rule not in silenced]
    kept.sort(key=lambda finding: SEVERITY.index(finding.verdict))
    worst_first = sorted(reports, key=lambda report: report.verdict != "wrong")
    return dataclasses.replace(
        reports[0],
        findings=tuple(_at_position(finding, i) for i, finding in enumerate(kept)),
        warnings=tuple(dict.fromkeys(w for report in reports for w in report.warnings)),
        rules=tuple(dict.fromkeys(rule for report in reports for rule in report.rules)),
        errors=next((report.errors for report in worst_first if report.errors), ()),
        _curves=min(reports, key=lambda report: SEVERITY.index(report.verdict))._curves,
        probes=sum(report.probes for report in reports),
    )


def _at_position(finding: Finding, position: int) -> Finding:
    """A finding whose `reproduce` code reads it from its own position in the report."""
    if finding.reproduce is None:
        return finding
    code = re.sub(r"(?<=^found = report\.findings\[)\w+", str(position), finding.reproduce)
    return dataclasses.replace(finding, reproduce=code)
