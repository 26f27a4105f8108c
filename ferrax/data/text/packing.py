"""Packing examples into rows of one length."""

from collections.abc import Iterable, Mapping
from typing import Any

from ferrax._util.arguments import require_counts
from ferrax.data.text import filling
from ferrax.data.text.packer import Packer
from ferrax.data.text.rows import IGNORED, Rows, apart, require_room, size, trainable, written
from ferrax.data.text.tokens import Example


def pack(
    examples: Iterable[Example],
    length: int,
    multiple_of: int = 1,
    *,
    model: Any = None,
    seed: int = 0,
) -> Rows:
    """Fit whole examples into few rows, as the arguments of a language model's `loss`.

    >>> import numpy as np
    >>> ids, learned = np.array([7, 8, 9]), np.array([False, False, True])
    >>> for name, rows in pack([Example(ids, learned)] * 2, 7).items():
    ...     print(name, rows.tolist())
    token_ids [[7, 8, 9, 7, 8, 9, 0]]
    targets [[-100, 9, -100, -100, 9, -100, -100]]
    segment_ids [[1, 1, 1, 2, 2, 2, 0]]

    Args:
        examples: From `tokenize`. One with no token to learn is left out.
        length: The number of tokens in a row. With `model`, rows may be shorter, if that fills
            them better.
        multiple_of: Add empty rows up to a multiple of this. With the batch size here, all
            batches have one shape, and the step is compiled once.
        model: The language model that the rows are for. They then save it all the work that they
            can, and `model.loss(**batch)` still gives the loss of the examples one by one.
        seed: With `model`, it chooses which examples share a row.

    Returns:
        Arrays `(rows, length)`. `targets` holds the next token where the loss counts it, and
        otherwise -100. `segment_ids` numbers a row's examples from 1, and is 0 at its padding.

    With `model`, the examples of a row share the tokens that they start with, up to their first
    targets, and end at their last targets. `subtree_sizes` then takes the place of `segment_ids`.
    That is unless the model cannot share, or it would save under 2%. `target_indices`, which has
    fewer columns, lists the tokens that need logits, unless nearly all do.

    The two answers of a preference go into one row, each with its prompt, and a pair is left out
    unless both have a token to learn. Such rows are for `train.with_reference`. They also have
    `pair_ids`, which is n at the targets of the chosen answer in a row's nth pair, -n at those of
    the rejected one, and 0 elsewhere.
    """
    require_counts(length=length, multiple_of=multiple_of)
    if model is not None:
        packer = Packer(examples, model, seed)
        return packer.rows(packer.best_length(length, multiple_of), multiple_of)
    kept = trainable(examples)
    sizes = list(map(size, kept))
    require_room(kept, max(sizes), length)
    rows = [apart([kept[i] for i in row]) for row in filling.best_fit(sizes, length)]
    return written(rows, length, multiple_of, is_tree=False)


def count_targets(batch: Mapping[str, Any]) -> Any:
    """The number of tokens that the loss counts in a batch from `pack`.

    As the `batch_weight` of `fit` and `evaluate`, it weighs every token alike.
    """
    return (batch["targets"] != IGNORED).sum()


def count_pairs(batch: Mapping[str, Any]) -> Any:
    """The number of preferences in a batch from `pack`.

    As the `batch_weight` of `fit` and `evaluate`, it weighs every pair alike.
    """
    return batch["pair_ids"].max(-1).sum()
