"""`ferrax check --device`: that it passes here, and that each part can fail."""

import dataclasses
import functools
import itertools
import json
import os
import shutil
from types import SimpleNamespace

import exact_slopes
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu, as_on_a_tpu, strict_attention
from flax import nnx
from jax.sharding import AxisType
from support import OPS

import ferrax as fx
from ferrax import ops
from ferrax.cli import device, main
from ferrax.cli.device import _implementations, _slopes, _training
from ferrax.cli.device._rows import without_paths
from ferrax.rules import Device, Implementation
from ferrax.rules.selection import current, selecting

PLATFORM = current.value.device.platform


def report(capsys, status):
    assert main(["check", "--device", "--json", "--no-progress"]) == status
    found = json.loads(capsys.readouterr().out)
    assert found["ok"] == (status == 0)
    return found


def only(monkeypatch, *names):
    """Leaves the other sections empty."""
    for name in device._SECTIONS.keys() - names:
        monkeypatch.setitem(device._SECTIONS, name, (lambda seed: iter(()), "left out"))


def results(rows):
    return {row["name"]: row["result"] for row in rows}


def test_the_file_has_every_slope_of_every_elementwise_op():
    """If this fails, add the op to benchmarks/exact_slopes.py, and run that."""
    wanted = {name: list(op.rule.grads) for name, op in OPS.items() if op.rule.elementwise}
    assert {case.op: case.arguments for case in _slopes.stored()} == wanted


@pytest.mark.parametrize(
    "stride",
    [pytest.param(43, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.exhaustive)],
)
def test_the_file_agrees_with_mpmath(stride):
    for case, function in zip(_slopes.stored(), exact_slopes.functions(), strict=True):
        assert (case.op, case.options) == (function.op, function.options)
        assert case.inputs.dtype == np.float32
        slopes, allowed = exact_slopes.exact_at(function, case.inputs[:, ::stride])
        np.testing.assert_allclose(case.exact[:, ::stride], slopes, rtol=2.0**-52)
        np.testing.assert_allclose(case.allowed[:, ::stride], allowed, rtol=2.0**-23, atol=1e-44)


@pytest.mark.exhaustive
def test_this_device_passes(capsys):
    found = report(capsys, 0)
    assert len(found["implementations"]) == sum(len(op.rule.implementations) for op in OPS.values())
    for row in found["implementations"]:
        assert row["result"] == "pass" or PLATFORM != "cpu" or "it is for" in row["detail"]
    assert list(results(found["training"]).values()) == ["pass"] * 3


@pytest.mark.slow
def test_every_slope_passes_but_those_that_are_made_wrong(monkeypatch, capsys):
    def with_slope(formula):
        return fx.rules.Op(dataclasses.replace(ops.exp.rule, grads={"x": formula}))

    monkeypatch.setattr(ops, "exp", with_slope(lambda g, y: g * y * (1 + 20 * 2.0**-23)))
    monkeypatch.setattr(ops, "expm1", with_slope(lambda g, x, y: g * jnp.where(x < 9, y, jnp.nan)))
    only(monkeypatch, "slopes")
    rows = {row["name"]: row for row in report(capsys, 1)["slopes"]}
    assert len(rows) == len(_slopes.stored())
    assert [name for name, row in rows.items() if row["result"] != "pass"] == ["exp", "expm1"]
    assert 20 <= rows["exp"]["error"] <= 48  # 2^-23 of a number is from 1 to 2 ULP
    assert rows["expm1"]["error"] is None
    assert float(rows["expm1"]["detail"].removeprefix("not finite: d/dx at x=")) >= 9


def kernel(name, value=1.0, slope=1.0, platform=PLATFORM, **fields):
    def forward(x):
        return x * x * value, x

    def backward(g, saved):
        return {"x": 2 * g * saved * slope}

    fields = {"forward": forward, "backward": backward, "plain_jax": True} | fields
    return Implementation(name, platform=platform, **fields)


def refuse(x):
    raise RuntimeError(f"No kernel in {os.path.expanduser('~')}/lib/a.so")


def only_half(x):
    return None if x.dtype.itemsize == 2 else "it needs half precision"


def fails_in_float16(x):
    return "it failed its self-test: NaN" if x.dtype == np.float16 else only_half(x)


