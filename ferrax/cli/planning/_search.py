"""Finding the fastest settings that fit, or what would."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ferrax._util.tables import size
from ferrax.cli._output import BadInput
from ferrax.cli.planning._job import Job, Need, Settings
from ferrax.cli.planning._machine import Machine

# Compiling a step takes up to a minute. The estimate decides alone where it would still be right
# with this many times its temporaries, or with this many times fewer.
_DOUBT = 4
# The time of a token: passes through the model, and the tokens that reading its weights is worth.
_PASSES = {False: 2.0, True: 3.0, "offload": 3.3}
_READING = {None: 256, "nf4": 512}
_GPUS = ("t4", "l4", "a100-40gb", "h100")  # from the least memory to the most
_LENGTHS = [n << power for power in range(20, 3, -1) for n in range(15, 7, -1)]  # down to 128


class Choice(NamedTuple):
    job: Job
    settings: Settings
    need: Need

    def memory(self, machine: Machine) -> str:
        """A line on what it takes."""
        device, host = _taken(self.need, machine)
        text = size(device) + f" on the device and {size(host)} on the host" * bool(host)
        return f"{text}, by XLA's count" if self.need.is_counted else f"about {text}, estimated"

    def describe(self, say: Callable[..., None], machine: Machine) -> None:
        say("device", str(machine))
        say("settings", str(self.settings), style="bold" if self.settings.quantize else None)
        say("memory", self.memory(machine))

    def as_json(self, machine: Machine) -> dict[str, Any]:
        device, host = map(int, _taken(self.need, machine))
        memory = {"device_bytes": device, "host_bytes": host, "counted": self.need.is_counted}
        return {"device": machine.name, **self.settings._asdict(), **memory}


def choose(
    ways: Sequence[tuple[Job, Sequence[Settings]]], machine: Machine, *, exact: bool
) -> Choice:
    """The fastest way that fits. If none does, this raises, with advice.

    Quantizing changes the model, so it comes after every other way to fit.

    Args:
        ways: One job in rows of several lengths, from the shortest, each with its allowed settings.
        exact: Compile the step even if it is sure to fit.
    """

    def cost(way: tuple[Job, Settings]) -> tuple[bool, float]:
        job, x = way
        each = _PASSES[x.remat] * (1 + _READING[x.quantize] / x.rows / job.length)
        return bool(x.quantize), job.work * each

    tried: list[Choice] = []
    for job, settings in sorted(((job, x) for job, allowed in ways for x in allowed), key=cost):
        need = job.estimate(settings)
        is_sure = not exact and _fits(_scaled(need, _DOUBT), machine)
        if not is_sure and _fits(_scaled(need, 1 / _DOUBT), machine):
            if any(_rules_out(x, job, settings, machine) for x in tried):
                continue
            need = _measured(job, settings, machine)
        if _fits(need, machine):
            return Choice(job, settings, need)
        tried.append(Choice(job, settings, need))
    job, allowed = ways[0]
    leanest = _leanest(job, machine, allowed)
    counted = (x for x in tried if x[:2] == (job, leanest) and x.need.is_counted)
    choice = next(counted, None) or Choice(job, leanest, _measured(job, leanest, machine))
    if not _fits(choice.need, machine):
        raise BadInput(_refusal(machine, choice))
    return choice


def _measured(job: Job, settings: Settings, machine: Machine) -> Need:
    """XLA's count, or the estimate where XLA cannot compile for this machine."""
    try:
        return job.count(settings, machine)
    except (ImportError, RuntimeError) as error:
        need = job.estimate(settings)._replace(failure=str(error).partition("\n")[0][:300])
        if need.failure.startswith("RESOURCE_EXHAUSTED"):  # tuning a kernel runs it
            return need._replace(temporary=max(need.temporary, int(min(machine.memory, 2**60))))
        if not machine.target:
            raise
        return need


