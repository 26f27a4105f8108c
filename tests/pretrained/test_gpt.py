"""GPT against transformers, on published checkpoints and on folders that it writes."""

import numpy as np
import pytest
import torch
import transformers
from support import normal

import ferrax as fx
from ferrax.models import GPT

NAMES = ["distilbert/distilgpt2", "openai-community/gpt2"]
TEXTS = ["The cat sat on the mat, and then it", "Hello", "In 1969, the first"]
FULL_STOP = 13


@pytest.fixture(scope="module", params=NAMES)
def pair(request):
    theirs = transformers.GPT2LMHeadModel.from_pretrained(request.param)
    return GPT.from_pretrained(request.param), theirs.eval()


@pytest.fixture(scope="module")
def prompts():
    return transformers.AutoTokenizer.from_pretrained(NAMES[0])(TEXTS)["input_ids"]


def padded(prompts):
    longest = max(map(len, prompts))
    ids = np.array([[-1] * (longest - len(p)) + p for p in prompts])
    return np.maximum(ids, 0), ids >= 0


def assert_as_accurate(ours, theirs, exact, name):
    """Both round the same sums in another order, so ours may lose 2 bits more, and no more."""
    ours, theirs = (np.linalg.norm(np.asarray(x) - exact) for x in (ours, theirs))
    print(f"{name}: {ours / np.linalg.norm(exact):.1e} off, {ours / theirs:.2f} of theirs")
    assert ours <= 4 * theirs, name


def torch_pass(model, ids, real, labels):
    ids, real, labels = map(torch.tensor, (ids, real, labels))
    positions = (real.cumsum(-1) - 1).clamp(min=0)
    logits = model(ids, attention_mask=real.long(), position_ids=positions).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    names, params = zip(*model.transformer.named_parameters(), strict=True)
    grads = dict(zip(names, torch.autograd.grad(loss, params), strict=True))
    return {name: x.detach().numpy() for name, x in (grads | {"logits": logits[real]}).items()}


def in_their_layout(grads):
    found = {
        "wte.weight": grads["tokens"]["embedding"][...],
        "wpe.weight": grads["positions"]["embedding"][...],
    }
    layers = {"ln_f": [grads["norm"]]}
    for i, block in grads["blocks"].items():
        layers[f"h.{i}.attn.c_attn"] = [block["attention"][x] for x in ("query", "key", "value")]
        layers[f"h.{i}.attn.c_proj"] = [block["attention"]["out"]]
        layers[f"h.{i}.ln_1"], layers[f"h.{i}.ln_2"] = (
            [block["attention_norm"]],
            [block["mlp_norm"]],
        )
        layers[f"h.{i}.mlp.c_fc"] = [block["mlp_in"]]
        layers[f"h.{i}.mlp.c_proj"] = [block["mlp_out"]]
    for name, parts in layers.items():
        for kind, own in {"weight": "scale" if "ln_" in name else "kernel", "bias": "bias"}.items():
            arrays = [np.asarray(part[own][...]) for part in parts]
            found[f"{name}.{kind}"] = np.stack(arrays, 1 if own == "kernel" else 0)
    return found


@pytest.mark.exhaustive
def test_logits_and_parameter_gradients(pair, prompts):
    ours, theirs = pair
    ids, real = padded(prompts)
    labels = np.where(real, np.roll(ids, -1, 1), -100)

    def loss(model):
        logits = model(ids, real)
        return fx.losses.cross_entropy(logits, labels, ignore_index=-100), logits

    grads, logits = fx.compile(fx.grad(loss, has_aux=True))(ours)
    got = in_their_layout(grads) | {"logits": np.asarray(logits)[real]}
    single = torch_pass(theirs, ids, real, labels)
    exact = torch_pass(theirs.double(), ids, real, labels)
    theirs.float()  # exactly as it was
    assert got.keys() == exact.keys()
    for name, x in exact.items():
        assert_as_accurate(np.reshape(got[name], x.shape), single[name], x, name)


def their_tokens(model, prompts, stop, **options):
    ids, real = map(torch.tensor, padded(prompts))
    rows = model.generate(
        ids, attention_mask=real.long(), eos_token_id=stop, pad_token_id=stop, **options
    )
    rows = rows[:, ids.shape[1] :].tolist()
    return [row[: row.index(stop) + 1] if stop in row else row for row in rows]


def assert_the_same_tokens(pair, prompts, *searches):
    ours, theirs = pair
    found = []
    for stop, penalty in searches:
        options = {"max_new_tokens": 12, "num_beams": 3 if penalty else 1, **penalty}
        found.append(ours.generate(prompts, eos_token_id=stop, **options))
        assert found[-1] == their_tokens(theirs, prompts, stop, **options)
    assert found[0] != found[1]


@pytest.mark.exhaustive
def test_greedy_tokens_from_prompts_of_unequal_length(pair, prompts):
    assert_the_same_tokens(pair, prompts, (50256, {}), (FULL_STOP, {}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("pair", NAMES[:1], indirect=True)
def test_beam_search(pair, prompts):
    assert_the_same_tokens(pair, prompts, *((FULL_STOP, {"length_penalty": p}) for p in (0.0, 2.0)))


@pytest.mark.parametrize(
    ("prefixed", "options"),
    [
        (False, {"activation_function": "gelu", "n_inner": 24, "scale_attn_weights": False}),
        (True, {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_a_folder_that_transformers_wrote(tmp_path, prefixed, options):
    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_head": 2, "n_layer": 2}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options)).eval()
    for seed, param in enumerate(theirs.parameters()):
        param.data = torch.tensor(0.4 * normal(*param.shape, seed=seed))
    (theirs if prefixed else theirs.transformer).save_pretrained(tmp_path)
    ids = np.arange(32).reshape(2, 16)
    with torch.no_grad():
        single = theirs(torch.tensor(ids)).logits.numpy()
        exact = theirs.double()(torch.tensor(ids)).logits.numpy()
    assert_as_accurate(fx.compile(GPT.from_pretrained(tmp_path))(ids), single, exact, "logits")
