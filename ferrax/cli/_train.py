"""`ferrax train`: check a model's rules, then train it on a user's data or the bundled digits."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from rich.text import Text

from ferrax import data, losses, train
from ferrax._util.host import allow_the_cpu
from ferrax.cli import _bundle
from ferrax.cli._output import STYLES, BadInput, console, one_line
from ferrax.data.dataset import Dataset, from_arrays, read_dataset, rows_of
from ferrax.data.files import DataError, shown
from ferrax.data.preprocessing import Encoder, Target
from ferrax.data.tabular.examples import TableOptions
from ferrax.rules import implementation
from ferrax.verify import check
from ferrax.verify.implementations import implementations_used

_FEWEST_ROWS = 10
_SMALL_DATASET = 2000  # with fewer rows, a tenth of them is too small a validation set


def run(args: argparse.Namespace) -> int:
    allow_the_cpu()  # on which the rules are checked
    try:
        return _run(args)
    except (DataError, FloatingPointError) as error:
        raise BadInput(str(error)) from None


def _run(args: argparse.Namespace) -> int:
    out = console(stderr=args.json)

    def say(label: str, text: str, **style: Any) -> None:
        out.print(f"{label:15}{one_line(text)}", **style)

    if args.out is not None:
        _bundle.require_writable(Path(args.out))
    if args.onnx:
        if args.out is None:
            raise BadInput("--onnx needs --out DIR, the folder to write model.onnx to.")
        _bundle.require_onnx_writable(Path(args.out))
    dataset = _read(args)
    target, values, reason = Target.choose(dataset, args.task)
    train_rows, test_rows = _split(dataset, values, target, args.seed)
    target.learn(values[train_rows])
    encoder = Encoder.learn(rows_of(dataset.inputs, train_rows), dataset)
    training, test = (
        (encoder(rows_of(dataset.inputs, r)), target(values[r])) for r in (train_rows, test_rows)
    )
    missing, notes = encoder.notes(dataset.inputs)
    bundle = _bundle.Bundle(encoder, target, _layers(encoder.shape, len(train_rows)))
    model, loss = bundle.model(args.seed), losses.cross_entropy if target.classes else losses.mse
    result: dict[str, Any] = {
        "rows": len(values),
        "features": len(encoder.columns) if encoder.columns else math.prod(encoder.shape),
        "task": "classification" if target.classes else "regression",
        "target": target.name,
        "classes": target.classes and len(target.classes),
        "missing_cells": missing,
        "train_rows": len(train_rows),
        "test_rows": len(test_rows),
        "model": type(model).__name__,
        "device": jax.devices()[0].device_kind,
        "notes": [*dataset.notes, *notes, *target.notes(values)],
        "rules": {},
    }
    _describe(
        say, result, bundle, reason, own_test=bool(dataset.test_rows), digits=args.data is None
    )

    # Which implementation an op gets depends on its shapes, so the trace takes a whole batch.
    x, y = (part[: _batch_size(len(training[0]))] for part in training)
    for op, name in implementations_used(lambda m: loss(m(x), y), model):
        with implementation(name) if name else contextlib.nullcontext():
            report = check(op, quick=True)
        result["rules"][report.name] = report.verdict
        label = f"{report.name} ({name})" if name else report.name
        out.print(Text.assemble(f"{'rule':15}{label}: ", (report.verdict, STYLES[report.verdict])))
        if not report.ok():
            out.print(str(report), soft_wrap=True)
            if args.json:
                print(json.dumps(result))
            return 1

    history = _fit(model, training, loss, args)
    result |= {
        "epochs": len(history["loss"]),
        "compile_seconds": history.compile_seconds,
        "step_seconds": history.step_seconds,
        **_scores(_bundle.predict(model, test[0]), values[test_rows], target),
    }
    say("compile time", f"{history.compile_seconds:.2f} s")
    say("step time", f"{(history.step_seconds or 0) * 1e3:.2f} ms")
    if target.classes:
        say("test accuracy", f"{result['test_accuracy']:.1%}", style="bold")
    else:
        explained = "" if result["test_r2"] is None else f", R^2 {result['test_r2']:.3f}"
        say("test error", f"RMSE {result['test_rmse']:.4g}{explained}", style="bold")
    if args.out is not None:
        _save(say, bundle, model, x, args)
    if args.json:
        print(json.dumps(result))
    return 0


def _save(
    say: Callable[..., None],
    bundle: _bundle.Bundle,
    model: Any,
    features: np.ndarray,
    args: argparse.Namespace,
) -> None:
    folder = Path(args.out)
    _bundle.require_writable(folder)  # another program may have written there during training
    bundle.save(model, folder)
    say("saved", f"ferrax predict {args.out} DATA")
    if args.onnx:
        _bundle.require_onnx_writable(folder)
        bundle.save_onnx(model, features, folder)
        say("exported", str(folder / _bundle.ONNX_FILE))
    elif (older := folder / _bundle.ONNX_FILE).exists():
        say("note", f"{older} still holds an earlier model. Pass --onnx to replace it.")


def _read(args: argparse.Namespace) -> Dataset:
    options = TableOptions(
        args.header,
        args.decimal,
        tuple(args.text),
        tuple(args.ignore),
        args.encoding,
        tuple(args.keep),
    )
    if args.data is not None:
        dataset = read_dataset(Path(args.data), args.target, options)
    elif args.target or options != TableOptions():
        raise DataError("The options for columns need a table: ferrax train DATA --target COLUMN")
    else:
        dataset = from_arrays("The digits", [data.digits()])
    if (rows := len(dataset.targets) - dataset.test_rows) < _FEWEST_ROWS:
        raise DataError(f"{args.data} has {rows} usable rows, and training needs {_FEWEST_ROWS}.")
    return dataset


def _split(dataset: Dataset, values: np.ndarray, target: Target, seed: int) -> list[np.ndarray]:
    rows = np.arange(len(values))
    if dataset.test_rows:
        return np.split(rows, [-dataset.test_rows])
    # For numbers, the strata are tenths of the sorted values.
    strata = (
        values
        if target.classes
        else np.argsort(np.argsort(values, kind="stable")) * 10 // len(rows)
    )
    return [part for part, _ in data.split(rows, strata, stratify=True, seed=seed)]


def _layers(shape: list[int], rows: int) -> dict[str, Any]:
    if len(shape) == 3:
        return {"channels": [32, 64], "hidden_features": [128], "dropout": 0.3}
    if rows < _SMALL_DATASET:
        return {"hidden_features": [256], "dropout": 0.4}
    return {"hidden_features": [256, 256], "dropout": 0.1}


def _batch_size(rows: int) -> int:
    return 32 if rows < _SMALL_DATASET else 128 if rows < 200_000 else 512


def _fit(
    model: Any, training: Any, loss: Callable[..., Any], args: argparse.Namespace
) -> train.History:
    rows, is_image = len(training[0]), training[0].ndim > 2
    batch_size = _batch_size(rows)
    # The test rows must not influence the model. With enough training rows, a tenth of those is
    # held out to choose the best epoch.
    validation, callbacks = None, []
    if rows >= _SMALL_DATASET:
        training, validation = data.split(*training, held_out=0.1, seed=args.seed)
    per_epoch = math.ceil(len(training[0]) / batch_size)
    wanted = (
        600
        if is_image and rows < _SMALL_DATASET
        else 2000
        if is_image or rows < _SMALL_DATASET
        else 8000
    )
    epochs = args.epochs or min(max(round(wanted / per_epoch), 4), 60 if is_image else 100)
    if validation is not None:
        callbacks = [train.EarlyStopping(patience=epochs)]
    schedule = optax.cosine_decay_schedule(2e-3 if is_image else 5e-3, float(epochs * per_epoch))
    return train.fit(
        model,
        training,
        loss=loss,
        optimizer=optax.adamw(schedule, weight_decay=0.05),
        epochs=epochs,
        batch_size=batch_size,
        validation=validation,
        metrics=["accuracy"] if loss is losses.cross_entropy else [],
        callbacks=callbacks,
        seed=args.seed,
    )


def _scores(outputs: np.ndarray, truth: np.ndarray, target: Target) -> dict[str, float | None]:
    if target.classes:
        return {"test_accuracy": float(np.mean(outputs.argmax(1) == truth))}
    error, spread = float(np.mean((target.numbers(outputs) - truth) ** 2)), float(truth.var())
    explained = 1 - error / spread if spread else None
    return {"test_accuracy": None, "test_rmse": math.sqrt(error), "test_r2": explained}


def _describe(
    say: Callable[..., None],
    result: Any,
    bundle: _bundle.Bundle,
    reason: str,
    own_test: bool,
    digits: bool,
) -> None:
    encoder, target = bundle.encoder, bundle.target
    what = "handwritten digits (UCI)" if digits else f"rows of {result['features']:,} features"
    if len(encoder.shape) == 3:
        what = f"images of {'x'.join(map(str, encoder.shape))}"
    held = "are its own test set" if own_test else "held out"
    say("data", f"{result['rows']:,} {what}, {result['test_rows']:,} {held}")
    if text := [c for c in encoder.columns or () if "categories" in c]:
        names = ", ".join(f"{shown(c['name'])} ({len(c['categories'])})" for c in text[:8])
        say("categories", names + ", ..." * (len(text) > 8))
    for note in result["notes"]:
        say("note", note)
    task = f"classification into {result['classes']} classes" if target.classes else "regression"
    say("task", task if digits else f"{task}: the target {shown(target.name)} {reason}")
    widths = [*bundle.layers.get("channels", []), *bundle.layers["hidden_features"]]
    say("model", f"{result['model']} with layers of {', '.join(map(str, widths))}")
    say("device", result["device"])
