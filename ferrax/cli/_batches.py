"""How `ferrax finetune` puts its examples in rows, and those in updates."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ferrax import data
from ferrax.cli._corpus import Part
from ferrax.cli.planning import Job, Machine, most_rows
from ferrax.data.text import filling
from ferrax.data.text.packer import Packer, rounded_up
from ferrax.data.text.rows import Rows


class Batches:
    """The rows of the examples to train on, and of those that are held out.

    Args:
        stored: The settings of the run to resume, which keeps its rows.
    """

    def __init__(self, parts: list[Part], model: Any, seed: int, stored: Mapping[str, Any]) -> None:
        self._parts, self._stored = parts, stored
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
        unshared = len(filling.best_fit(self._parts[0].sizes, job.length))
        shares = devices * math.ceil(unshared / (job.rows * devices))  # of all devices in an epoch
        least = rounded_up(max(x.longest for x in self._packers))
        jobs = [in_rows(least, max(round(packer.shape(least).rows / shares), 1))]
        for power in reversed(range(jobs[0].rows.bit_length())):
            longer = in_rows(packer.shortest_length(shares << power, least), 1 << power)
            is_long = longer.length > most_rows(machine, 1)
            if is_long and longer.work > 0.99 * min(x.work for x in jobs):
                break  # it would take more memory, and no less time
            jobs += [longer] * (longer != jobs[0])
        return jobs

    def rows(self, length: int, batch_size: int) -> tuple[Rows, Rows | None]:
        if self._packers:
            training, *held_out = self._packers
            found = [training.rows(length, batch_size)]
            found += [x.rows(x.best_length(length, batch_size), batch_size) for x in held_out]
        else:
            found = [data.pack(x.examples, length, batch_size) for x in self._parts if x.sizes]
        return found[0], found[1] if found[1:] else None
