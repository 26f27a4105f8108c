"""`ferrax finetune`: train LoRA adapters for a language model on chats or text."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import math
import shlex
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from ferrax import data, nn, train
from ferrax._util.text import printable
from ferrax.cli._language import as_bad_input, default_dtype, load_model, load_tokenizer
from ferrax.cli._output import BadInput, console, one_line
from ferrax.cli._run_folder import RunFolder
from ferrax.data.text.records import Record
from ferrax.data.text.tokens import Example
from ferrax.models import families
from ferrax.models.pretrained import gpt2, hub, identity

_Say = Callable[..., None]

_MAX_LENGTH = 2048
_MOST_HELD_OUT = 256  # records, which already give a steady mean
_FEWEST_UPDATES = 60  # a small file is repeated until the adapters have had about this many
_SHOWN = 72  # characters of each part of the first example


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Rows of `length` tokens go through the model `rows` at a time, `accumulate` to an update."""

    length: int
    rows: int
    accumulate: int


def run(args: argparse.Namespace) -> int:
    out = console(stderr=args.json)

    def say(label: str, text: str, **style: Any) -> None:
        out.print(f"{label:15}{text}", soft_wrap=True, **style)

    advice = "--remat, --dtype bfloat16, a lower --max-length"
    with as_bad_input(advice), contextlib.closing(RunFolder(args.out)) as folder:
        result = _run(args, folder, say)
    if args.json:
        print(json.dumps(result))
    return 0


