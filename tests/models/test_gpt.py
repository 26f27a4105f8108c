"""GPT against GPT-2 written in NumPy, which also generates by plain loops without a cache."""

import functools
import itertools
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import assert_close, normal

import ferrax as fx
from ferrax.models import GPT
from ferrax.models.generation import _decoding

VOCAB, CONTEXT, WIDTH, HEADS = 6, 24, 8, 2
CONFIG = {
    **{"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": CONTEXT, "n_embd": WIDTH},
    **{"n_head": HEADS, "n_layer": 2, "tie_word_embeddings": False},
}
PROMPTS = [[1, 2, 3, 4, 5], [0], [3, 3, 1]]


def checkpoint(config=CONFIG):
    hidden = config.get("n_inner", 4 * WIDTH)
    shapes = {"ln_f": (WIDTH,)}
    for i in range(config["n_layer"]):
        shapes |= {f"h.{i}.ln_1": (WIDTH,), f"h.{i}.ln_2": (WIDTH,)}
        shapes |= {f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH), f"h.{i}.attn.c_proj": (WIDTH, WIDTH)}
        shapes |= {f"h.{i}.mlp.c_fc": (WIDTH, hidden), f"h.{i}.mlp.c_proj": (hidden, WIDTH)}
    tensors = {"wte.weight": normal(VOCAB, WIDTH), "wpe.weight": normal(CONTEXT, WIDTH)}
    for seed, (name, shape) in enumerate(shapes.items()):
        tensors[f"{name}.weight"] = 0.4 * normal(*shape, seed=seed) + (len(shape) == 1)
        tensors[f"{name}.bias"] = 0.1 * normal(shape[-1], seed=100 + seed)
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = 0.4 * normal(VOCAB, WIDTH, seed=1)
    return tensors