def _rules_out(tried: Choice, job: Job, settings: Settings, machine: Machine) -> bool:
    """Temporaries grow at most as the rows do, and as the square of their length."""
    if not tried.need.is_counted or tried.settings._replace(rows=settings.rows) != settings:
        return False
    shorter = job.length / tried.job.length
    share = settings.rows / tried.settings.rows * shorter * min(shorter, 1)
    return not _fits(_scaled(tried.need, min(share, 1)), machine)


def _scaled(need: Need, factor: float) -> Need:
    return need._replace(
        temporary=int(need.temporary * factor), offloaded=int(need.offloaded * factor)
    )


def _taken(need: Need, machine: Machine) -> tuple[float, float]:
    """The bytes of the device, and those of the host. A CPU is both."""
    host = machine.pinned(need.offloaded) + need.spare
    return (need.device + host, 0) if machine.platform == "cpu" else (need.device, host)


def _excess(need: Need, machine: Machine) -> tuple[float, float]:
    device, host = _taken(need, machine)
    return device - machine.memory, max(host - machine.host, need.offloaded - machine.pool)


def _fits(need: Need, machine: Machine) -> bool:
    return max(_excess(need, machine)) <= 0


def _longest(needs: dict[int, Need], machine: Machine) -> int:
    """The longest row that fits, or 0, on the line through the needs of the two shortest rows.

    If there is only one, its temporaries are taken to be in proportion to its length.
    """
    (length, need), *longer = sorted(needs.items())
    other, far = longer[0] if longer else (0, _scaled(need, 0))

    def at(n: int) -> Need:
        share = (n - length) / (other - length)
        return need._replace(
            temporary=int(need.temporary + share * (far.temporary - need.temporary)),
            offloaded=max(int(need.offloaded + share * (far.offloaded - need.offloaded)), 0),
        )

    return next((n for n in _LENGTHS if n < length and _fits(at(n), machine)), 0)


def _leanest(job: Job, machine: Machine, allowed: Sequence[Settings]) -> Settings:
    """The settings that take the longest rows. The host may be too small to offload to."""
    lean = max(allowed, key=lambda x: (bool(x.quantize), _PASSES[x.remat], -x.rows))
    ways = [x for x in (lean, lean._replace(remat=True)) if x in allowed]
    return max(ways, key=lambda x: _longest({job.length: job.estimate(x)}, machine))


def _refusal(machine: Machine, best: Choice) -> str:
    over = zip(_excess(best.need, machine), (machine.name, "the host"), strict=True)
    excess = " and ".join(f"{size(n)} more than {where} has free" for n, where in over if n > 0)
    remedies = list(_remedies(machine, best)) or ["a smaller model"]
    return (
        f"Rows of {best.job.length:,} tokens do not fit. With {best.settings}, a run takes "
        f"{best.memory(machine)}. That is {excess}. What would fit: {'; or '.join(remedies)}."
    )


def _remedies(machine: Machine, best: Choice) -> Iterator[str]:
    """Each is measured as the run itself would be."""
    job, settings, needs = best.job, best.settings, {best.job.length: best.need}
    while length := _longest(needs, machine):
        needs[length] = _measured(dataclasses.replace(job, length=length), settings, machine)
        if _fits(needs[length], machine):
            yield f"--max-length {length if job.beta is None else length // 2}"  # of a pair's row
            break
    lean = Settings(None if job.is_full else "nf4", settings.remat or True, 1)
    if lean != settings and _fits(_measured(job, lean, machine), machine):
        options = " --quantize nf4" * (lean.quantize != settings.quantize)
        options += " --remat" * (not settings.remat)
        yield "a new run" + f" with{options}" * bool(options)
    if job.is_full:
        adapted = Job(job.source, job.revision, job.dtype, 8, 16, None, job.length, 1, job.beta)
        if _fits(_measured(adapted, lean._replace(quantize="nf4"), machine), machine):
            yield "adapters, without --full"
    device, host = _excess(best.need, machine)
    more = ["a host with more memory"] * (host > 0)
    if device > 0:
        larger = (Machine.named(name) for name in _GPUS if machine.generation)
        if not (gpu := next((x for x in larger if best.need.device <= x.memory), None)):
            return
        more.insert(0, f"a GPU as large as the {gpu.name}")
    yield " on ".join(more)
