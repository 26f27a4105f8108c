"""How `ferrax finetune` puts its examples in rows, and those in updates."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from ferrax import data
from ferrax.cli._corpus import Part
from ferrax.cli.planning import Job, Machine, most_rows
from ferrax.data.text import filling
from ferrax.data.text.packer import Packer, rounded_up
from ferrax.data.text.rows import Rows

_FEWEST_UPDATES = 3 / 4  # of those that the examples would make if they shared nothing


class Batches:
    """The rows of the examples to train on, and of those that are held out.

    Args:
        stored: The settings of the run to resume, which keeps its rows.
    """

    def __init__(self, parts: list[Part], model: Any, seed: int, stored: Mapping[str, Any]) -> None:
        self._parts, self._stored = parts, stored
        self._unshared_rows = functools.cache(lambda n: len(filling.best_fit(parts[0].sizes, n)))
        self._packers = []
        if not stored or "row_length" in stored:  # before version 5, rows shared nothing
            self._packers = [Packer(x.examples, model, seed) for x in parts if x.sizes]

    def jobs(self, job: Job, machine: Machine) -> list[Job]:
        """The same updates in rows of several lengths, from the shortest.

        Args:
            job: Its rows are as long as the longest example, and share nothing.
        """
        if not self._packers:
            return [job]
        packer, devices = self._packers[0], machine.devices

        def in_rows(length: int, rows: int) -> Job:
            return dataclasses.replace(job, length=length, rows=rows, shape=packer.shape(length))

        if self._stored:
            return [in_rows(self._stored["row_length"], self._stored["update_rows"] // devices)]
        unshared = self._unshared_rows(job.length)
        shares = devices * math.ceil(unshared / (job.rows * devices))  # in an epoch
        # Rounding up must not ask for more memory than `ferrax plan` has found for --max-length.
        least = min(rounded_up(max(x.longest for x in self._packers)), job.length)
        jobs = [in_rows(least, max(round(packer.shape(least).rows / shares), 1))]
        for power in reversed(range(jobs[0].rows.bit_length())):
            longer = in_rows(packer.shortest_length(shares << power, least), 1 << power)
            is_long = longer.length > most_rows(machine, 1)
            if is_long and longer.work > 0.99 * min(x.work for x in jobs):
                break  # it would take more memory, and no less time
            jobs += [longer] * (longer != jobs[0])
        return jobs

    def fewest_rows(self, given: Job, chosen: Job) -> int:
        """Those that keep the number of updates, for one of the `jobs` of the `given` one.

        No row is shorter than the longest example. If the others share most of their tokens, one
        full row would hold many updates' examples, and an epoch would teach far less.
        """
        return int(_FEWEST_UPDATES * self._unshared_rows(given.length) * chosen.rows / given.rows)

    def rows(self, length: int, batch_size: int, fewest: int = 1) -> tuple[Rows, Rows | None]:
        if self._packers:
            training, *held_out = self._packers
            found = [training.rows(length, batch_size, fewest)]
            found += [x.rows(x.best_length(length, batch_size), batch_size) for x in held_out]
        else:
            found = [data.pack(x.examples, length, batch_size) for x in self._parts if x.sizes]
        return found[0], found[1] if found[1:] else None
