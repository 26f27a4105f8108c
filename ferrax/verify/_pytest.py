"""The pytest plugin: `pytest --ferrax my_package.rules` adds one test for each rule there.

pytest imports this module on every run, so it imports JAX only when `--ferrax` is given.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ferrax.verify.targets import Target


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ferrax", "gradient rule checks")
    group.addoption(
        "--ferrax",
        action="append",
        default=[],
        metavar="TARGET",
        help="check the gradient rules in MODULE or FILE.py, or just the one at TARGET:NAME",
    )
    group.addoption("--ferrax-strict", action="store_true", help="fail fragile rules too")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.Session) and report.passed:
        for spec in dict.fromkeys(collector.config.getoption("--ferrax")):
            report.result.append(_Rules.from_parent(collector, name=spec, nodeid=f"ferrax[{spec}]"))
    return report


class _Rules(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        from ferrax._util.host import allow_the_cpu
        from ferrax.verify.targets import resolve

        allow_the_cpu()
        try:
            targets = resolve(self.name)
        except (TypeError, ValueError) as error:
            raise self.CollectError(str(error)) from error
        for target in targets:
            yield _Rule.from_parent(self, name=target.name, target=target)


class _Rule(pytest.Item):
    def __init__(self, *, target: "Target", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = target

    def runtest(self) -> None:
        report = self.target.check(progress=False)
        if not report.ok(strict=self.config.getoption("--ferrax-strict")):
            pytest.fail(str(report), pytrace=False)

    def reportinfo(self) -> tuple[Any, None, str]:
        return self.path, None, f"gradient rule {self.name}"
