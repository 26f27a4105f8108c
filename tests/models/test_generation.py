"""The generation loop on a model that is not GPT, and the programs that it compiles to."""

import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.backend import get_default_device
from support import assert_close, normal

import ferrax as fx
from ferrax import nn, ops
from ferrax.kernels import decoding
from ferrax.models import GPT
from ferrax.models.generation import _loop, _search, generate

VOCAB, CONTEXT, WIDTH, WINDOW = 7, 16, 16, 4
PROMPTS = [[1, 2, 3, 4, 5, 6], [0], [3, 3, 1]]
SEARCHES = [_search.Greedy(), _search.BeamSearch(1.0, 2)]


class Block(nn.Module):
    def __init__(self, width, rngs):
        self.norm = nn.RMSNorm(width, rngs=rngs)
        self.attention = nn.MultiHeadAttention(
            4, width, num_kv_heads=2, rope=nn.RoPE(10.0), use_bias=False, rngs=rngs
        )
        self.gate, self.up = (nn.Linear(width, width, rngs=rngs) for _ in range(2))

    def __call__(self, x, **options):
        x = x + self.attention(self.norm(x), **options)
        return x + ops.silu(self.gate(self.norm(x))) * self.up(self.norm(x))


class Windowed(nn.Module):
    """A decoder like Mistral: rotary positions, grouped heads and a sliding window."""

    eos_token_id, dtype = (), None

    def __init__(self, vocab_size, context_length, width, layers, rngs):
        self.vocab_size, self.context_length = vocab_size, context_length
        self.tokens = nn.Embed(vocab_size, width, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(layers))
        self.head = nn.Linear(width, vocab_size, rngs=rngs)

    def hidden(self, ids, **options):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, **options)
        return x

    def __call__(self, ids):
        return self.head(self.hidden(ids, mask=band(ids.shape[-1])))

    def prefill(self, ids, positions, key_mask):
        for block in self.blocks:
            block.attention.init_cache((*ids.shape, self.tokens.features))
        masks = {"mask": band(ids.shape[-1]), "key_mask": key_mask}
        return self.head(self.hidden(ids, input_positions=positions, decode=True, **masks)[:, -1:])

    def decode_step(self, ids, positions, mask):
        recent = mask & (jax.lax.cumsum(mask.astype(int), 3, reverse=True) <= WINDOW)
        return self.head(self.hidden(ids, input_positions=positions, mask=recent, decode=True))


def band(length):
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-WINDOW, dtype=bool)


def abstract(kind, *args, **options):
    return nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))


@pytest.fixture(scope="module")
def model():
    leaves, tree = jax.tree.flatten(abstract(Windowed, VOCAB, CONTEXT, WIDTH, 2))
    weights = [0.3 * normal(*x.shape, seed=i) + (x.ndim == 1) for i, x in enumerate(leaves, 40)]
    return jax.tree.unflatten(tree, weights)


@pytest.fixture(scope="module")
def forward(model):
    call = jax.jit(model.__call__)  # one program: padding on the right changes no earlier logit
    return lambda ids: np.array(call(np.pad(ids, (0, CONTEXT - len(ids)))), float)[: len(ids)]


@pytest.mark.slow
def test_greedy_tokens_are_those_of_full_forward_passes(model, forward, greedy_loop):
    want = [greedy_loop(forward, prompt, 10) for prompt in PROMPTS]
    assert generate(model, PROMPTS, max_new_tokens=10) == want
    assert all(len(set(new)) > 2 for new in want)


@pytest.mark.slow
def test_beams_are_those_of_full_forward_passes(model, forward, beam_loop):
    for stop in range(VOCAB):
        search = _search.BeamSearch(2.0, 3)
        got = generate(model, PROMPTS, max_new_tokens=10, eos_token_id=stop, search=search)
        assert got == [beam_loop(forward, prompt, 10, 3, stop, 2.0) for prompt in PROMPTS]
    assert all(block.attention.cached_key is None for block in model.blocks)


def traced(model, search, batch=1):
    arguments = np.ones((batch, 16), np.int32), np.int32(4), np.zeros(1, np.int32), search, 32
    return _loop.loop.trace(model, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("search", [pytest.param(SEARCHES[0], marks=pytest.mark.slow), SEARCHES[1]])
def test_only_a_program_for_the_cpu_has_barriers(search):
    model = abstract(GPT, VOCAB, context_length=64, features=8, num_heads=2, num_layers=1)
    with jax.default_device(jax.devices("cpu")[0]):
        program = traced(model, search)
    for platform in ("cpu", "cuda", "tpu"):
        text = program.lower(lowering_platforms=(platform,)).as_text()
        assert ("optimization_barrier" in text) == (platform == "cpu")


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_the_steps_over_the_vocabulary(name):
    x, table = normal(2, 3, 4), normal(9, 4)

    def steps(x, table):
        logits = decoding.vocabulary_logits(x, table)
        return logits, decoding.top_k(logits, 5)

    with fx.implementation(name):
        logits, (largest, indices) = jax.jit(steps)(x, table)
    want = x.astype(float) @ table.T
    assert_close((logits, largest), (want, -np.sort(-want)[..., :5]), terms=4)
    np.testing.assert_array_equal(indices, np.argsort(-want)[..., :5])


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU back end's program")
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("kind", [GPT, Windowed])
def test_a_step_copies_no_weight_or_cache_and_sorts_no_vocabulary(kind, search):
    if kind is GPT:
        model = abstract(GPT, 1000, context_length=64, features=128, num_heads=2, num_layers=1)
    else:
        model = abstract(Windowed, 1000, 64, 256, 1)  # its key heads have 128 features in all
    text = traced(model, search).lower().compile().as_text()
    bodies = tuple(f"{name} " for name in re.findall(r"body=(%[\w.-]+)", text))
    body = "\n".join(part for part in text.split("\n\n") if part.startswith(bodies))
    made = re.findall(r"%([\w.-]+) = \w+\[([\d,]+)\]\S* (?!get-tuple-element|bitcast)", body)
    cache = 128 * (16 + 32 * search.beams)
    large = [name for name, shape in made if np.prod(json.loads(f"[{shape}]")) >= cache]
    assert len(large) == 2
    assert all("dynamic-update-slice" in name for name in large)
    assert not re.search(r"000\].* sort\(", text)
    assert not re.search(r"16,1000\]|\[1000,16\]", text)  # logits for the whole prompt


@pytest.mark.slow
@pytest.mark.parametrize("commit", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_generation_runs_on_the_device_of_the_model(commit):
    class Watched(GPT):
        def decode_step(self, *args):
            traced_for.add(get_default_device())
            return super().decode_step(*args)

    def build():
        sizes = {"context_length": CONTEXT, "features": 8, "num_heads": 1, "num_layers": 1}
        return Watched(VOCAB, rngs=nnx.Rngs(0), **sizes)

    traced_for, (_, home, elsewhere, _) = set(), jax.devices("cpu")
    options = {"max_new_tokens": 4, "do_sample": True, "eos_token_id": []}
    (want,) = build().generate([[1, 2]], seed=3, **options)
    with jax.default_device(home):
        model = build()
    if commit:
        nnx.update(model, jax.device_put(nnx.state(model), home))
    traced_for.clear()
    prompt, seed = jax.device_put((np.array([1, 2]), jax.random.key(3)), elsewhere)
    assert model.generate(prompt[None], seed=seed, **options) == [want]
    streamed = [
        (token, get_default_device()) for token in model.stream(prompt, seed=seed, **options)
    ]
    assert streamed == [(token, jax.devices()[0]) for token in want]
    assert traced_for == {home}
