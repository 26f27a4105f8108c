"""The time and memory of reading a table, each size in a process of its own."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import hardware, markdown

from ferrax.data.dataset import read_dataset
from ferrax.data.tabular.examples import TableOptions


def write(path: Path, rows: int) -> None:
    """Eight columns of numbers, one of text, and a label."""
    rng = np.random.default_rng(0)
    with open(path, "w") as file:
        file.write("a,b,c,d,e,f,g,h,color,label\n")
        for _ in range(rows // 1000):
            np.savetxt(file, rng.normal(size=(1000, 9)) * 3, "%.4f," * 8 + "red,%d")


def measure(path: str) -> None:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read_dataset(Path(path), "label", TableOptions())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{time.perf_counter() - start:.1f} s,{peak / 1024:.0f} MiB", end="")


if __name__ == "__main__" and sys.argv[1:]:
    measure(sys.argv[1])
elif __name__ == "__main__":
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100_000, 1_000_000):
            write(path := Path(folder, "table.csv"), rows)
            output = subprocess.check_output([sys.executable, __file__, str(path)], text=True)
            table.append(
                [f"{rows:,}", f"{path.stat().st_size / 2**20:.0f} MiB", *output.split(",")]
            )
    print(hardware(), markdown(["Rows", "File", "Time", "Peak memory"], table), sep="\n")