TENSORS = checkpoint()


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def reference(ids, config=CONFIG, tensors=TENSORS):
    def linear(x, name):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(x, name):
        spread = np.sqrt(x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5))
        centred = x - x.mean(-1, keepdims=True)
        return centred / spread * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][ids].astype(float) + tensors["wpe.weight"][: len(ids)]
    for i in range(config["n_layer"]):
        qkv = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        q, k, v = qkv.reshape(len(ids), 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = q @ k.mT / (np.sqrt(q.shape[-1]) if config.get("scale_attn_weights", 1) else 1)
        scores /= i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        weights = np.exp(log_softmax(np.where(np.tri(len(ids)), scores, -np.inf)))
        x = x + linear((weights @ v).swapaxes(0, 1).reshape(x.shape), f"h.{i}.attn.c_proj")
        h = linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
        gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        h = np.maximum(h, 0) if config.get("activation_function") == "relu" else gelu
        x = x + linear(h, f"h.{i}.mlp.c_proj")
    return norm(x, "ln_f") @ tensors.get("lm_head.weight", tensors["wte.weight"]).T


def load(folder, config=CONFIG, tensors=TENSORS, **options):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return GPT.from_pretrained(folder, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def greedy(greedy_loop):
    return functools.partial(greedy_loop, reference)


call = fx.compile(lambda model, *args: model(*args))


@pytest.mark.slow
def test_logits_with_padding_on_either_side(model):
    ids = np.array([[1, 2, 3, 4, 5], [-100, -100, 3, 3, 1], [0, 2, 99, 99, 99]])
    real = (ids >= 0) & (ids < VOCAB)
    for logits, row, keep in zip(np.asarray(call(model, ids, real)), ids, real, strict=True):
        assert_close(logits[keep], reference(row[keep]), terms=WIDTH)
        assert np.isfinite(logits).all()


@pytest.mark.slow
def test_the_configuration_is_followed(tmp_path):
    config = CONFIG | {
        **{"n_inner": 5, "activation_function": "relu", "layer_norm_epsilon": 0.1},
        **{"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        **{"tie_word_embeddings": True, "eos_token_id": [2, 50256]},
        **{"embd_pdrop": 0.5, "attn_pdrop": 0.25, "resid_pdrop": 0},
    }
    tensors = checkpoint(config)
    stored = {f"transformer.{name}": x for name, x in tensors.items()}
    stored["transformer.h.0.attn.bias"] = np.tri(CONTEXT)
    model = load(tmp_path, config, stored)
    ids = np.array(PROMPTS[0])
    assert_close(call(model, ids), reference(ids, config, tensors), terms=WIDTH)
    block = model.blocks[1]
    assert (model.dropout.rate, block.attention.dropout_rate, block.dropout.rate) == (0.5, 0.25, 0)
    assert (model.head, model.eos_token_id) == (None, (2,))
    model.train()
    assert not np.array_equal(model.dropout(jnp.ones(64)), model.dropout(jnp.ones(64)))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "llama"}, {}, "model_type='llama'"),
        ({"architectures": ["GPT2DoubleHeadsModel"]}, {}, "GPT2DoubleHeadsModel"),
        ({"add_cross_attention": True}, {}, "add_cross_attention=True"),
        ({"is_causal": False}, {}, "is_causal=False"),
        ({"activation_function": "mish"}, {}, "activation_function='mish'"),
        ({"n_layer": "2"}, {}, "n_layer='2'"),
        ({"n_layer": 10**9}, {}, "over the limit of 1024"),
        ({"n_inner": 0}, {}, "n_inner=0"),
        ({"layer_norm_epsilon": -1}, {}, "layer_norm_epsilon=-1"),
        ({"scale_attn_weights": "false"}, {}, "scale_attn_weights='false'"),
        ({"eos_token_id": "</s>"}, {}, "eos_token_id='</s>'"),
        ({"architectures": 5}, {}, "architectures=5"),
        ({}, {"ln_f.bias": np.full(8, 1e300)}, "float32 cannot hold"),
        ({"n_layer": 3}, {}, "missing: h.2.ln_1.weight"),
        ({"n_layer": 1}, {}, "extra: h.1"),
        ({"tie_word_embeddings": True}, {}, "but they differ"),
        ({}, {"h.0.attn.c_attn.weight": normal(24, 8)}, r"is \(24, 8\) and should be \(8, 24\)"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused(tmp_path, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, CONFIG | config, TENSORS | tensors)


ids = st.integers(0, VOCAB - 1)


@pytest.mark.slow
@given(st.lists(st.lists(ids, min_size=1, max_size=8), min_size=3, max_size=3), ids, st.data())
def test_greedy_is_a_plain_loop(model, greedy, prompts, stop, data):
    count = data.draw(st.integers(1, 16))
    got = model.generate(prompts, max_new_tokens=count, eos_token_id=stop)
    assert got == [greedy(prompt, count, [stop]) for prompt in prompts]


@pytest.mark.slow
def test_a_model_in_training_fills_its_context_from_a_masked_array_and_is_unchanged(model, greedy):
    training, count = nnx.clone(model), CONTEXT - 5
    training.train()
    before = jax.tree.leaves(nnx.state(training))
    ids = np.array([[1, 2, 3, 4, 5, -1], [-1, -1, -1, -1, -1, 0], [-1, 3, 3, 1, -1, -1]])
    got = training.generate(jnp.asarray(ids), ids >= 0, max_new_tokens=count)
    assert got == [greedy(prompt, count) for prompt in PROMPTS]
    assert list(map(id, before)) == list(map(id, jax.tree.leaves(nnx.state(training))))
    assert (training.dropout.rate, training.dropout.deterministic) == (0.1, False)


def chances(prompt, temperature, top_k, top_p):
    p = np.exp(log_softmax(reference(prompt)[-1] / temperature))
    order = np.argsort(-p)[:top_k]
    before = (np.cumsum(p[order]) - p[order]) / p[order].sum()
    p = np.where(np.isin(np.arange(VOCAB), order[before < top_p]), p, 0)
    return p / p.sum()


@pytest.mark.slow
def test_samples_have_the_right_distribution_from_one_program(model, monkeypatch):
    draws, traces = 2000, mock.Mock(wraps=_decoding.prefill)
    monkeypatch.setattr(_decoding, "prefill", traces)

    def sample(prompt, seed, *settings):
        options = dict(zip(("temperature", "top_k", "top_p"), settings, strict=True))
        return model.generate(
            [prompt] * draws, max_new_tokens=2, do_sample=True, seed=seed, **options
        )

    cases = [([1], 0.5, 99, 0.999), ([2, 4], 2.0, 3, 0.999), ([0] * 9, 1.5, 5, 0.6)]
    for seed, (prompt, *settings) in enumerate([*cases, ([5], 1e-60, 6, 0.9)]):
        counts = np.zeros((VOCAB, VOCAB))
        np.add.at(counts, tuple(np.transpose(sample(prompt, seed, *settings))), 1)
        second = [chances([*prompt, token], *settings) for token in range(VOCAB)]
        p = chances(prompt, *settings)[:, None] * second
        assert (np.abs(counts - draws * p) <= 5 * np.sqrt(draws * p * (1 - p))).all()
    seeds = 7, jax.random.key(7), jax.random.PRNGKey(7), 8
    first, again, legacy, other = (sample([1], s, 1.0, 6, 0.9) for s in seeds)
    assert first == again == legacy != other
    assert traces.call_count == 1


@pytest.mark.slow
@given(ids, st.sampled_from([-1.0, 0.0, 1.0, 2.5]), st.integers(1, 12))
def test_beam_search_is_a_plain_loop(model, beam_loop, stop, penalty, count):
    got = model.generate(
        PROMPTS, max_new_tokens=count, num_beams=3, eos_token_id=stop, length_penalty=penalty
    )
    assert got == [beam_loop(reference, prompt, count, 3, stop, penalty) for prompt in PROMPTS]


@pytest.mark.slow
def test_enough_beams_find_the_best_of_all_sequences(model):
    stops, found = (0, 4), set()

    def score(prompt, new, penalty):
        steps = log_softmax(reference([*prompt, *new]))[len(prompt) - 1 : -1]
        return steps[range(len(new)), new].sum() / len(new) ** penalty

    every = [
        list(new)
        for length in (1, 2, 3)
        for new in itertools.product(range(VOCAB), repeat=length)
        if not set(new[:-1]) & set(stops) and (length == 3 or new[-1] in stops)
    ]
    for penalty in (0.0, 2.0):
        got = model.generate(
            PROMPTS, max_new_tokens=3, num_beams=30, eos_token_id=stops, length_penalty=penalty
        )
        assert got == [max(every, key=lambda new: score(p, new, penalty)) for p in PROMPTS]
        found.add(str(got))
    assert len(found) == 2


def test_the_loop_ends_early_and_reports_logits_that_are_not_finite(model, greedy):
    broken = nnx.clone(model)
    broken.positions.embedding[...] = broken.positions.embedding[...].at[4:].set(np.nan)
    prompts, first = [[3, 3, 1]] * 3, greedy([3, 3, 1], 1)
    assert broken.generate(prompts, max_new_tokens=9, eos_token_id=first) == [first] * 3
    unused = min(set(range(VOCAB)) - set(greedy(prompts[0], 3)))
    with pytest.raises(FloatingPointError, match="not finite"):
        broken.generate(prompts, max_new_tokens=9, eos_token_id=unused)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one prompt"),
        ([[1], []], {}, ValueError, "Prompt 1 is empty"),
        ([[1]], {"attention_mask": [[0]]}, ValueError, "Prompt 0 is empty"),
        ([[1]], {"attention_mask": [[1, 1]]}, ValueError, r"shape \(2,\)"),
        ([[1]], {"attention_mask": [[-np.inf]]}, ValueError, "only 1 or True"),
        ([1, 2], {}, ValueError, r"pass \[ids\]"),
        (["Hello"], {}, TypeError, "not text"),
        ([[1.0]], {}, TypeError, "integer token ids"),
        ([[1], [6]], {}, ValueError, "Prompt 1 holds the id 6"),
        ([[-1]], {}, ValueError, "the id -1"),
        ([[1] * 25], {}, ValueError, "context length of 24. Shorten it, to"),
        ([[1] * 5], {}, ValueError, "max_new_tokens=19 or fewer"),
        ([[1]], {"max_new_tokens": 0}, ValueError, "max_new_tokens must"),
        ([[1]], {"eos_token_id": 6}, ValueError, "eos_token_id holds"),
        ([[1]], {"temperature": 0.5}, ValueError, "Pass do_sample=True"),
        ([[1]], {"do_sample": True, "temperature": 0}, ValueError, "temperature must"),
        ([[1]], {"do_sample": True, "top_k": 0}, ValueError, "top_k must"),
        ([[1]], {"do_sample": True, "top_p": np.nan}, ValueError, "top_p must"),
        ([[1]], {"do_sample": True, "seed": None}, TypeError, "seed must"),
        ([[1]], {"do_sample": True, "seed": 2**32}, ValueError, "seed must"),
        ([[1]], {"max_new_tokens": np.uint8(255)}, ValueError, "context length of 24"),
        ({"input_ids": [[1]]}, {}, TypeError, "not its whole result"),
        ([[1]], {"do_sample": True, "num_beams": 2}, ValueError, "not both"),
        ([[1]], {"length_penalty": 2}, ValueError, "applies to beam search"),
        ([[1]], {"num_beams": 2, "length_penalty": np.inf}, ValueError, "length_penalty must"),
    ],
)
def test_bad_arguments_of_generate(model, prompts, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompts, **options)


