"""`ferrax finetune`: train a language model, or adapters for it, on chats, text or preferences."""

import argparse
import contextlib
import json
import shlex
import warnings
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ferrax import models, train
from ferrax.cli import _language, planning
from ferrax.cli._batches import Batches
from ferrax.cli._corpus import Corpus, Part, Say
from ferrax.cli._output import BadInput, one_line
from ferrax.cli._run_folder import RunFolder, date_of
from ferrax.cli._schedule import Schedule
from ferrax.cli.planning import Job, Machine, Settings
from ferrax.data.text.rows import Rows
from ferrax.data.text.tokens import Encoder
from ferrax.models import families
from ferrax.models.pretrained import gpt2, hub, identity
from ferrax.train.held_out import HeldOut


class _Text(NamedTuple):
    """The tokenized data. `parts` has the records to train on, and those to hold out."""

    source: hub.Pretrained
    encoder: Encoder
    parts: list[Part]
    length: int
    beta: float | None


def run(args: argparse.Namespace) -> int:
    say = _language.labelled_lines(stderr=args.json)
    advice = f"--remat, --offload, {'no --full' if args.full else '--quantize nf4'}"
    with (
        _language.as_bad_input(f"{advice}, a lower --max-length"),
        contextlib.closing(RunFolder(args.out)) as folder,
    ):
        result = _run(args, folder, say)
    if args.json:
        # JSON has no NaN, which a held-out loss may be in float16.
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    return 0


