"""The Llama family against a NumPy reference, and loading, saving and streaming on a tiny one."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, normal

import ferrax as fx
from ferrax.models import Llama, LlamaConfig
from ferrax.models.generation import _decoding, with_defaults
from ferrax.models.generation.prompts import token_positions

VOCAB, WIDTH, HIDDEN, HEAD, WINDOW, LENGTH = 11, 16, 24, 4, 3, 16
CONFIG = {
    **{"model_type": "mistral", "vocab_size": VOCAB, "hidden_size": WIDTH, "rope_theta": 50.0},
    **{"intermediate_size": HIDDEN, "num_hidden_layers": 2, "sliding_window": WINDOW},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None},
}
BLOCK = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (2 * HEAD, WIDTH)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (HIDDEN, WIDTH)),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
SHAPES = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in BLOCK.items()}
SHAPES |= {"model.embed_tokens": (VOCAB, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCAB, WIDTH)}
TENSORS = {
    f"{name}.weight": 0.3 * normal(*shape, seed=seed) + (len(shape) == 1)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
PROMPTS = [[1, 2, 3, 4, 5, 6], [0], [9, 9, 1]]


def reference(ids):
    def linear(x, name):
        return x @ TENSORS[f"{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * TENSORS[f"{name}.weight"]

    def turned(x):
        angles = np.arange(n)[:, None, None] * 50.0 ** (-np.arange(0, HEAD, 2) / HEAD)
        z = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    x, n = TENSORS["model.embed_tokens.weight"][ids].astype(float), len(ids)
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(n, -1, HEAD) for p in "qkv")
        weights = np.exp(np.einsum("thd,shd->hts", turned(q), turned(k).repeat(2, 1)) / HEAD**0.5)
        weights *= np.tri(n) - np.tri(n, k=-WINDOW)
        y = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + linear(y.reshape(n, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{p}_proj") for p in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def folder(path, config=(), tensors=TENSORS):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(CONFIG | dict(config)))
    if tensors:
        safetensors.numpy.save_file(tensors, path / "model.safetensors")
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fx.models.load(folder(tmp_path_factory.mktemp("llama")))


@jax.jit
def call(model, ids, real, segments):
    targets = jnp.where(real, ids[::-1], -100)
    return model(ids, real, segments), model.loss(ids, targets, real, segments)


@pytest.mark.slow
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 4))
def test_packed_and_padded_examples_get_the_logits_that_they_get_alone(model, lengths, left):
    ids, stops = np.arange(LENGTH) * 7 % VOCAB, left + np.cumsum(lengths)
    real = (np.arange(LENGTH) >= left) & (np.arange(LENGTH) < stops[-1])
    segments = np.searchsorted(stops, np.arange(LENGTH), "right") % 2  # an id may return
    logits, loss = call(model, ids, real, segments)
    want = np.concatenate([reference(ids[b - n : b]) for n, b in zip(lengths, stops, strict=True)])
    assert_close(np.asarray(logits)[real], want, terms=HIDDEN)
    losses = np.logaddexp.reduce(want, -1) - want[range(len(want)), ids[::-1][real]]
    assert_close(loss, losses.mean(), terms=HIDDEN)


def test_positions_restart_in_each_segment_and_skip_padding():
    real, segments = np.array([0, 1, 1, 1, 0, 1, 1], bool), np.array([5, 5, 5, 2, 2, 2, 5])
    assert jax.jit(token_positions, static_argnums=1)(real, 7, segments)[real].tolist() == [
        0,
        1,
        0,
        1,
        0,
    ]


@pytest.mark.slow
def test_greedy_tokens_are_those_of_full_forward_passes(model, greedy_loop):
    want = [greedy_loop(reference, prompt, 12) for prompt in PROMPTS]
    assert model.generate(PROMPTS, max_new_tokens=12) == want
    assert len({token for new in want for token in new}) > 3


@pytest.mark.slow
def test_a_stream_compiles_once_for_prompts_of_any_short_length(model, greedy_loop, monkeypatch):
    def penalized(ids):
        logits = reference(ids)
        logits[-1, ids] *= np.where(logits[-1, ids] < 0, 1.5, 1 / 1.5)
        return logits

    traces, prefill = [], _decoding.prefill
    monkeypatch.setattr(_decoding, "prefill", lambda *args: traces.append(1) or prefill(*args))
    # With min_p=1, only the likeliest token can be drawn.
    options = {"do_sample": True, "min_p": 1.0, "repetition_penalty": 1.5, "eos_token_id": 4}
    lengths = set()
    for count, prompt in enumerate([*PROMPTS, [8] * 16, [3, 7]], 8):
        new = list(model.stream(prompt, max_new_tokens=count, **options))
        assert new == greedy_loop(penalized, prompt, count, [4])
        lengths.add(len(new) == count)
    assert (len(traces), lengths) == (1, {True, False})


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1], {"num_beams": 2}, "only at its end"),
        ([[1], [2]], {}, "one prompt, not 2"),
        ("Hello", {}, "not text"),
        ([1], {"temprature": 2}, "no option temprature="),
        ([1], {"min_p": 0.5}, "Pass do_sample=True"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must"),
        ([1], {"generation_config": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size=2"),
        ([1], {"generation_config": {"encoder_repetition_penalty": 2}}, "sets encoder_repetition"),
        ([1], {"generation_config": {"encoder_no_repeat_ngram_size": 2}}, "sets encoder_no_repeat"),
        ([1, 2], {"generation_config": {"max_length": 2}}, "max_length of 2"),
    ],
)
def test_a_stream_refuses_bad_arguments_at_once(model, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.stream(prompt, **options)


@pytest.mark.parametrize(
    ("passed", "want"),
    [
        ({}, (True, 0.6, 50, 1)),
        ({"temperature": 2.0, "top_k": 5}, (True, 2.0, 5, 1)),
        ({"do_sample": False}, (False, 1.0, None, 1)),
        ({"num_beams": 3}, (False, 1.0, None, 3)),
    ],
)
def test_arguments_win_over_the_generation_config(passed, want):
    stored = {"do_sample": True, "temperature": 0.6, "typical_p": 1.0, "min_length": 0}
    got = with_defaults(passed, stored)
    assert tuple(map(got.get, ("do_sample", "temperature", "top_k", "num_beams"))) == want


def test_renormalized_logits_are_refused_where_they_change_the_tokens():
    stored = {"renormalize_logits": True, "repetition_penalty": 1.2}
    assert with_defaults({}, stored)["repetition_penalty"] == 1.2
    with pytest.raises(ValueError, match="sets renormalize_logits=True"):
        with_defaults({"num_beams": 2}, stored)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'.*'qwen3'"),
        ({"model_type": ["llama"]}, "model_type="),
        ({"model_type": "llama"}, "sliding_window=3"),
        ({"architectures": ["MistralForTokenClassification"]}, "architectures="),
        ({"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.*type='dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "no low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types="),
        ({"num_key_value_heads": 3}, "3 key heads do not divide 4"),
        ({"hidden_size": "\x1b[2J"}, r"hidden_size='\\x1b"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "'relative_key'"),
        ({"model_type": "roberta", "is_decoder": True}, "is_decoder=True"),
        ({"model_type": "vit", "patch_size": [4]}, r"patch_size=\[4\]"),
    ],
)
def test_a_config_is_refused_by_name_before_any_weights_are_needed(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fx.models.load(folder(tmp_path, change, tensors=None))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "missing: model.layers.2."),
        ({"vocab_size": 2**31 - 1}, {}, r"is \(11, 16\) and should be \(2147483647, 16\)"),
        ({"tie_word_embeddings": True}, {}, "but they differ"),
        ({}, {"model.norm.weight": np.ones(WIDTH, np.int8)}, "int8, and not a float"),
        ({}, {"model.norm.weight": np.full(WIDTH, 1e6)}, "float16 cannot hold"),
    ],
)
def test_weights_that_do_not_fit(config, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fx.models.load(folder(tmp_path, config, TENSORS | tensors), param_dtype=jnp.float16)


def test_bfloat16_weights_go_to_their_devices_and_back_to_a_folder(tmp_path):
    narrow = {name: x.astype(jnp.bfloat16) for name, x in TENSORS.items()}
    source, target = folder(tmp_path / "a", tensors=narrow), folder(tmp_path / "b")
    (source / "tokenizer_config.json").write_text("{}")
    (source / "generation_config.json").write_text('{"eos_token_id": [5, 2], "top_p": 0.5}')
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    model = fx.models.load(source, param_dtype=jnp.bfloat16, sharding=mesh)
    kernel = model.layers.mlp.up_proj.kernel[...]
    assert [x.data.shape for x in kernel.addressable_shards] == [(2, WIDTH, HIDDEN // 2)] * 2

    model.save_pretrained(target, max_shard_bytes=4000)
    files = sorted(target.glob("*.safetensors"))
    saved = {k: x for file in files for k, x in safetensors.numpy.load_file(file).items()}
    assert [file.name for file in files] == [
        f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)
    ]
    assert {k: x.tobytes() for k, x in saved.items()} == {k: x.tobytes() for k, x in narrow.items()}
    assert (target / "tokenizer_config.json").read_text() == "{}"
    again = fx.models.load(target)
    assert (again.eos_token_id, again.generation_config["top_p"]) == ((2, 5), 0.5)


@pytest.mark.slow
def test_a_save_that_fails_or_would_lose_something_changes_no_file(tmp_path, monkeypatch):
    model = fx.models.load(folder(tmp_path))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.norm.scale[...] *= 2
    write, written = safetensors.numpy.save_file, []

    def until_the_disk_is_full(*args):
        if written:
            raise OSError(28, os.strerror(28))
        written.append(write(*args))

    monkeypatch.setattr(safetensors.numpy, "save_file", until_the_disk_is_full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path, max_shard_bytes=4000)
    model.extra = nnx.Param(np.ones(2))
    with pytest.raises(ValueError, match="extra has no name in transformers"):
        model.save_pretrained(tmp_path)
    fx.nn.add_lora(model, targets="q_proj", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="merge_lora"):
        model.save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_dropout_draws_anew_at_each_call_in_training(tmp_path):
    model = fx.models.load(folder(tmp_path, {"attention_dropout": 0.5}), remat=True)
    model.train()
    step = fx.compile(lambda model: model(np.array(PROMPTS[0])))
    assert not np.allclose(step(model), step(model))
    assert model.layers.self_attn.dropout.rngs.count[...].tolist() == [2, 2]


def traced_gradient(layers, remat):
    config = LlamaConfig(8, features=8, mlp_features=512, num_heads=2, num_layers=layers)
    model = nnx.eval_shape(lambda: Llama(config, remat=remat, rngs=nnx.Rngs(0)))
    ids = np.zeros((1, 100), np.int32)
    return jax.jit(jax.grad(lambda model: model.loss(ids, ids))).trace(model).jaxpr


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_layers_and_remat_saves_no_activation():
    shallow, deep, lean = (str(traced_gradient(*x)) for x in ((3, False), (9, False), (9, True)))
    assert shallow.count("dot_general") == deep.count("dot_general")
    assert "f32[9,1,100,512]" in deep
    assert "f32[9,1,100,512]" not in lean
