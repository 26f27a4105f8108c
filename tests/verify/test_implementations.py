"""`ferrax check` tests each implementation that can run here, and lists the others."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ferrax as fx
from ferrax.cli import _check, main
from ferrax.rules import Implementation
from ferrax.verify.implementations import check_implementations, implementations_used
from ferrax.verify.targets import Target


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def kernel(name, gain=1, platform="cpu", **fields):
    def backward(g, saved):
        def run(g, x):
            return (gain * np.float32(g) * np.cos(np.float32(x))).astype(x.dtype)

        like = jax.ShapeDtypeStruct(g.shape, saved.dtype)
        return {"x": jax.pure_callback(run, like, g, saved, vmap_method="expand_dims")}

    passes = {"forward": lambda x: (jnp.sin(x), x), "backward": backward}
    return Implementation(name, platform=platform, **passes, **fields)


def declared(*implementations):
    @fx.rule(grads={"x": lambda g, x: g * jnp.cos(x)}, implementations=implementations, widen=False)
    def wave(x):
        return jnp.sin(x)

    return wave


def needs_blocks(x):
    return None if x.dtype == jnp.bfloat16 and x.shape[0] % 32 == 0 else "bfloat16 blocks of 32"


@pytest.mark.slow
def test_each_implementation_is_run_on_a_call_that_it_supports_or_is_listed():
    op = declared(
        kernel("first"),
        kernel("shadowed", gain=2, why_slower=lambda: "always"),
        kernel("blocked", gain=1.1, why_unsupported=needs_blocks),
        kernel("elsewhere", platform="tpu"),
        kernel("newer", why_unsupported=lambda device: "it needs a newer one"),
        kernel("fussy", why_unsupported=lambda x: "no such shape"),
    )
    assert fx.check(op, quick=True).verdict == "pass"
    report = check_implementations(op, quick=True)
    assert report.implementations == {
        "portable": "pass",
        "first": "pass",
        "shadowed": "wrong",
        "blocked": "wrong",
        "elsewhere": "not run: it is for tpu, and this is cpu",
        "newer": "not run: it supports none of the samples (it needs a newer one)",
        "fussy": "inconclusive",
    }
    assert [finding.rule.split()[-1] for finding in report.findings[:2]] == [
        "(shadowed)",
        "(blocked)",
    ]
    found = report.findings[1]  # outside the selection, it still runs the kernel that was tested
    _, pullback = jax.vjp(found.function, *found.inputs.values())
    assert float(pullback(list(found.cotangents))[0][found.index]) == found.got


@pytest.mark.slow
def test_the_command_shows_each_implementation(monkeypatch, capsys):
    op = declared(kernel("host", gain=2), kernel("elsewhere", platform="cuda"))
    monkeypatch.setattr(_check, "resolve", lambda spec: [Target("a", op), Target("b", fx.ops.neg)])
    assert main(["check", "mine"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"portable pass", "host wrong"} <= set(lines)
    assert "a (elsewhere) was not run: it is for cuda, and this is cpu" in lines
    monkeypatch.setattr(_check, "resolve", lambda spec: [Target("a", op)])
    assert main(["check", "mine", "--json", "--shape", "3"]) == 1
    assert json.loads(capsys.readouterr().out)["reports"][0]["implementations"]["host"] == "wrong"


def test_a_model_is_asked_which_implementations_its_calls_get():
    op = declared(kernel("long", why_slower=lambda x: "short" if x.size < 8 else None))

    def model(x):
        return fx.ops.tanh(op(x)).sum() + op(x[:2]).sum()

    used = implementations_used(model, jnp.ones(8))
    assert used == [(op, "long"), (fx.ops.tanh, None), (op, "portable")]
