"""Choosing settings that fit. tests/target has XLA's counts for a GPU."""

import argparse
import dataclasses
import json
import math
import os
import re
import types

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrax.cli import main, planning
from ferrax.cli._output import BadInput
from ferrax.cli.planning import Job, Machine, Settings
from ferrax.cli.planning._job import Need

pytestmark = pytest.mark.same_on_any_jax
GIB = 2**30
LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "num_hidden_layers": 32}
LLAMA |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"max_position_embeddings": 2**17}


class Linear(Job):
    """Its memory is known. The estimate is half of it."""

    def count(self, settings, machine):
        tokens = settings.rows * self.length
        temporary = {False: 4096, True: 512, "offload": 256}[settings.remat] * 1024 * tokens
        offloaded = 2**18 * tokens * (settings.remat == "offload")
        return Need((6 if settings.quantize else 15) * GIB, temporary + 2**28, offloaded, GIB, True)

    def estimate(self, settings):
        need = self.count(settings, None)
        return need._replace(temporary=need.temporary // 2, is_counted=False)


def gpu(gib, host=64, devices=1):
    return Machine("GPU", "gpu", 8, gib * GIB, host * GIB, int(0.85 * host) * GIB, devices)


def allowed(machine, most=1, stored=(), config=LLAMA, **given):
    args = argparse.Namespace(**dict.fromkeys(["quantize", "remat", "offload", "full"]) | given)
    source = types.SimpleNamespace(config=config, name="'m'")
    return planning.allowed(args, source, machine, most, dict(stored))


def chosen(machine, length, most=1, **given):
    job = Linear("m", None, "bfloat16", 8, 16.0, None, length, most)
    return planning.choose([(job, allowed(machine, most, **given))], machine, exact=False)


@pytest.mark.parametrize(
    ("gib", "length", "most", "want"),
    [
        (80, 512, 4, (None, False, 4)),
        (20, 512, 4, (None, False, 2)),
        (17, 2048, 1, (None, True, 1)),  # 4 bits would fit with no recomputation
        (20, 16384, 1, (None, "offload", 1)),
        (15, 2048, 1, ("nf4", False, 1)),
        (13, 2048, 1, ("nf4", True, 1)),
        (13, 16384, 1, ("nf4", "offload", 1)),
    ],
)
def test_it_takes_the_fastest_that_fits_and_quantizes_last(gib, length, most, want):
    assert chosen(gpu(gib), length, most).settings == want


@given(st.floats(5, 40), st.integers(2, 40), st.integers(2, 200_000))
def test_what_it_chooses_or_advises_fits(gib, host, length):
    machine = gpu(gib, host)
    try:
        settings = chosen(machine, length).settings
    except BadInput as error:
        if not (advice := re.search(r"--max-length (\d+)", str(error))):
            assert gib < 6.5 or host < 3
            return
        settings = chosen(machine, length := int(advice[1])).settings
    need = Linear("m", None, "bfloat16", 8, 16.0, None, length, 1).count(settings, machine)
    assert need.device <= machine.memory
    assert need.offloaded + need.spare <= machine.host


def test_a_refusal_says_by_how_much_and_what_would_fit():
    with pytest.raises(BadInput, match=r"2\.8 GiB more than GPU .* --quantize nf4; .* NVIDIA L4"):
        chosen(gpu(13), 2048, quantize="none")
    with pytest.raises(BadInput, match=r"more than the host .*12288; or a host with more memory"):
        chosen(gpu(13, host=4), 16384, offload=True)


def test_a_resumed_run_keeps_its_weights_and_batches():
    assert {x[::2] for x in allowed(gpu(80), 4, {"quantize": "nf4", "rows": 2})} == {("nf4", 2)}
    assert {x[::2] for x in allowed(gpu(80), 4, {"quantize": "none"})} == {(None, 4)}
    with pytest.raises(BadInput, match="which 4 devices cannot share"):
        allowed(gpu(80, devices=4), 4, {"quantize": "none", "rows": 2})


def test_options_and_the_model_narrow_the_choice():
    assert allowed(gpu(80), remat=False, quantize="none") == [Settings(None, False, 1)]
    assert {x.remat for x in allowed(gpu(80), remat=True)} == {True, "offload"}
    assert {x.remat for x in allowed(gpu(80), config={"model_type": "gpt2"})} == {False, True}
    stored = LLAMA | {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    assert {x.quantize for x in allowed(gpu(80), config=stored)} == {"nf4"}
    with pytest.raises(BadInput, match="is stored quantized"):
        allowed(gpu(80), config=stored, quantize="none")
    assert {x.quantize for x in allowed(gpu(80), full=True)} == {None}
    with pytest.raises(BadInput, match="4 bits cannot be trained"):
        allowed(gpu(80), config=stored, full=True)
    with pytest.raises(BadInput, match="Leave out --no-remat"):
        allowed(gpu(80), remat=False, offload=True)
    with pytest.raises(BadInput, match="Leave out --offload"):
        allowed(gpu(80), config={"model_type": "gpt2"}, offload=True)


@given(st.integers(2, 4096), st.integers(1, 10**7), st.none() | st.integers(1, 100))
def test_an_update_is_whole_parts_of_a_bounded_size(length, tokens, batch_size):
    rows = planning.rows_of_an_update(machine := gpu(80, devices=4), length, batch_size, tokens)
    most = Job("m", None, "bfloat16", 8, 16.0, None, length, rows).most_at_a_time(machine)
    assert rows % most == 0
    assert most == 1 or most * length <= 2048
    if batch_size:
        assert batch_size <= 4 * rows < batch_size + 4


def test_pinned_memory_doubles_up_to_the_pool():
    machine = dataclasses.replace(gpu(13), pool=9 * GIB)
    assert [machine.pinned(int(x * GIB)) / GIB for x in (0, 2, 2.5, 8.1)] == [0, 2, 4, 9]


@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.5", "float16"), ("8.9", "bfloat16"), ("gfx90a", "float32")]
)
@pytest.mark.parametrize(
    "share", [None, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"]
)
def test_jax_starts_with_the_whole_gpu_unless_a_share_is_set(capability, dtype, share, monkeypatch):
    def devices():
        (fraction,) = (float(x) for name, x in os.environ.items() if "MEM_FRACTION" in name)
        stats = {"bytes_limit": fraction * 100, "bytes_in_use": 1}
        fields = {"platform": "gpu", "device_kind": "G", "compute_capability": capability}
        return [types.SimpleNamespace(**fields, memory_stats=lambda: stats)]

    monkeypatch.setattr(jax, "devices", devices)
    if share:
        monkeypatch.setenv(share, "0.5")
    before = dict(os.environ)
    machine = Machine.at_hand()
    assert math.isclose(machine.memory, 0.96 * (50 if share else 95) - 1)
    assert (machine.dtype, dict(os.environ)) == (dtype, before)


def test_plan_needs_only_config_json_and_says_when_it_estimates(tmp_path, capsys, monkeypatch):
    def no_plugin(*_):
        raise ImportError("No plugin.")

    monkeypatch.setattr("ferrax.graph.inspect._target._devices", no_plugin)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert main(["plan", str(tmp_path), "--gpu", "T4", "--max-length", "30000", "--json"]) == 0
    printed, shown = capsys.readouterr()
    want = {"quantize": "nf4", "remat": "offload", "dtype": "float16", "counted": False}
    want["parameters"] = 8_030_261_248 + 20_971_520  # as Meta and PEFT give them
    assert json.loads(printed).items() >= want.items()
    assert re.search(r"quantized to 4 bits.*estimated.*No plugin", shown, re.DOTALL)
    for options, cause in {
        "--gpu=v5e": "no GPU",
        "--gpu=x": "t4",
        "--host-memory=8": "--gpu",
    }.items():
        assert main(["plan", str(tmp_path), options]) == 2
        assert cause in capsys.readouterr().err
