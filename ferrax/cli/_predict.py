"""`ferrax predict`: apply a model from `ferrax train --out` to new rows."""

import argparse
import csv
import json
import sys
from pathlib import Path

import numpy as np

from ferrax._util.text import csv_cell
from ferrax.cli import _bundle
from ferrax.cli._bundle import predict
from ferrax.cli._output import BadInput, one_line
from ferrax.data.dataset import read_inputs
from ferrax.data.files import DataError
from ferrax.data.tabular.examples import TableOptions


def run(args: argparse.Namespace) -> int:
    bundle, model = _bundle.load(Path(args.model))
    options = TableOptions(args.header, args.decimal, encoding=args.encoding)
    try:
        inputs, notes = read_inputs(
            Path(args.data), bundle.encoder, options, bundle.target, exact_width=bundle.version > 1
        )
        features = bundle.encoder(inputs)
    except DataError as error:
        raise BadInput(str(error)) from None
    missing, more = bundle.encoder.notes(inputs)
    notes += more

    outputs, classes = predict(model, features), bundle.target.classes
    if classes:
        chance = 1 / np.exp(outputs - outputs.max(1, keepdims=True), dtype=float).sum(1)
        columns = {
            "predictions": [classes[i] for i in outputs.argmax(1)],
            "probabilities": chance.round(4).tolist(),
        }
    else:
        numbers = bundle.target.numbers(outputs)
        columns = {"predictions": numbers.tolist()}
        if clipped := sum(np.sum(numbers == x) for x in (bundle.target.low, bundle.target.high)):
            notes.append(
                f"clipped {clipped:,} of the predictions, far outside the training targets"
            )
    for note in notes:
        print(f"note: {one_line(note)}", file=sys.stderr)

    if args.json:
        print(json.dumps({"rows": len(outputs), "missing_cells": missing, **columns}))
        return 0
    # The model's 7 digits are relative to the target's scale, so a far larger mean needs more.
    digits = min(7 + len(f"{abs(bundle.target.mean) / (bundle.target.scale or 1):.0f}"), 15)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["prediction", "probability"][: len(columns)])
    for first, *rest in zip(*columns.values(), strict=True):
        writer.writerow([csv_cell(str(first)) if classes else f"{first:.{digits}g}", *rest])
    return 0