@pytest.mark.slow
def test_each_way_in_which_an_implementation_can_fail(monkeypatch, capsys):
    expected = {
        kernel("right"): ("pass", "in float32"),
        kernel("half", why_unsupported=only_half): ("pass", "float16"),
        kernel("wrong_value", value=1.0001): ("FAIL", "output"),
        kernel("wrong_slope", slope=1.0001): ("FAIL", "gradient of x"),
        kernel("wrong_half", slope=1.01, why_unsupported=only_half): ("FAIL", "in float16"),
        kernel("nan", slope=np.nan): ("FAIL", "not finite: gradient of x"),
        kernel("raises", forward=refuse): ("FAIL", "RuntimeError: No kernel in <path>"),
        kernel("untrusted", why_unsupported=fails_in_float16): ("FAIL", "its self-test: NaN"),
        kernel("rejected", why_unsupported=lambda: "JAX says: /a/b"): ("FAIL", "says: <path>"),
        kernel("refuses", why_unsupported=lambda: "too small"): ("not run", "too small"),
        kernel("foreign", platform="rocm"): ("not run", "it is for rocm"),
    }
    fields = {"implementations": list(expected), "samples": [{"x": (4,)}] * 2, "widen": False}
    op = fx.rules.Op(dataclasses.replace(ops.square.rule, elementwise=False, **fields))
    monkeypatch.setattr(_implementations, "built_in", lambda: [SimpleNamespace(fn=op)])
    only(monkeypatch, "implementations")
    rows = report(capsys, 1)["implementations"]
    for row, (candidate, (result, detail)) in zip(rows, expected.items(), strict=True):
        assert (row["name"], row["result"]) == (f"square ({candidate.name})", result)
        assert detail in row["detail"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("context", "names"),
    [
        (as_on_a_gpu, ["dot_product_attention (cudnn)", "group_norm (gpu)", "batch_norm (gpu)"]),
        (as_on_a_tpu, ["dot_product_attention (splash)"]),
    ],
)
def test_the_implementations_of_an_accelerator_pass_with_stand_ins(context, names):
    with context(self_test=True):
        rows = {row.name: row.result for row in _implementations.rows(0)}
    ran = {name: result for name, result in rows.items() if result != "not run"}
    assert ran == dict.fromkeys(names, "pass")


@pytest.mark.exhaustive
def test_a_kernel_that_falls_back_is_a_failure():
    def too_large(*args, **options):
        return strict_attention(*args, **options) * 1.02

    op = ops.dot_product_attention
    with as_on_a_gpu(too_large, self_test=True), pytest.warns(fx.rules.KernelWarning):
        (row,) = _implementations._compared("cudnn", op, op.rule.implementations[0], 0)
    assert row.result == "FAIL"
    assert row.detail.startswith("it failed its self-test: its output is off by 0.02")


@pytest.mark.exhaustive
def test_a_library_that_refuses_some_samples_is_a_failure():
    def refuses_masks(*args, mask=None, **options):
        if mask is not None:
            raise RuntimeError("No kernel in /home/ann/a.so")
        return strict_attention(*args, **options)

    op = ops.dot_product_attention
    with as_on_a_gpu(refuses_masks):
        (row,) = _implementations._compared("cudnn", op, op.rule.implementations[0], 0)
    assert (row.result, row.detail) == ("FAIL", "JAX says: No kernel in <path>")


@pytest.mark.slow
def test_a_self_test_that_failed_on_another_kind_of_call_is_a_failure():
    def forward(x):
        return x * x * (1 if x.dtype == np.float32 else 2), x

    own = kernel("own", forward=forward, plain_jax=False)
    fields = {"implementations": [own], "samples": [{"x": (4,)}], "widen": False}
    op = fx.rules.Op(dataclasses.replace(ops.square.rule, elementwise=False, **fields))
    with pytest.warns(fx.rules.KernelWarning):
        op(np.ones(4, np.float16))
    (row,) = _implementations._compared("own", op, own, 0)
    assert row.result == "FAIL"
    assert row.detail.startswith("it failed its self-test: its output is off by 1,")


@pytest.mark.slow
def test_a_kernel_that_is_chosen_but_does_not_run_is_no_pass(monkeypatch, capsys):
    own = kernel("own", value=2.0, platform="rocm", plain_jax=False)
    fields = {"implementations": [own], "samples": [{"x": (4,)}]}
    op = fx.rules.Op(dataclasses.replace(ops.square.rule, elementwise=False, **fields))
    monkeypatch.setattr(_implementations, "built_in", lambda: [SimpleNamespace(fn=op)])
    only(monkeypatch, "implementations")
    with selecting(target=Device("rocm")):
        (row,) = _implementations.rows(0)
        assert results(report(capsys, 0)["implementations"]) == {"square (own)": "not run"}
    assert row.result == "FAIL"
    assert "holds the portable code" in row.detail


