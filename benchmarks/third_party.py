"""`ferrax.check` and `check_grads` on rules that others wrote, and on automatic mutants of them.

python benchmarks/third_party.py [WORD ...] runs the cases whose names contain one of the words.
It prints the report of each verdict that needs explaining, and then the table.
"""

import collections
import logging
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checker import check_grads_accepts
from foreign_rules import CASES, Case
from harness import hardware, markdown
from mutants import mutants

import ferrax as fx


def gradient_change(case: Case, mutant: Any) -> float:
    """The largest relative change in a gradient at the example, which no checker has a part in."""
    like = jax.eval_shape(case.fn, *case.args)
    g = jnp.asarray(np.random.default_rng(0).normal(size=like.shape), like.dtype)
    old, new = (
        [np.asarray(x, float) for x in jax.jit(lambda *xs, f=f: jax.vjp(f, *xs)[1](g))(*case.args)]
        for f in (case.fn, mutant)
    )
    changes = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in zip(old, new, strict=True)]
    return float(np.max(np.nan_to_num(changes, nan=np.inf, posinf=np.inf)))


def row(name: str, case: Case) -> list[str]:
    start = time.process_time()
    report = fx.check(case.fn, *case.args, reference=case.reference)
    seconds = time.process_time() - start
    if report.verdict != "pass":
        print(f"{name}\n{report}\n", flush=True)
    accepted = check_grads_accepts(case.fn, case.args, 1)
    counts: collections.Counter[str] = collections.Counter()
    scale = 1.001 if case.args[0].dtype.itemsize >= 4 else 1.1
    for mutant in mutants(case.fn, case.args, scale):
        verdict = fx.check(mutant.fn, *case.args, reference=case.reference).verdict
        change = gradient_change(case, mutant.fn)
        if verdict != "wrong":
            print(f"{name}, {mutant.description}: {verdict}. Change: {change:.1e}\n", flush=True)
        if change or verdict == "wrong":
            # Rejecting a mutant counts for nothing if the original is rejected too.
            theirs = accepted and not check_grads_accepts(mutant.fn, case.args, 1)
            counts.update(live=1, ours=verdict == "wrong", theirs=theirs)
        counts["all"] += 1
    figures = [str(counts[key]) for key in ("all", "live", "ours", "theirs")]
    return [name, report.verdict, f"{seconds:.0f}", "passes" if accepted else "rejects", *figures]


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # tokamax's autotuner, and callbacks that refuse an input
    rows = []
    for name, build in CASES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            try:
                case = build()
            except ImportError as error:
                print(f"{name} is left out: {error}\n")
                continue
            rows.append(row(name, case))
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
            jax.clear_caches()
    header = ["Rule", "`fx.check`", "CPU seconds", "`check_grads`", "Mutants", "That differ"]
    header += ["Caught by `fx.check`", "Caught by `check_grads`"]
    print(hardware(), markdown(header, rows), sep="\n\n")
