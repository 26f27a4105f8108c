"""`fit`, which checks its arguments and sets up the training loop."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils

from ferrax._util.arguments import require_between, require_optimizer, require_whole
from ferrax._util.devices import Placement
from ferrax._util.files import PathLike
from ferrax.graph.rewrites.rewriter import Rewriter, Rewrites
from ferrax.nn.quantized_kernel import WEIGHTS
from ferrax.train._callbacks import Callback, as_callbacks
from ferrax.train._evaluate import Scorer
from ferrax.train._history import History
from ferrax.train._run import Run
from ferrax.train._tensorboard import TensorBoard
from ferrax.train.adapters._detect import require_nnx_model
from ferrax.train.checkpoints._checksums import local_digest
from ferrax.train.checkpoints._resume import CheckpointSettings
from ferrax.train.checkpoints._store import Store
from ferrax.train.held_out import HeldOut
from ferrax.train.loop._epochs import EpochLoop, Plan
from ferrax.train.loop._frozen import trained_paths
from ferrax.train.loop._metrics import Metrics
from ferrax.train.loop._objective import Objective
from ferrax.train.loop._precision import half_dtype
from ferrax.train.loop._prefetch import placer
from ferrax.train.loop._progress import display_for
from ferrax.train.loop._sharding import Axes, layout_for, mesh_context, put
from ferrax.train.loop._source import Source, fingerprint
from ferrax.train.loop._step import Settings, Steps
from ferrax.train.loop._trainer import Trainer


def fit(
    model: nnx.Module,
    data: Any,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    objective: Callable[[Any, Any], Any] | None = None,
    optimizer: optax.GradientTransformation,
    epochs: int = 10,
    batch_size: int = 64,
    drop_last: bool = False,
    batch_weight: Callable[[Any], Any] | None = None,
    steps_per_epoch: int | None = None,
    validation: Any = None,
    metrics: Metrics = (),
    seed: int = 0,
    callbacks: Sequence[Callback | Callable[[Run], Any]] = (),
    accumulate: int = 1,
    clip_norm: float | None = None,
    frozen: Any = (),
    average: float | None = None,
    precision: Any = None,
    rewrites: Rewrites = True,
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    checkpoint_frozen: bool = True,
    mesh: jax.sharding.Mesh | None = None,
    data_axes: Axes = None,
    shard_state: bool = False,
    progress: bool = True,
) -> History:
    """Train a model in place, and return the loss and each metric for every epoch.

    Steps run in `train()` mode and validation in `eval()` mode; the model's own mode is left as
    it was. Each batch is weighted by what its mean loss was divided by, and none is padded. If
    the loss or the weights stop being finite, `fit` raises a `FloatingPointError`, and the model
    keeps the weights from before that step. The error names the op, unless over 256 MiB are frozen.

    Args:
        model: Any NNX module. `LinenModel` and `EquinoxModel` wrap those of other libraries.
        data: Arrays with one row per example, as `(inputs, targets)` or, with `objective`, in any
            tuple or dict. It may also be a Hugging Face `Dataset`, an iterable of batches, or a
            function that returns an iterable for each epoch, and may take the epoch's index.
        loss: A function of `(predictions, targets)` that gives the batch's mean loss.
        objective: A function of `(model, batch)` to use in place of `loss`. It returns the mean
            loss, or a pair of that and a dict of metrics.
        optimizer: An optax transformation, such as `optax.adamw(1e-3)`.
        epochs: The total number of epochs, including those finished before a resume.
        batch_size: The number of rows in a batch, unless the data comes in batches.
        drop_last: Leave out the last batch of each pass over `data`, if it is short.
        batch_weight: A function of a batch that gives what its mean loss was divided by, such as
            its number of real tokens. That is its weight in the scores and in `accumulate`. It is
            needed only for a mean that you have written yourself, or for several with different
            divisors.
        steps_per_epoch: Cut the data into epochs of this many batches. Data that runs out is
            repeated.
        validation: Held-out data in any form that `data` has, scored after each epoch.
        metrics: `"accuracy"`, or functions of `(predictions, targets)`, in a list or a dict.
            `"grad_norm"`, before clipping, and `"learning_rate"` also go with `objective`.
        seed: Sets the order of the rows in each epoch, for data in arrays.
        callbacks: `Callback`s such as `EarlyStopping`, or functions to call after each epoch.
        accumulate: The number of batches whose gradients go into one update. An epoch's last
            update may have fewer.
        clip_norm: Scale the gradients down to at most this global norm.
        frozen: Parameters to leave alone: paths such as `"layers.0"`, modules or NNX filters. A
            frozen batch norm keeps its statistics too. After `add_lora`, the default is every
            parameter but the adapters.
        average: The decay, such as 0.999, of a moving average of the parameters. Validation,
            callbacks and the trained model then have the averaged ones.
        precision: `"bfloat16"` or `"float16"`, the dtype in which steps compute. `in_precision`
            says which layers keep their own. The parameters, the loss and the optimizer keep
            theirs. With float16 the loss is scaled, and a batch whose gradients overflow is
            skipped. The history counts those, and `fit` warns if they are most of the run.
        rewrites: As in `ferrax.grad`.
        checkpoint_dir: A folder, or a bucket's URL, in which to save a checkpoint after each epoch
            and on Ctrl-C or SIGTERM. If it already holds one, the run resumes from there.
        checkpoint_every: The number of steps between checkpoints within an epoch. By default one
            is saved every ten minutes.
        checkpoint_frozen: With `False`, checkpoints hold only the checksums of the arrays that
            training never changes, such as the base model under adapters. A resumed run must then
            be given a model with exactly the same.
        mesh: The devices to train on. A weight that is annotated or already split stays so, and
            its optimizer state is split in the same way.
        data_axes: The axes of the mesh to spread each batch over. By default these are the axes
            that split no weight, and those named `data`, `batch`, `fsdp`, `dp` or `replica`.
        shard_state: Split the weights and the optimizer's state over the data axes too.
        progress: Show progress on standard error, or in the notebook.

    Special cases of data:

    - Before each pass, `set_epoch` is called on the data and on the samplers and data sets inside
      it, so that they shuffle anew.
    - One batch is drawn ahead and moved to the device while the step runs. So a change that
      `on_step` makes to the data takes effect one batch later.
    - Inputs may be a tuple or dict of arrays, or a tokenizer's output. The model gets them as one
      argument. The arrays of a ready batch may differ in length, as a graph's nodes and edges do. A
      list of numbers, nested or not, is an array.
    - A model whose first argument is `input_ids` gets a tokenizer's output by name. If that output
      has a `label` or `labels` for each text, it serves as a pair of inputs and targets.
    - Unless JAX has 64-bit types enabled, data is narrowed to 32 bits. An integer that would wrap,
      a float that would overflow, and an array in memory that would all become 0 are errors.
    - In a Hugging Face `IterableDataset`, items with a single number or one row of `input_ids` are
      examples, and are joined into `batch_size` rows.

    Special cases of scores:

    - Without `batch_weight`, a batch weighs the rows of its targets, or with `objective` those of
      its shortest array. If the loss is one of `ferrax.losses` with `ignore_index`, `weights` or
      `class_weights`, it weighs what that divides by. The call may be inside your function, under
      `jit`, `remat` or a guard, and beside other terms, which then get the same weight. If several
      such calls have different divisors, or one that does not follow from the batch, `fit` warns
      and uses the rows. So does a call in a loop over the batch. One that `vmap` makes for each
      row weighs the rows. Your own loss can have arguments `ignore_index` and `class_weights` with
      defaults.
    - What such a loss ignores is left out of `"accuracy"`, and of a metric that has a value for
      each label. Any other metric is weighted by the rows, or by `batch_weight`.
    - A batch of weight 0 adds to no score and to no accumulated gradient, even if its loss is
      0 / 0. It makes no update, unless its loss has other terms and there is no `batch_weight`. A
      score that has counted nothing is NaN. A `batch_weight` that is written with NumPy makes the
      device wait for the host at each step.
    - `"accuracy"` is the share of all labels that are right. It also leaves out -100 and a one-hot
      row of zeros. Any other label that is no class is an error. It is NaN for multi-label targets.
    - `"grad_norm"` and `"learning_rate"` are NaN at a step that makes no update, and the history
      has their means over the epoch's updates. The norm is computed in at least float32, and its
      squares neither overflow nor underflow.
    - The learning rate is read from `optax.inject_hyperparams`, or else from the rate, schedule and
      `reduce_on_plateau` in the optimizer's chain. Of several groups of parameters, it is the
      largest. If the optimizer applies its rate in another way, as L-BFGS, Prodigy and the
      schedule-free ones do, asking for it is an error before the first step.

    Special cases of a step:

    - A batch with at most half the rows of a full one moves running statistics only by its share of
      the rows, as a single row has no variance. This applies to each `nnx.BatchStat` whose name
      ends in `mean`, `var`, `variance` or `std`, and to Equinox's. The batch is still normalized by
      its own statistics, which `drop_last=True` avoids.
    - If a call assigns to a parameter, as `nnx.SpectralNorm` does, the update is added to the new
      value.
    - Frozen parameters get no optimizer state or weight decay, and are not copied.
    - `average` is corrected for bias towards the initial weights.
    - With `precision`, validation keeps the model's own dtypes. `LossScale` says how the scale of
      float16 changes. Float inputs are cast, apart from an array from which the model computes
      whole numbers, as it does from a column of ids.
    - The optimizer gets whichever of `value`, `grad`, `value_fn`, `grad_fn` and `obj_fn` it takes,
      so line searches, `reduce_on_plateau`, SAM and Sophia work. The last three need a single
      batch, and so no `accumulate`. Validation, callbacks and the trained model never have the
      weights that SAM has perturbed.
    - The optimizer gets the conjugate of JAX's gradient for a complex parameter, as optax expects.
      The loss must be real.
    - A gradient that is not finite is detected through the weights, so an optimizer that discards
      it, as `optax.apply_if_finite` does, keeps the run going. A square that overflows in the
      state of Adam or a similar optimizer stops the run.

    Without a mesh, the model trains on the device that its parameters are on, and stays there.
    Batches, its other arrays and weights that a callback assigns are moved to that device, which is
    also JAX's default device in steps and callbacks. If only some parameters are committed to a
    device, they decide.

    On a mesh, a batch whose rows do not divide evenly is computed whole on every device, and batch
    statistics cover the whole batch. `shard_state` splits each array along its longest dimension
    that divides evenly. An annotation that the mesh cannot follow gives a warning. The mesh's axes
    may have either type: steps treat them as automatic, unless the model names an explicit one, as
    in `out_sharding=`.
    """
    require_nnx_model(model)
    require_optimizer(optimizer)
    require_whole(epochs=epochs, batch_size=batch_size, accumulate=accumulate)
    require_whole(0, seed=seed)
    optional = {"steps_per_epoch": steps_per_epoch, "checkpoint_every": checkpoint_every}
    require_whole(1, **{name: value for name, value in optional.items() if value is not None})
    require_between(0, 1, average=average)
    require_between(0, math.inf, clip_norm=clip_norm)
    Rewriter.of(rewrites)
    if checkpoint_every and checkpoint_dir is None:
        raise ValueError("checkpoint_every= needs checkpoint_dir=, the folder to write to.")

    score_fn = Objective.of(loss, objective, metrics, batch_weight)
    layout = layout_for(model, mesh, data_axes, shard_state)
    mesh = layout.mesh if layout else None
    placement = Placement.of(model, mesh)
    source = Source("data", data, batch_size, seed, steps_per_epoch, drop_last)
    held_out, scorer = None, Scorer(score_fn, layout)
    if isinstance(validation, HeldOut):
        held_out, scorer = validation.source, validation.scorer
    elif validation is not None:
        held_out = Source("validation", validation, batch_size)
    for repeated in filter(None, [source, held_out] if epochs > 1 else []):
        repeated.require_repeatable()
    batch_order = {
        "accumulate": int(accumulate),
        "steps_per_epoch": steps_per_epoch and int(steps_per_epoch),
        "drop_last": bool(drop_last) or None,  # as in checkpoints that do not record it
    }
    if source.rows is not None:
        batch_order |= {"rows": source.rows, "batch_size": int(batch_size), "seed": int(seed)}
    if jax.process_count() > 1:
        _require_same_on_all_processes(mesh, model, source, batch_order)
    store = None if checkpoint_dir is None else Store(checkpoint_dir)
    plan = Plan(
        source=source,
        validation=held_out,
        scorer=scorer,
        epochs=epochs,
        accumulate=accumulate,
        callbacks=as_callbacks(callbacks),
        checkpoints=CheckpointSettings(
            store, checkpoint_every, batch_order, optimizer, checkpoint_frozen
        ),
    )
    trained = trained_paths(model, frozen)
    settings = Settings(accumulate, clip_norm, average, half_dtype(precision), layout, rewrites)

    with contextlib.ExitStack() as stack:
        if mesh is not None:
            stack.callback(
                _restore_shardings, model, jax.tree.map(_explicit_sharding, nnx.state(model))
            )
        stack.enter_context(mesh_context(mesh))
        stack.enter_context(placement.as_default())
        if store:
            stack.enter_context(store.locked())
        steps = Steps(model, score_fn, optimizer, trained, settings)
        trainer = Trainer(model, steps, placer(source, layout, placement))
        stack.callback(trainer.close)
        for callback in plan.callbacks:
            if isinstance(callback, TensorBoard):
                stack.callback(callback._close)
        shown = progress and jax.process_index() == 0
        display = stack.enter_context(display_for(epochs, source.length, shown))
        return EpochLoop(model, trainer, plan).run(display)


def _explicit_sharding(x: Any) -> Any:
    sharding = getattr(x, "sharding", None)
    return sharding if getattr(getattr(sharding, "mesh", None), "explicit_axes", ()) else False


def _restore_shardings(model: nnx.Module, shardings: Any) -> None:
    """Put arrays back on the explicit mesh axes that they came on, as the caller expects."""
    if any(jax.tree.leaves(shardings)):
        nnx.update(
            model, jax.tree.map(lambda x, s: put(x, s) if s else x, nnx.state(model), shardings)
        )


def _require_same_on_all_processes(
    mesh: Any, model: nnx.Module, source: Source, batch_order: Any
) -> None:
    if mesh is None or not mesh.is_multi_process:
        return
    ours = [
        local_digest(jax.tree.leaves(nnx.state(model, WEIGHTS))),
        fingerprint(np.array([v or 0 for v in batch_order.values()])),
    ]
    if source.rows is not None:
        ours.append(source.sample_fingerprint())
    with jax.set_mesh(None):
        everyone = multihost_utils.process_allgather(np.array([*ours, 0][:3], np.uint32))
    if (everyone != everyone[0]).any():
        raise ValueError(
            "The processes have different weights, settings or arrays. Build the model from one "
            "seed, and give each the same arrays, or else an iterable of its own share of batches."
        )