@pytest.mark.exhaustive
def test_a_mesh_that_the_notebook_has_set_is_left_out(monkeypatch, capsys):
    only(monkeypatch, "training")
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))):
        assert list(results(report(capsys, 0)["training"]).values()) == ["pass"] * 3


@pytest.mark.exhaustive
def test_the_slopes_of_a_tpu_pass_on_a_cpu(monkeypatch):
    def for_tpu(*args, default=None, **branches):
        return branches.get("tpu", default)(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", for_tpu)
    with selecting(target=Device("tpu", "a CPU that runs the slopes of a TPU")):
        assert {row.result for row in _slopes.rows(0)} == {"pass"}


def forgets(fit, model, data, **options):
    if folder := options.get("checkpoint_dir"):
        shutil.rmtree(folder)
    return fit(model, data, **options)


def repeats_a_step(fit, model, data, **options):
    resumes = "checkpoint_dir" in options and os.listdir(options["checkpoint_dir"])
    history = fit(model, data, **options)
    if resumes:
        again = options | {"checkpoint_dir": None, "epochs": 1}
        fit(model, tuple(x[:64] for x in data), **again)
    return history


def on_another_device(fit, model, data, **options):
    history = fit(model, data, **options)
    nnx.update(model, jax.device_put(nnx.state(model), jax.devices("cpu")[1]))
    return history


def learns_nothing(fit, model, data, **options):
    return fit(model, data, **options | {"clip_norm": 1e-6})


@pytest.mark.parametrize(
    ("broken", "failing"),
    [
        pytest.param(forgets, "a resume ends with the same weights", marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (repeats_a_step, "a resume ends with the same weights"),
                (on_another_device, "the weights are on the device"),
                (learns_nothing, "the loss falls"),
            ]
        ),
    ],
)
def test_a_broken_fit_fails(broken, failing, monkeypatch):
    monkeypatch.setattr(_training.train, "fit", functools.partial(broken, fx.fit))
    rows = list(_training.rows(0))
    assert len(rows) == 3
    assert [row.name for row in rows if row.result != "pass"] == [failing]


@pytest.mark.slow
def test_a_section_that_raises_is_a_row_and_the_table_is_the_json(monkeypatch, capsys, tmp_path):
    def raises(seed):
        (tmp_path / "missing").read_text()

    only(monkeypatch, "slopes")
    cases = _slopes.stored()[:2]
    monkeypatch.setattr(_slopes, "stored", lambda: cases)
    sections = dict(device._SECTIONS)
    monkeypatch.setattr(device, "_SECTIONS", {"first": (raises, "it raises"), **sections})
    found = report(capsys, 1)
    assert results(found["first"]) == {"first": "FAIL"}
    assert results(found["slopes"]) == {"sigmoid": "pass", "tanh": "pass"}
    assert main(["check", "--device"]) == 1
    text = capsys.readouterr().out
    assert str(tmp_path) not in text
    assert "2 passed, 1 failed and 0 were not run" in text
    assert list(found["versions"]) == ["ferrax", "jax", "jaxlib", "flax", "python"]
    assert found["device"]["count"] == jax.device_count()
    for value in itertools.chain(found["versions"].values(), found["device"].values()):
        assert str(value) in text.partition("\n\n")[0]
    for row in found["slopes"]:
        assert f" {row['error']:.3g}         8  {row['detail']}\n" in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("No such file: '/home/ann/run/0'", "No such file: '<path>'"),
        (r"in C:\Users\ann\x.py line 3", "in <path> line 3"),
        ("a / b,\n jit(f)/exp and d/dx \x1b[0m", r"a / b, jit(f)/exp and d/dx \x1b[0m"),
    ],
)
def test_a_message_is_one_line_without_paths(text, shown):
    assert without_paths(text) == shown


@pytest.mark.parametrize("more", [["tanh"], ["--shape", "3"], ["--strict"], ["--jobs", "2"]])
def test_device_goes_with_no_target(more, capsys):
    assert main(["check", "--device", *more]) == 2
    out, error = capsys.readouterr()
    assert not out
    assert error.count("\n") == 1
    assert "--device" in error
