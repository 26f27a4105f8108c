"""`ferrax evaluate`: the loss of a language model, or of an adapter, on a file of records."""

import argparse
import json
from typing import Any

import numpy as np

from ferrax import data, train
from ferrax.cli import _language, planning
from ferrax.cli._corpus import Corpus, Part, Say
from ferrax.cli._output import BadInput
from ferrax.cli._run_folder import date_of
from ferrax.cli._tuned import Tuned
from ferrax.cli.planning import Machine
from ferrax.models.pretrained import identity

_ROW = 2048  # tokens, which keep a device busy


def run(args: argparse.Namespace) -> int:
    say = _language.labelled_lines(stderr=args.json)
    with _language.as_bad_input("--quantize nf4, a lower --max-length"):
        result = _run(args, say)
    if args.json:
        print(json.dumps(result))
    return 0


def _run(args: argparse.Namespace, say: Say) -> dict[str, Any]:
    machine, corpus = Machine.at_hand(), Corpus(args)
    corpus.open(args.data, args.split)
    tuned = Tuned.locate(args.model)
    beta = corpus.beta(args.beta, tuned.run.get("beta"))
    tokenizer = tuned.tokenizer()
    max_length = planning.max_length(args.max_length or tuned.run.get("max_length"), tuned.base)
    encoder = corpus.encoder(tokenizer, max_length, date_of(tuned.run))
    (part,) = corpus.encode(encoder)
    say("data", f"{len(part.keys):,} records")
    dtype = args.dtype or machine.dtype
    result = {"records": len(part.keys), "dtype": dtype} | corpus.describe(say, [part], encoder)

    length = max(corpus.row_length([part], max_length), _ROW)
    rows: dict[str, np.ndarray] = {}
    if beta and tuned.run.get("full"):  # first, so that only one model is held at a time
        rows = _with_reference(_untuned(tuned, dtype, args.quantize), tuned, part, length)
    model = tuned.base_model(dtype, args.quantize)
    _language.require_vocabulary(model, tokenizer, part.token_ids)
    if not beta:
        rows = data.pack(part.examples, length, model=model)
    elif not rows:
        rows = _with_reference(model, tuned, part, length)
        if not tuned.adapter:
            return result | _without_reference(rows, say)
    model = tuned.adapt(model, dtype)
    scores = train.evaluate(model, rows, **planning.scoring(beta), batch_size=1)
    if not np.isfinite(loss := scores["loss"]):
        raise BadInput(f"The loss is {loss} in {dtype}. Check the weights, or try another --dtype.")
    if beta:
        say("loss", f"{loss:.4f} for each pair, by DPO with beta {beta:g}", style="bold")
        say("preferences", f"{scores['accuracy']:.1%} of the pairs are ranked as in the data")
        return result | {"loss": loss, "beta": beta, "preference_accuracy": scores["accuracy"]}
    return result | _token_loss(loss, "learned token", say)


def _with_reference(model: Any, tuned: Tuned, part: Part, length: int) -> dict[str, Any]:
    model.restart_tokens(tuned.run.get("token_rows", ()))  # as the run did before it scored them
    return train.with_reference(model, data.pack(part.examples, length, model=model), batch_size=1)


def _untuned(tuned: Tuned, dtype: str, quantize: str | None) -> Any:
    """The model that a run with `--full` started from."""
    name = tuned.run["model"]
    model = _language.load_model(name, dtype, tuned.run["revision"], quantize)
    if identity.of_weights(model.origin.files) != tuned.run["weights"]:
        raise BadInput(
            f"Preferences are scored against {name}, whose weights have changed since the run. "
            "Restore its files."
        )
    return model


def _without_reference(rows: dict[str, np.ndarray], say: Say) -> dict[str, Any]:
    """A model that was tuned from no other has only its own likelihoods to rank answers by."""
    scores, ids = rows["reference"].astype(float), rows["pair_ids"]
    margins = np.concatenate(
        [np.bincount(abs(i), np.sign(i) * x)[1:] for i, x in zip(ids, scores, strict=True)]
    )
    result = _token_loss(-scores[ids > 0].mean(), "token of the chosen answers", say)
    likelier = float(np.mean(margins > 0))
    say("preferences", f"in {likelier:.1%} of the pairs, the chosen answer is the likelier")
    return result | {"chosen_is_likelier": likelier}


def _token_loss(loss: float, unit: str, say: Say) -> dict[str, Any]:
    perplexity = float(np.exp(min(loss, 700)))  # JSON has no infinity
    say("loss", f"{loss:.4f} for each {unit}, a perplexity of {perplexity:.4g}", style="bold")
    return {"loss": loss, "perplexity": perplexity}