def _run(args: argparse.Namespace, folder: RunFolder, say: _Say) -> dict[str, Any]:
    records = _split(args)
    # The records go through the chat template before the weights are downloaded.
    source = hub.locate(args.model, revision=folder.revision_of(args.model))
    if gpt2.folds_scales(source.config):
        raise BadInput(
            f"Ferrax folds the scale of attention of {args.model} into its weights, so an adapter "
            "would not fit it. Write it again with fx.models.load(...).save_pretrained(FOLDER), "
            "and tune that folder."
        )
    tokenizer = load_tokenizer(args.model, source.revision)
    max_length = _max_length(args, text := families.text_config(source.config, source.name))
    examples = [data.tokenize(part, tokenizer, max_length) for part in records]
    result = _counts(records, examples) | {"model": source.source, "max_length": max_length}
    if not result["learned_tokens"]:
        raise BadInput(f"No answer starts within {max_length} tokens. Raise --max-length.")
    _describe(say, result, examples[0], tokenizer)

    plan = _plan(examples, args.batch_size, max_length)
    training, held_out = (
        data.pack(part, plan.length, plan.rows) if any(x.learned.any() for x in part) else None
        for part in examples
    )
    assert training is not None
    updates = math.ceil(len(training["targets"]) / (plan.rows * plan.accumulate))
    epochs = args.epochs or min(max(round(_FEWEST_UPDATES / updates), 2), 20)
    dtype = args.dtype or default_dtype()
    # The larger a model, the lower the rate at which it trains well.
    width = text.get("hidden_size") or text.get("n_embd") or 1024
    rate = args.learning_rate or (1e-3 if width <= 1024 else 5e-4 if width <= 2048 else 2e-4)
    # A refusal names the first of these that differs, so each comes before those that it affects.
    settings: dict[str, Any] = {"model": source.source, "revision": source.revision}
    settings |= {"config": identity.of_config(source.config)}
    settings |= {"tokenizer": identity.of_tokenizer(source)}
    settings |= {name: getattr(args, name) for name in ("rank", "alpha", "targets", "seed")}
    settings |= {"max_length": max_length, "data": list(map(_checksum, examples))}
    settings |= {"learning_rate": rate, "batch_size": plan.rows * plan.accumulate, "dtype": dtype}
    folder.require_same(settings)

    # An added token that the model lacks does no harm unless it is used. Gemma 3 1B has one.
    used = (int(x.token_ids.max(initial=0)) + 1 for part in examples for x in part)
    model = _adapted(args, dtype, source.revision, plan, max(tokenizer.vocab_size, *used))
    checkpoints = folder.claim(settings | {"weights": identity.of_weights(model.origin.files)})
    result |= {
        "parameters": _size(model, nnx.Param),
        "trained_parameters": _size(model, nnx.LoRAParam),
        "device": jax.devices()[0].device_kind,
        "learning_rate": rate,
        "resumed": folder.has_progress,
    }
    counts = f"{result['trained_parameters']:,} of {result['parameters']:,} parameters"
    say("model", one_line(f"{args.model} in {dtype}, on {jax.device_count()} x {result['device']}"))
    say("adapters", f"rank {args.rank}, {counts}")
    shape = f"{plan.rows * plan.accumulate} x {plan.length:,} tokens"
    say("training", f"{epochs} x {updates:,} updates of {shape}, at a peak rate of {rate:g}")
    if folder.has_progress:
        say("resuming", one_line(f"from {folder.checkpoints}"))

    several = jax.device_count() > 1
    options: dict[str, Any] = {
        "objective": _objective,
        "batch_size": plan.rows,
        "batch_weight": data.count_targets,
        "mesh": jax.make_mesh((jax.device_count(),), ("data",)) if several else None,
    }
    before = None if held_out is None else train.evaluate(model, held_out, **options)["loss"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was trained")  # a finished run only saves again
        history = train.fit(
            model,
            training,
            optimizer=_optimizer(rate, epochs * updates),
            epochs=epochs,
            validation=held_out,
            seed=args.seed,
            accumulate=plan.accumulate,
            clip_norm=1.0,
            checkpoint_dir=checkpoints,
            **options,
        )
    after = None if held_out is None else history["val_loss"][-1]
    result |= {
        "epochs": len(history["loss"]),
        "train_loss": history["loss"][-1],
        "held_out_loss_before": before,
        "held_out_loss_after": after,
    }
    if before is not None and after is not None:
        say("held-out loss", f"{before:.3f} before, {after:.3f} after", style="bold")
        if after > before:
            say("note", "It rose. Try fewer --epochs, a lower --learning-rate, or more data.")
    return result | _save(model, tokenizer, folder, args.merge, say)


def _objective(model: Any, batch: Any) -> jax.Array:
    return model.loss(**batch)


def _split(args: argparse.Namespace) -> list[list[Record]]:
    """The records to train on, and those to hold out. Copies of a record stay together."""
    records = data.read_jsonl(args.data)
    if args.validation is not None:
        return [records, data.read_jsonl(args.validation)]
    keys = [json.dumps(record.messages, sort_keys=True) for record in records]
    distinct = list(dict.fromkeys(keys))
    count = min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT) if len(distinct) >= 5 else 0
    order = np.random.default_rng(args.seed).permutation(len(distinct))
    held = {distinct[i] for i in order[:count]}
    pairs = list(zip(keys, records, strict=True))
    return [[record for key, record in pairs if (key in held) == out] for out in (False, True)]


def _max_length(args: argparse.Namespace, config: dict[str, Any]) -> int:
    context = config.get("max_position_embeddings") or config.get("n_positions")
    if not isinstance(context, int):
        return args.max_length or _MAX_LENGTH
    if (args.max_length or 0) > context:
        raise BadInput(f"The model's context holds {context:,} tokens. Lower --max-length to that.")
    return args.max_length or min(context, _MAX_LENGTH)


