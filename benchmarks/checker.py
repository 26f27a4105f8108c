"""`ferrax.check` beside `jax.test_util.check_grads`: verdicts on the corpus, and time.

python benchmarks/checker.py
"""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import corpus
import flash
import jax
import jax.numpy as jnp
from flax import nnx
from harness import hardware, markdown
from jax.test_util import check_grads

import ferrax as fx
from ferrax import nn


def check_grads_accepts(fn: Any, args: Sequence[Any], order: int) -> bool:
    """In reverse mode, the only one that a custom_vjp has, over the float arguments."""
    if isinstance(fn, nnx.Module):
        graphdef, params, rest = nnx.split(fn, nnx.Param, ...)
        args = [params, *args]

        def fn(params: Any, *args: Any) -> Any:
            return nnx.merge(graphdef, params, rest, copy=True)(*args)

    def varies(x: Any) -> bool:
        if isinstance(x, float):
            return len(args) == 1
        return jnp.issubdtype(jnp.result_type(jax.tree.leaves(x)[0]), jnp.floating)

    def of_floats(*floats: Any) -> Any:
        given = iter(jax.tree.map(jnp.asarray, floats))
        return fn(*(next(given) if varies(x) else x for x in args))

    try:
        check_grads(of_floats, tuple(filter(varies, args)), order, modes=["rev"])
    except Exception:
        return False
    return True


def verdicts() -> str:
    faulty, correct = corpus.FAULTY.values(), corpus.CORRECT.values()
    ours = [
        collections.Counter(fx.check(f, *a).verdict for f, a, _ in c) for c in (faulty, correct)
    ]
    rejected = ours[1]["wrong"] + ours[1]["inconclusive"]
    rows = [["`fx.check`", str(ours[0]["wrong"]), f"{rejected} ({ours[1]['fragile']} fragile)"]]
    for order in (1, 2):
        counts = [
            sum(not check_grads_accepts(f, a, order) for f, a, _ in c) for c in (faulty, correct)
        ]
        rows.append([f"`check_grads`, order {order}", *map(str, counts)])
    header = [
        "",
        f"Faulty rules caught, of {len(faulty)}",
        f"Correct rules rejected, of {len(correct)}",
    ]
    return markdown(header, rows)


def big_model(activation: Callable[..., Any]) -> nn.Module:
    """1,068,810 parameters."""
    rngs = nnx.Rngs(0)
    layers = [nn.Linear(784, 1024, rngs=rngs), activation, nn.Linear(1024, 256, rngs=rngs)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(256, 10, rngs=rngs))


def times() -> str:
    images = corpus.normal(8, 784)
    sized = {"reference": flash.reference, "examples": flash.example}
    drops_a_block = flash.attention("dq skips the last block of keys")
    cases = {
        "A correct elementwise rule (softplus)": (corpus.CORRECT["softplus"][0], corpus.V),
        "A faulty one (tanh)": (corpus.FAULTY["ferrite_tanh"][0], corpus.V),
        "A fragile one (gelu)": (corpus.CORRECT["textbook_gelu"][0], corpus.V),
        "A million parameters, all Ferrax's rules": (big_model(nn.Tanh()), images),
        "The same with a rule that is 0.1% off": (big_model(corpus.sine(1.001)), images),
    }
    checks = {name: functools.partial(fx.check, *case) for name, case in cases.items()} | {
        "Attention in Pallas: bfloat16, 256 tokens, three more sizes and two more masks": (
            functools.partial(fx.check, flash.attention(), **sized)
        ),
        "The same with a dropped block": functools.partial(fx.check, drops_a_block, **sized),
    }
    rows = []
    for name, check in checks.items():
        jax.clear_caches()
        start = time.process_time()
        verdict = check().verdict
        rows.append([name, verdict, f"{time.process_time() - start:.1f}"])
    return markdown(["Check, with cold caches", "Verdict", "CPU seconds"], rows)


if __name__ == "__main__":
    print(hardware(), times(), verdicts(), sep="\n\n")
