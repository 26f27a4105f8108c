"""What Ferrax adds around XLA: the call and the first step."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from harness import hardware, markdown, take_turns
from workloads import with_optimizer

import ferrax as fx


def stack(depth: int, activation: Any = nnx.relu) -> nnx.Module:
    rngs = nnx.Rngs(0)
    pairs = ((nnx.Linear(8, 8, rngs=rngs), activation) for _ in range(depth))
    return nnx.Sequential(*itertools.chain(*pairs))


def step_of(library: Any) -> Callable[..., Any]:
    def step(model: Any, optimizer: Any, x: Any, y: Any) -> Any:
        def loss(model: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        value, grads = library.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    return step


def bare(step: Callable[..., Any], state: Any, donate: bool = False) -> Callable[..., Any]:
    """The step under a plain `jax.jit`, on a flat list of arrays."""
    graphdef, state = nnx.split(state)
    flat, tree = jax.tree.flatten(state)

    def pure(flat: Any, *batch: Any) -> Any:
        objects = nnx.merge(graphdef, tree.unflatten(flat))
        return step(*objects, *batch), jax.tree.leaves(nnx.state(objects))

    jitted = jax.jit(pure, donate_argnums=0 if donate else ())

    def call(*batch: Any) -> Any:
        loss, flat[:] = jitted(flat, *batch)
        return loss

    return call


def first_step(depth: int, activation: Any) -> str:
    batch = jnp.ones((4, 8)), jnp.zeros(4, int)
    ours, theirs = (with_optimizer(stack(depth, activation)) for _ in range(2))
    first: dict[str, list[float]] = {"ours": [], "theirs": []}
    for _ in range(3):
        for name, library, wrap, state in [
            ("ours", fx, fx.compile, ours),
            ("theirs", nnx, nnx.jit, theirs),
        ]:
            jax.clear_caches()
            start = time.perf_counter()
            wrap(step_of(library))(*state, *batch).block_until_ready()
            first[name].append(time.perf_counter() - start)
    a, b = min(first["ours"]), min(first["theirs"])
    return f"{a:.1f} s, {a / b:.2f}x"


def call_overhead(depth: int) -> str:
    ours, theirs = (with_optimizer(stack(depth)) for _ in range(2))

    # One cheap program for all three, so that only the calls differ.
    def touch(model: Any, optimizer: Any) -> Any:
        nnx.update((model, optimizer), jax.tree.map(lambda x: x + 1, nnx.state((model, optimizer))))
        return optimizer.step[...]

    compiled, jitted = fx.compile(touch), nnx.jit(touch)
    contenders = {
        "bare": bare(touch, with_optimizer(stack(depth))),
        "ours": lambda: compiled(*ours),
        "theirs": lambda: jitted(*theirs),
    }
    timings = {}
    for name, call in contenders.items():
        contenders[name] = lambda call=call: [call() for _ in range(10)]
    for name, timing in take_turns(contenders, 15).items():
        timings[name] = timing.median / 10
    above = [timings[name] - timings["bare"] for name in ("ours", "theirs")]
    return f"{above[0] * 1e3:.2f} ms, {above[0] / above[1]:.3f}x"


if __name__ == "__main__":
    header = ["Layers", "A call, above jax.jit", "First step with relu", "With tanh"]
    rows = [
        [str(n), call_overhead(n), first_step(n, nnx.relu), first_step(n, nnx.tanh)]
        for n in (10, 100)
    ]
    print(hardware(), markdown(header, rows), sep="\n", flush=True)