def test_bad_inputs(model, tmp_path):
    for dtype in ("auto", jnp.int32):
        with pytest.raises(TypeError, match="dtype must be None or a float"):
            load(tmp_path, dtype=dtype)
    with pytest.raises(TypeError, match="not text"):
        model(["Hello"])
    with pytest.raises(ValueError, match="25 tokens, but the context length is 24"):
        model(np.ones((1, 25), int))
    with pytest.raises(ValueError, match="id 6 is out of range"):
        model(np.array([[6]]))
    with pytest.raises(ValueError, match="attention_mask has shape"):
        model(np.ones((2, 3), int), np.ones(3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_fit_teaches_it_to_count(dtype):
    rows = (np.arange(64)[:, None] + np.arange(9)) % VOCAB
    sizes = {"context_length": 8, "features": 16, "num_heads": 2, "num_layers": 1}
    model = GPT(VOCAB, **sizes, dropout=0.05, eos_token_id=4, dtype=dtype, rngs=nnx.Rngs(0))
    data = rows[:, :-1], rows[:, 1:]
    fx.fit(model, data, loss=fx.losses.cross_entropy, optimizer=optax.adam(0.02), epochs=60)
    assert model.generate([[4], [0, 1, 2]], max_new_tokens=4) == [[5, 0, 1, 2], [3, 4]]
    assert model.tokens.embedding.dtype == jnp.float32
