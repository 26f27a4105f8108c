"""Runs a notebook from the top in one process, with what Colab has imported before the first cell.

`nox -s colab` calls it in an environment with Colab's versions, and a wheel in the current folder.
"""

import importlib.metadata
import json
import sys
from pathlib import Path

import matplotlib.pyplot
import numba
import numpy as np
import pandas as pd

cells = json.loads(Path(sys.argv[1]).read_bytes())["cells"]
namespace = {"__name__": "__main__", "display": print}
for cell in cells:
    if cell["cell_type"] == "code":
        exec("".join(cell["source"]), namespace)

for module in (np, numba, matplotlib, pd):
    assert module.__version__ == importlib.metadata.version(module.__name__), module.__name__
assert numba.njit(lambda x: x.sum())(np.arange(4)) == 6