def _run(args: argparse.Namespace, folder: RunFolder, say: Say) -> dict[str, Any]:
    if args.full and args.merge:
        raise BadInput("With --full, --out holds the whole model. Leave out --merge.")
    logging = [train.TensorBoard(folder.logs)] if args.tensorboard else []
    machine = Machine.at_hand()
    # The records go through the chat template before the weights are downloaded.
    text, result = _tokenized(args, folder, say)
    source, tokenizer = text.source, text.encoder.tokenizer

    tokens = sum(text.parts[0].sizes)
    wanted = args.batch_size or folder.stored.get("batch_size")  # the default follows the machine
    rows = planning.rows_of_an_update(machine, text.length, wanted, tokens)
    dtype = args.dtype or folder.stored.get("dtype") or machine.dtype
    job = Job.of(args, source.revision, dtype, text.length, rows, machine.devices, text.beta)
    settings = _settings(args, job, text, machine)

    def allowed(job: Job) -> list[Settings]:
        return planning.allowed(args, source, machine, job.most_at_a_time(machine), folder.stored)

    any_way = allowed(job)[0]
    folder.require_same(settings | ({"quantize": args.quantize} if args.quantize else {}))

    packed = Batches(text.parts, job.abstract(any_way), args.seed, folder.stored)
    ways = [(x, allowed(x)) for x in packed.jobs(job, machine)]
    choice = planning.choose(ways, machine, exact=False)
    fewest_rows = packed.fewest_rows(job, choice.job)
    job, chosen, batch_size = choice.job, choice.settings, choice.settings.rows * machine.devices
    used = set.union(*(part.token_ids for part in text.parts))
    _language.require_vocabulary(job.abstract(chosen), tokenizer, used)
    training, held_out = packed.rows(job.length, batch_size, fewest_rows)
    if args.keep_best and held_out is None:
        raise BadInput("--keep-best needs held-out records. Name a file of them as --validation.")
    batches = [len(x["targets"]) // batch_size if x else 0 for x in (training, held_out)]
    schedule = Schedule.of(args, batches[0], batches[1], job.rows // chosen.rows)
    say("model", one_line(f"{args.model} in {dtype}"))
    job.describe(say, job.abstract(chosen))
    choice.describe(say, machine)
    rate, shape = settings["learning_rate"], f"{job.rows * machine.devices} x {job.length:,} tokens"
    method = f", by DPO with beta {job.beta:g}" if job.beta else ""
    say("training", f"{schedule} of {shape}, at a peak rate of {rate:g}{method}")

    mesh = planning.mesh_of(machine.devices)
    model = _loaded(job, chosen, mesh, args.seed)
    token_rows = folder.stored["token_rows"] if folder.stored else _tokens_to_teach(model, text)
    if token_rows:
        (model.restart_tokens if job.is_full else model.train_tokens)(token_rows)
        names = " ".join(tokenizer.convert_ids_to_tokens(token_rows))
        say("new tokens", one_line(f"{names}, whose rows in the tables are trained too"))
    settings |= {"quantize": chosen.quantize or "none", "rows": batch_size}
    settings |= {"weights": identity.of_weights(model.origin.files), "token_rows": token_rows}
    settings |= {"row_length": job.length, "update_rows": job.rows * machine.devices}
    checkpoints = folder.claim(settings)
    result |= job.parameter_counts(model) | choice.as_json(machine) | {"model": source.source}
    result |= {"dtype": dtype, "learning_rate": rate, "resumed": folder.has_progress}
    result |= {"row_length": job.length, "packed_tokens": training["token_ids"].size}
    if folder.has_progress:
        say("resuming", one_line(f"from {folder.checkpoints}"))

    shared: dict[str, Any] = {"batch_size": batch_size, "mesh": mesh}
    if job.beta:
        as_in_steps = shared | {"precision": job.precision}
        training = _with_reference(model, training, folder, "training", as_in_steps)
        held_out = held_out and _with_reference(model, held_out, folder, "held-out", shared)
    validation = held_out and HeldOut(model, held_out, **planning.scoring(job.beta), **shared)
    before = validation and validation.scores()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was trained")  # a finished run only saves again
        history = train.fit(
            model,
            training,
            epochs=schedule.epochs,
            validation=validation,
            metrics=["learning_rate", "grad_norm"] if logging else (),
            callbacks=[schedule, *logging],
            seed=args.seed,
            checkpoint_dir=checkpoints,
            checkpoint_frozen=False,
            **shared | job.training(chosen, rate, schedule.updates),
        )
    result |= _outcome(history, schedule, before["loss"] if before else None, say)
    model.eos_token_id = (*model.eos_token_id, *text.encoder.end_tokens)
    return result | _save(model, tokenizer, folder, args.merge, job, say)


def _tokenized(args: argparse.Namespace, folder: RunFolder, say: Say) -> tuple[_Text, Any]:
    corpus = Corpus(args)
    corpus.open(args.data, args.split)
    if args.validation or args.validation_split:
        corpus.open(args.validation or args.data, args.validation_split)
    beta = corpus.beta(args.beta)
    source = hub.locate(args.model, revision=folder.revision_of(args.model))
    if gpt2.folds_scales(source.config) and not args.full:
        raise BadInput(
            f"Ferrax folds the scale of attention of {args.model} into its weights, so an adapter "
            "would not fit it. Write it again with fx.models.load(...).save_pretrained(FOLDER), "
            "and tune that folder."
        )
    tokenizer = _language.load_tokenizer(args.model, source.revision)
    max_length = planning.max_length(args.max_length, source)
    encoder = corpus.encoder(tokenizer, max_length, date_of(folder.stored))
    parts = corpus.encode(encoder)
    parts = parts if len(parts) == 2 else list(parts[0].split(args.seed))

    kept, held = (len(part.keys) for part in parts)
    held_out = f"{held:,} held" if held else "too few to hold any"
    say("data", f"{kept:,} records to train on, and {held_out} out")
    result = {"train_records": kept, "held_out_records": held}
    result |= corpus.describe(say, parts, encoder)
    return _Text(source, encoder, parts, corpus.row_length(parts, max_length), beta), result


def _settings(args: argparse.Namespace, job: Job, text: _Text, machine: Machine) -> dict[str, Any]:
    """A refusal names the first of these that differs, so each comes before those it affects."""
    source = text.source
    return {
        "model": source.source,
        "revision": source.revision,
        "config": identity.of_config(source.config),
        "tokenizer": identity.of_tokenizer(source),
        "full": args.full,
        **{name: getattr(job, name) for name in ("rank", "alpha", "targets")},
        "seed": args.seed,
        "max_length": text.encoder.max_length,
        "date": text.encoder.today.isoformat(),
        "data": [part.checksum() for part in text.parts],
        "beta": job.beta,
        "learning_rate": args.learning_rate or _default_rate(job, source),
        "batch_size": job.rows * machine.devices,
        "dtype": job.dtype,
        "keep_best": args.keep_best,
    }


def _default_rate(job: Job, source: hub.Pretrained) -> float:
    """The larger a model, the lower the rate at which it trains well."""
    config = families.text_config(source.config, source.name)
    width = config.get("hidden_size") or config.get("n_embd") or 1024
    rate = 1e-3 if width <= 1024 else 5e-4 if width <= 2048 else 2e-4
    return rate / (10 if job.is_full else 1) / (10 if job.beta else 1)


def _loaded(job: Job, chosen: Settings, mesh: Any, seed: int) -> Any:
    # Without a sharding, the first device would hold a second copy.
    where = mesh if job.is_full else mesh and NamedSharding(mesh, PartitionSpec())
    options: Any = job.dtypes | {"revision": job.revision, "quantize": chosen.quantize}
    model = _language.load_model(job.source, **options, sharding=where)
    job.adapt(model, seed).remat = chosen.remat
    return model


def _tokens_to_teach(model: Any, text: _Text) -> list[int]:
    """The added tokens in the data that the model has not learned, which adapters cannot teach.

    A model that does not stop at the template's end of a turn was not trained with that template.
    """
    tokenizer = text.encoder.tokenizer
    added = text.parts[0].token_ids & tokenizer.added_tokens_decoder.keys()
    known = {*model.eos_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id}
    if new := text.encoder.end_tokens - known:
        new |= {i for i in added - known if tokenizer.added_tokens_decoder[i].special}
    return sorted({*model.untrained_tokens(added), *new})


def _with_reference(
    model: Any, rows: Rows, folder: RunFolder, name: str, options: dict[str, Any]
) -> Rows:
    def compute() -> np.ndarray:
        return train.with_reference(model, rows, **options)["reference"]

    return rows | {"reference": folder.reference(name, compute)}


def _outcome(
    history: train.History, schedule: Schedule, before: float | None, say: Say
) -> dict[str, Any]:
    last, saved = max(history.validations), schedule.final_step(history)
    scores = history.validations[saved]
    after, accuracy = scores.get("val_loss"), scores.get("val_accuracy")
    if history.skipped_batches:
        say("skipped", f"{history.skipped_batches:,} batches whose gradients overflowed float16")
    if (done := schedule.updates_at(last)) > schedule.updates:
        say("note", f"The run had already made {done:,} updates, and ends there.")
    if schedule.keeps_best:
        say("best", f"update {schedule.updates_at(saved):,} of {done:,}")
    if before is not None and after is not None:
        say("held-out loss", f"{before:.3f} before, {after:.3f} after", style="bold")
        if accuracy is not None:
            say("preferences", f"{accuracy:.1%} of the held-out pairs are ranked as in the data")
        if after > before:
            say("note", "It rose. Try fewer --epochs, a lower --learning-rate, or more data.")
    curve = sorted(history.validations.items()) if after is not None else ()
    return {
        "epochs": len(history.get("loss", ())),
        "updates": done,
        "saved_update": schedule.updates_at(saved),
        "train_loss": scores["loss"],
        "skipped_batches": history.skipped_batches,
        "held_out_loss_before": before,
        "held_out_loss_after": after,
        "held_out_losses": {schedule.updates_at(step): x["val_loss"] for step, x in curve},
        "held_out_preference_accuracy": accuracy,
    }


def _save(
    model: Any, tokenizer: Any, folder: RunFolder, merge: bool, job: Job, say: Say
) -> dict[str, Any]:
    if job.is_full:
        model.save_pretrained(folder.path, tokenizer)
    else:
        folder.save_adapter(model, tokenizer)
    say("saved", one_line(f'ferrax generate {shlex.quote(str(folder.path))} "PROMPT"'))
    if job.is_full:
        return {"adapter": None, "merged": str(folder.path)}
    if merge := merge or folder.merged.exists():  # an earlier merged model would now be stale
        wide = job.dtype if job.dtype == "float32" else None
        models.merge_adapter(folder.path, folder.merged, dtype=wide, tokenizer=tokenizer)
        say("merged", one_line(str(folder.merged)))
    return {"adapter": str(folder.path), "merged": str(folder.merged) if merge else None}
