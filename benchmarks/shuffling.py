"""Whether sharing prefixes shuffles well: the held-out loss after one epoch, over several seeds.

Each system prompt has answers in a dialect of its own, so an update that holds few prompts pulls a
small model towards those. Every order makes about as many updates, on the same chats. To compile
once, each update's chats are run unpacked, which gives the same gradients.
"""

import argparse
import math
import types
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from harness import markdown

import ferrax as fx
from ferrax.data.text import filling
from ferrax.data.text.packer import Packer
from ferrax.data.text.tokens import Example

VOCABULARY, DIALECT, PROMPT, LONGEST = 256, 32, 48, 112
CHATS, ROWS, MOST = 480, 8, 20  # in all, the unshared rows of an update, and its most chats
CONFIG = fx.models.LlamaConfig(VOCABULARY, features=32, mlp_features=64, num_heads=1, num_layers=1)
CASES = [(1, 1), (8, 1), (32, 1), (1, 3), (8, 3)]  # system prompts, and the examples of a record
ORDERS = {"apart": "Rows that share nothing", "shared": "Shared", "sorted": "Sorted by prompt"}


def chats(prompts: int, turns: int, count: int, rng: np.random.Generator) -> list[Example]:
    """A dialect has some of the words, each with two that may follow it."""
    examples = []
    for i, prompt in enumerate(np.sort(rng.integers(prompts, size=count // turns)).repeat(turns)):
        own = np.random.default_rng(prompt)
        system, words = own.integers(VOCABULARY, size=PROMPT), own.permutation(VOCABULARY)[:DIALECT]
        following, state = own.integers(DIALECT, size=(DIALECT, 2)), [rng.integers(DIALECT)]
        for choice in rng.integers(2, size=rng.integers(24, LONGEST - PROMPT)):
            state.append(following[state[-1], choice])
        ids = np.concatenate([system, words[state]])
        learned = np.arange(len(ids)) > PROMPT + len(state) // 3
        examples.append(Example(ids, learned, continues=i % turns > 0))
    return examples


def updates(order: str, examples: list[Example], seed: int) -> list[list[int]]:
    """The chats of each update, as `fit` would draw their rows."""
    rng = np.random.default_rng(seed)
    rows, size = filling.best_fit([len(x.token_ids) for x in examples], LONGEST), ROWS
    count = math.ceil(len(rows) / ROWS)
    if order == "shared":
        packer = Packer(examples, types.SimpleNamespace(max_shared_length=math.inf), seed)
        rows, size = list(packer.members(packer.shortest_length(count, LONGEST))), 1
    elif order == "sorted":
        rows, size = [x.tolist() for x in np.array_split(np.arange(len(examples)), count)], 1
    drawn = rng.permutation(len(rows))
    return [
        [i for row in drawn[n : n + size] for i in rows[row]] for n in range(0, len(rows), size)
    ]


def unpacked(examples: list[Example], rows: int) -> dict[str, np.ndarray]:
    ids, targets = np.zeros((rows, LONGEST), np.int32), np.full((rows, LONGEST), -100, np.int32)
    for row, x in enumerate(examples):
        ids[row, : len(x.token_ids)] = x.token_ids
        targets[row, : len(x.token_ids) - 1] = np.where(x.learned, x.token_ids, -100)[1:]
    return {"token_ids": ids, "targets": targets}


DIRECTION = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())


@jax.jit
def step(model: Any, state: Any, batch: Any, rate: float) -> tuple[Any, Any]:
    change, state = DIRECTION.update(jax.grad(lambda m: m.loss(**batch))(model), state)
    return jax.tree.map(lambda w, x: w - rate * x, model, change), state


@jax.jit
def loss(model: Any, batch: Any) -> jax.Array:
    return model.loss(**batch)


def held_out_loss(order: str, prompts: int, turns: int, seed: int) -> float:
    rng = np.random.default_rng(seed)
    examples, held_out = chats(prompts, turns, CHATS, rng), chats(prompts, 1, 256, rng)
    model, epoch = fx.models.Llama(CONFIG, rngs=nnx.Rngs(seed)), updates(order, examples, seed)
    state = DIRECTION.init(model)
    for number, members in enumerate(epoch):
        rate = 1e-2 * (0.55 + 0.45 * math.cos(math.pi * number / len(epoch)))
        model, state = step(model, state, unpacked([examples[i] for i in members], MOST), rate)
    return float(loss(model, unpacked(held_out, len(held_out))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    table = []
    for case in CASES:
        base, *others = (
            np.array([held_out_loss(x, *case, seed) for seed in range(args.seeds)]) for x in ORDERS
        )
        errors = [np.std(x - base, ddof=1) / args.seeds**0.5 for x in others]
        changes = (
            f"{np.mean(x - base):+.3f} ± {e:.3f}" for x, e in zip(others, errors, strict=True)
        )
        table.append([*map(str, case), f"{base.mean():.3f}", *changes])
    print(markdown(["System prompts", "Examples of a record", *ORDERS.values()], table))


if __name__ == "__main__":
    main()