def _plan(examples: list[list[Example]], batch_size: int | None, max_length: int) -> _Plan:
    """Rows just long enough, and updates of more tokens the more there are."""
    sizes = [[len(x.token_ids) for x in part if x.learned.any()] for part in examples]
    longest = max(itertools.chain(*sizes))
    length = min(max(longest + -longest % 64, 128), max_length)
    devices = jax.device_count()
    wanted = batch_size or max(min(sum(sizes[0]) // 32, 8192) // length, 1)
    most = max((512 if jax.default_backend() == "cpu" else 2048) // length, 1)
    # The rows of each device in an update, and the largest equal share of them that fits.
    each = math.ceil(wanted / devices)
    each -= 0 if batch_size or each < most else each % most
    rows = next(n for n in range(min(each, most), 0, -1) if each % n == 0)
    return _Plan(length, rows * devices, each // rows)


def _adapted(
    args: argparse.Namespace, dtype: str, revision: str | None, plan: _Plan, vocabulary: int
) -> Any:
    model = load_model(args.model, dtype, revision)
    if vocabulary > model.vocab_size:
        raise BadInput(
            f"The tokenizer needs {vocabulary:,} tokens, and the model has {model.vocab_size:,}. "
            "Use the tokenizer that it was trained with."
        )
    nn.add_lora(model, args.rank, args.alpha, args.targets, rngs=nnx.Rngs(args.seed))
    # Saved activations grow with both. At this product they take a few GiB.
    work = _size(model, nnx.Param) * plan.length * plan.rows // jax.device_count()
    model.remat = work > 4e11 if args.remat is None else args.remat
    return model


def _optimizer(rate: float, updates: int) -> optax.GradientTransformation:
    warmup = math.ceil(updates / 20)
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, warmup, updates + 1, rate / 10)
    return optax.adam(schedule)


def _save(model: Any, tokenizer: Any, folder: RunFolder, merge: bool, say: _Say) -> dict[str, Any]:
    folder.save_adapter(model, tokenizer)
    say("saved", one_line(f'ferrax generate {shlex.quote(str(folder.path))} "PROMPT"'))
    if merge := merge or folder.merged.exists():  # an earlier merged model would now be stale
        nn.merge_lora(model)
        folder.save_merged(model, tokenizer)
        say("merged", one_line(str(folder.merged)))
    return {"adapter": str(folder.path), "merged": str(folder.merged) if merge else None}


def _size(model: nnx.Module, kind: type) -> int:
    return sum(x.size for x in jax.tree.leaves(nnx.state(model, kind)))


def _checksum(examples: list[Example]) -> int:
    checksum = 0
    for example in examples:
        checksum = zlib.crc32(example.token_ids.tobytes() + example.learned.tobytes(), checksum)
    return checksum


def _counts(records: list[list[Record]], examples: list[list[Example]]) -> dict[str, Any]:
    every = [example for part in examples for example in part]
    return {
        "train_records": len(records[0]),
        "held_out_records": len(records[1]),
        "tokens": sum(len(example.token_ids) for example in examples[0]),
        "learned_tokens": sum(int(example.learned.sum()) for example in examples[0]),
        "cut_examples": sum(example.cut > 0 for example in every),
        "cut_tokens": sum(example.cut for example in every),
        "skipped_examples": sum(not example.learned.any() for example in every),
    }


def _describe(say: _Say, result: dict[str, Any], examples: list[Example], tokenizer: Any) -> None:
    held = f"{count:,} held" if (count := result["held_out_records"]) else "too few to hold any"
    say("data", f"{result['train_records']:,} records to train on, and {held} out")
    masked = result["tokens"] - result["learned_tokens"]
    say("tokens", f"{result['learned_tokens']:,} learned and {masked:,} masked, as in:")
    first = next(example for example in examples if example.learned.any())
    runs = np.split(np.arange(len(first.learned)), np.flatnonzero(np.diff(first.learned)) + 1)
    for indices in runs[:6]:
        text = tokenizer.decode(first.token_ids[indices].tolist())
        text = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
        learned = first.learned[indices[0]]
        label, style = ("  learned", "green") if learned else ("  masked", "dim")
        say(label, printable(text), style=style)
    cut = f"{result['cut_tokens']:,} tokens from {result['cut_examples']:,} examples"
    cut = cut if result["cut_tokens"] else "nothing"
    say("cut off", f"{cut}, at --max-length {result['max_length']}")
    if skipped := result["skipped_examples"]:
        say("skipped", f"{skipped:,} examples whose answers start after that")
