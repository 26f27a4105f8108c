"""Reading a table from a string, for training or as new rows."""

import numpy as np

from ferrax.data.dataset import read_dataset, read_inputs
from ferrax.data.preprocessing import Encoder, Target
from ferrax.data.tabular._columns import Categories
from ferrax.data.tabular.examples import TableOptions


def read(folder, content, target="KIND", **options):
    path = folder / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset(path, target, TableOptions(**options))


def new_rows(folder, dataset, content, exact_width=True, **options):
    """The columns and the notes of rows for a model that was trained on `dataset`."""
    (path := folder / "new.csv").write_bytes(content.encode() if type(content) is str else content)
    encoder = Encoder.learn(dataset.inputs, dataset)
    target = None
    if encoder.width and len(dataset.targets) > 9:
        target, values, _ = Target.choose(dataset, None)
        target.learn(values)
    inputs, notes = read_inputs(path, encoder, TableOptions(**options), target, exact_width)
    return [listed(x) for x in inputs.values()], notes


def listed(column):
    """A missing cell is None."""
    if isinstance(column, Categories):
        return [column.names[i] if i >= 0 else None for i in column.codes]
    return [None if np.isnan(x) else x for x in column.tolist()]


def values(dataset):
    return [listed(x) for x in (*dataset.inputs.values(), dataset.targets)]
