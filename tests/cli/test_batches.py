"""The rows and the updates that `ferrax finetune` makes of its examples."""

import math
import types

import numpy as np
import pytest

from ferrax import data
from ferrax.cli._batches import Batches
from ferrax.cli._corpus import Part
from ferrax.cli._output import BadInput
from ferrax.cli.planning import Job, Machine, Settings, allowed, choose
from ferrax.cli.planning._job import Need
from ferrax.data.text.tokens import Example

pytestmark = pytest.mark.same_on_any_jax
MODEL = types.SimpleNamespace(max_shared_length=math.inf)
LENGTH, ROWS = 256, 12


def part(count, shared):
    rng = np.random.default_rng(count)
    own = (rng.integers(2, 1000, rng.integers(40, 150)) for _ in range(count))
    ids = (np.concatenate([np.ones(shared, int), x]) for x in own)
    return Part([b""] * count, [[Example(x, np.arange(len(x)) > shared + 20)] for x in ids])


def jobs(batches, devices=1):
    machine = Machine("CPU", "cpu", 0, math.inf, math.inf, math.inf, devices)
    return batches.jobs(Job("m", None, "float32", 8, 16, None, LENGTH, ROWS // devices), machine)


@pytest.mark.parametrize(("shared", "devices"), [(100, 1), (100, 4), (0, 1)])
def test_rows_of_any_length_make_about_as_many_updates(shared, devices):
    parts = [part(300, shared), part(30, shared)]
    batches = Batches(parts, MODEL, 0, {})
    unshared = len(data.pack(parts[0].examples, LENGTH)["targets"]) / ROWS
    found = jobs(batches, devices)
    assert found[0].length <= LENGTH
    for job in found[1:]:
        training, held_out = batches.rows(job.length, devices)
        assert training["targets"].shape[1] == job.length >= held_out["targets"].shape[1]
        assert 0.85 < len(training["targets"]) / devices / job.rows / unshared < 1.1
    assert (training["token_ids"] != 0).mean() > 0.95
    # Only sharing is worth the memory of an update's examples in one row.
    assert (found[-1].rows == 1) == bool(shared)


def test_a_stored_run_keeps_its_rows():
    parts = [part(50, 100), Part()]
    (job,) = jobs(Batches(parts, MODEL, 0, {"row_length": 512, "update_rows": 4}), devices=2)
    assert (job.length, job.rows) == (512, 2)
    (job,) = jobs(older := Batches(parts, MODEL, 0, {"version": 4}))
    assert (job.length, job.rows) == (LENGTH, ROWS)
    np.testing.assert_equal(older.rows(LENGTH, 2), (data.pack(parts[0].examples, LENGTH, 2), None))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_examples_that_share_nearly_everything_still_make_their_updates(batch_size):
    """Each fills a row alone, and a row as long as the longest has room for 50 of their ends."""
    tails = [[100 + i, 500 + i] for i in range(200)] + [[2] * 106]
    ids = [np.array([1] * 150 + x) for x in tails]
    groups = [[Example(x, np.arange(len(x)) == len(x) - 1)] for x in ids]
    batches = Batches([Part([b""] * 201, groups)], MODEL, 0, {})
    given = Job("m", None, "float32", 8, 16, None, LENGTH, batch_size)
    (job,) = batches.jobs(given, Machine("CPU", "cpu", 0, math.inf, math.inf, math.inf))
    targets = batches.rows(job.length, 1, batches.fewest_rows(given, job))[0]["targets"]
    assert 0.7 < len(targets) / job.rows / (201 / batch_size) < 1.1
    assert sorted(targets[targets >= 0]) == [2, *range(500, 700)]
    assert set((targets >= 0).sum(1)) <= set(range(1, 2 * batch_size + 1))


def test_the_shortest_rows_are_no_longer_than_max_length():
    groups = [[Example(np.arange(1000), np.ones(1000, bool))]] * 3
    batches = Batches([Part([b""] * 3, groups)], MODEL, 0, {})
    machine = Machine("CPU", "cpu", 0, math.inf, math.inf, math.inf)
    assert batches.jobs(Job("m", None, "float32", 8, 16, None, 1000, 1), machine)[0].length == 1000


def test_devices_that_cannot_share_the_stored_batch_size_are_named():
    args = types.SimpleNamespace(quantize=None, full=False, offload=None, remat=None)
    machine = Machine("CPU", "cpu", 0, math.inf, math.inf, math.inf, 2)
    source = types.SimpleNamespace(config={}, name="m")
    with pytest.raises(BadInput, match="batches of 7, which 2 devices"):
        allowed(args, source, machine, 1, {"rows": 2, "batch_size": 7})


def test_a_long_row_that_does_not_fit_is_no_reason_to_quantize(monkeypatch):
    """Attention's scores make the row of 4,096 tokens take 16, and the one of 2,048 only 4."""

    def need(job, settings, *machine):
        return Need(1 if settings.quantize else 4, (job.length // 1024) ** 2, 0, 0, bool(machine))

    monkeypatch.setattr(Job, "estimate", need)
    monkeypatch.setattr(Job, "count", need)
    both = [Settings(quantize, True, 1) for quantize in (None, "nf4")]
    ways = [(Job("m", None, "float16", 8, 16, None, n, 4096 // n), both) for n in (2048, 4096)]
    choice = choose(ways, Machine("T4", "gpu", 7, 9, math.inf, math.inf), exact=False)
    assert (choice.job.length, choice.settings.quantize) == (2048, None)
