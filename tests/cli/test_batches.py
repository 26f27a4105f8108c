"""The rows and the updates that `ferrax finetune` makes of its examples."""

import math
import types

import numpy as np
import pytest

from ferrax import data
from ferrax.cli._batches import Batches
from ferrax.cli._corpus import Part
from ferrax.cli.planning import Job, Machine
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
