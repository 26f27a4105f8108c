"""Each family against transformers: tiny checkpoints that it writes, and published ones."""

import contextlib
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from pretrained_support import AllFloat64, assert_as_accurate, their_tokens
from support import assert_close, normal

import ferrax as fx
from ferrax.models.pretrained import tensors

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 40, "num_attention_heads": 4, "max_position_embeddings": 64}
DECODER = {**TEXT, "num_key_value_heads": 2}
IMAGE = {**SIZES, "num_attention_heads": 2, "image_size": [8, 12], "patch_size": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.5, **STRETCHED}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
CAUSAL, CLASSIFIER = "ForCausalLM", "ForSequenceClassification"
VARIANTS = {
    "llama 3": ("Llama", CAUSAL, {"head_dim": 16, "rope_parameters": LLAMA3 | STRETCHED}),
    "llama with biases": (
        *("Llama", CAUSAL),
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 3}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("Mistral", CAUSAL, {"sliding_window": 4}),
    "qwen2": ("Qwen2", CAUSAL, SLIDING),
    "qwen3": ("Qwen3", CAUSAL, {"head_dim": 16, "rope_parameters": YARN}),
    "gpt2": ("GPT2", "LMHeadModel", {**TEXT, "n_inner": 24, "bos_token_id": 1, "eos_token_id": 1}),
    "bert": ("Bert", CLASSIFIER, {**TEXT, "num_labels": 3}),
    "roberta": ("Roberta", CLASSIFIER, {**TEXT, "hidden_act": "gelu_new"}),
    "distilbert": ("DistilBert", CLASSIFIER, {**TEXT, "hidden_dim": 24, "activation": "relu"}),
    "bert alone": ("Bert", "Model", TEXT),
    "vit": ("ViT", "ForImageClassification", {**IMAGE, "qkv_bias": False}),
    "vit alone": ("ViT", "Model", IMAGE),
}
# These compile the longest, and differ from another variant in little but a table of names.
HEAVY = {"llama 3", "mistral", "qwen2", "gpt2", "distilbert", "bert alone", "vit alone"}
IDS = np.random.default_rng(0).integers(40, size=(2, 12))
IDS[0, :3] = 3, 0, 1  # the padding tokens, whose embeddings get no gradient
REAL = np.arange(12) < np.array([[12], [7]])


def written(variant, folder, task=None):
    family, own, options = VARIANTS[variant]
    config = getattr(transformers, f"{family}Config")(
        **(DECODER if own == CAUSAL else {}), **options
    )
    model = getattr(transformers, family + (task or own))(config).eval()
    for seed, (name, param) in enumerate(model.named_parameters()):
        is_scale = param.ndim == 1 and name.endswith("weight")
        param.data = torch.tensor(0.3 * normal(*param.shape, seed=seed) + is_scale)
    model.save_pretrained(folder, max_shard_size="8KB")
    return model


def inputs_for(model, pairs=1):
    if isinstance(model, fx.models.ViT):
        return {"images": normal(2 * pairs, *model.image_size, 3)}
    ids, real = np.concatenate([(IDS + i) % 40 for i in range(pairs)]), np.tile(REAL, (pairs, 1))
    inputs = {"token_ids": ids, "attention_mask": real}
    if isinstance(model, fx.models.Bert):
        inputs["token_ids"] = np.where(real, ids, model.config.pad_token_id)
        if model.token_types is not None:
            inputs["token_type_ids"] = ids % model.config.num_token_types
    return inputs


def their_output(model, inputs):
    with AllFloat64() if model.dtype == torch.float64 else contextlib.nullcontext():
        return their_call(model, inputs)


def their_call(model, inputs):
    given = {name: torch.tensor(x) for name, x in inputs.items()}
    if "images" in given:
        result = model(given["images"].permute(0, 3, 1, 2).to(model.dtype))
        return result.logits if "logits" in result else result.last_hidden_state[:, 0]
    real = given["attention_mask"].bool()
    result = model(given.pop("token_ids"), **given | {"attention_mask": real.long()})
    if "logits" in result:
        return result.logits[real] if result.logits.ndim == 3 else result.logits
    return (result.last_hidden_state * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def our_output(model, inputs):
    y = model(**inputs)
    return y[inputs["attention_mask"] != 0] if y.ndim == 3 else y


def their_pass(model, inputs):
    """The output, and the gradient of a random projection of it for each weight."""
    y = their_output(model, inputs)
    names, params = zip(*model.named_parameters(), strict=True)
    g = torch.tensor(normal(*y.shape)).to(y.dtype)
    grads = torch.autograd.grad(y, params, g, materialize_grads=True)
    return y.detach().numpy(), {name: x.numpy() for name, x in zip(names, grads, strict=True)}


def assert_outputs_and_gradients_match(ours, theirs, inputs):
    def projected(model, g):
        y = our_output(model, inputs)
        return (y * g).sum(), y

    single, exact = their_pass(theirs, inputs), their_pass(theirs.double(), inputs)
    grads, y = fx.compile(fx.grad(projected, has_aux=True))(ours, normal(*exact[0].shape))
    terms = ours.config.mlp_features if hasattr(ours, "config") else 1
    assert_as_accurate(y, single[0], exact[0], "output", terms=terms)
    graph, _, rest = nnx.split(ours, nnx.Param, ...)
    table = tensors.table(nnx.merge(graph, grads, rest), ours.pretrained_names())
    assert len(table) == len(exact[1])
    typical = np.median([np.linalg.norm(x) for x in exact[1].values()])
    for name, x in exact[1].items():
        stored = name
        if isinstance(ours, fx.models.ViT):  # whose modules and files have different names
            stored = fx.models.pretrained.vit.renamed(name, ours.head is not None)
        assert_as_accurate(
            table[stored].joined(np.asarray), single[1][name], x, name, typical, terms
        )


def variants(names=VARIANTS, heavy=HEAVY):
    marked = [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in heavy)) for x in names]
    return pytest.mark.parametrize("variant", marked)


@variants()
def test_outputs_and_gradients(variant, tmp_path):
    """In a batch of two, a few roundings decide each error, and their ratio depends on the CPU."""
    theirs = written(variant, tmp_path)
    ours = fx.models.load(tmp_path, remat=variant in ("qwen3", "roberta"))
    assert_outputs_and_gradients_match(ours, theirs, inputs_for(ours, pairs=8))


@variants(sorted(HEAVY), heavy=())
def test_outputs(variant, tmp_path):
    theirs, ours = written(variant, tmp_path), fx.models.load(tmp_path)
    inputs = inputs_for(ours)
    single, exact = (
        their_output(theirs.to(x), inputs).detach() for x in (torch.float, torch.double)
    )
    got = jax.jit(lambda model: our_output(model, inputs))(ours)
    assert_as_accurate(got, single.numpy(), exact.numpy(), variant)


@pytest.mark.parametrize("origin", [True, False])
@variants(heavy=())
def test_transformers_loads_what_was_saved(variant, origin, tmp_path):
    theirs, ours = written(variant, tmp_path / "a"), fx.models.load(tmp_path / "a")
    inputs = inputs_for(ours)
    if not origin:  # as if it had been built by hand
        ours.origin = None
        if variant in ("llama 3", "qwen3"):
            with pytest.raises(ValueError, match="No class of transformers has the settings"):
                ours.save_pretrained(tmp_path / "b")
            return
    ours.save_pretrained(tmp_path / "b", max_shard_bytes=10**9 if origin else 4000)
    (name,) = json.loads((tmp_path / "b/config.json").read_text())["architectures"]
    again, report = getattr(transformers, name).from_pretrained(
        tmp_path / "b", output_loading_info=True
    )
    assert not any(report.values())
    assert type(again) is type(theirs)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(their_output(again, inputs), their_output(theirs, inputs))


@pytest.mark.parametrize(
    ("variant", "task"),
    [
        ("bert", "ForPreTraining"),
        ("bert", "ForMaskedLM"),
        ("roberta", "Model"),
        ("bert", None),
        ("distilbert", "ForMaskedLM"),
        ("roberta", "ForTokenClassification"),
        ("vit", "Model"),
    ],
)
def test_a_new_head_on_a_pretrained_encoder(variant, task, tmp_path):
    theirs = written(variant, tmp_path / "a", task)
    ours = fx.models.load(tmp_path / "a", num_classes=5)
    ours.save_pretrained(tmp_path / "b")
    family, own, _ = VARIANTS[variant]
    again, report = getattr(transformers, family + own).from_pretrained(
        tmp_path / "b", output_loading_info=True
    )
    assert not any(report.values())
    assert their_output(again, inputs_for(ours)).shape == (2, 5)
    before, after = theirs.base_model.state_dict(), again.base_model.state_dict()
    kept = before.keys() & after.keys()
    assert len(kept) >= len(before) - 2  # all but a pooler that the head has no use for
    assert all(torch.equal(before[name], after[name]) for name in kept)


@pytest.mark.parametrize("source", ["loaded", "built"])
def test_an_encoder_is_saved_with_its_pooling(source, tmp_path):
    theirs, file = written("bert alone", tmp_path / "a"), "1_Pooling/config.json"
    stored = {"pooling_mode_cls_token": True, "include_prompt": False}
    (tmp_path / "a" / file).parent.mkdir()
    (tmp_path / "a" / file).write_text(json.dumps(stored))
    ours = fx.models.load(tmp_path / "a")
    if source == "built":
        weights, ours = nnx.state(ours), fx.models.Bert(ours.config, rngs=nnx.Rngs(0))
        nnx.update(ours, weights)
    ours.save_pretrained(tmp_path / "b", transformers.BertTokenizer())
    want = theirs(torch.tensor(IDS)).last_hidden_state[:, 0].detach().numpy()
    assert_close(fx.compile(fx.models.load(tmp_path / "b"))(IDS), want, terms=24**0.5)
    assert (json.loads((tmp_path / "b" / file).read_text()) == stored) == (source == "loaded")


@pytest.mark.parametrize(("classes", "want"), [(None, "regression"), (3, None)])
def test_a_new_head_does_not_inherit_the_old_one_s_loss(classes, want, tmp_path):
    config = transformers.BertConfig(**TEXT, num_labels=1, problem_type="regression")
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "a")
    fx.models.load(tmp_path / "a", num_classes=classes).save_pretrained(tmp_path / "b")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "b").problem_type == want


@pytest.mark.parametrize(
    "kind", ["basic", pytest.param("bottleneck", marks=pytest.mark.exhaustive)]
)
def test_a_resnet_of_transformers(kind, tmp_path):
    small = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]} if kind == "basic" else {}
    config = transformers.ResNetConfig(layer_type=kind, num_labels=30, **small)
    torch.manual_seed(0)
    theirs, inputs = (
        transformers.ResNetForImageClassification(config),
        {"images": normal(4, 40, 40, 3)},
    )
    their_output(theirs, inputs)  # in training mode, which moves the running statistics
    theirs.eval().save_pretrained(tmp_path / "a")
    ours = fx.models.load(tmp_path / "a")
    ours.save_pretrained(tmp_path / "b")
    again = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "b")
    single, exact = (their_output(x, inputs).detach().numpy() for x in (again, theirs.double()))
    assert_close(single, exact, terms=(9 * 512) ** 0.5)
    assert_close(fx.compile(ours)(inputs["images"]), exact, terms=(9 * 512) ** 0.5)


@pytest.mark.parametrize(("variant", "beams"), [("qwen2", 1), ("mistral", 3)])
def test_generation_follows_the_checkpoint_s_settings(variant, beams, tmp_path):
    theirs = written(variant, tmp_path)
    settings = {"repetition_penalty": 1.3, "max_new_tokens": 12, "eos_token_id": [7, 9]}
    theirs.generation_config = transformers.GenerationConfig(**settings, num_beams=beams)
    theirs.generation_config.save_pretrained(tmp_path)
    ours, prompts = fx.models.load(tmp_path), [IDS[0].tolist(), [5], IDS[1, :6].tolist()]
    want = [their_tokens(theirs, prompt) for prompt in prompts]
    assert ours.generate(prompts) == want
    if beams == 1:
        assert list(ours.stream(prompts[0])) == want[0]
    assert want != [their_tokens(theirs, prompt, repetition_penalty=1.0) for prompt in prompts]


def test_an_older_checkpoint_has_its_generation_settings_in_config_json(tmp_path):
    written("gpt2", tmp_path)
    file, prompt = tmp_path / "config.json", IDS[0].tolist()
    settings = {"repetition_penalty": 3.0, "max_length": 21, "min_length": 0, "top_k": 50}
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert "max_length" not in fx.models.load(tmp_path).generation_config
    (tmp_path / "generation_config.json").unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    want = their_tokens(theirs, prompt)
    assert fx.models.load(tmp_path).generate([prompt]) == [want]
    assert want != their_tokens(theirs, prompt, repetition_penalty=1.0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "ForCausalLM"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", CLASSIFIER),
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("google/vit-base-patch16-224", "ForImageClassification"),
    ],
)
def test_published_checkpoints(name, kind):
    theirs = getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=torch.float32)
    ours = fx.models.load(name)
    if "vit" in name:
        assert ours.mean == ours.std == (0.5, 0.5, 0.5)
        inputs = {"images": normal(1, 224, 224, 3)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
        batch = tokenizer(["A fine film, well acted.", "Dull."], padding=True, return_tensors="np")
        inputs = {"token_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    assert_outputs_and_gradients_match(ours, theirs, inputs)


@pytest.mark.exhaustive
def test_a_published_encoder_goes_back_with_its_tokenizer(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    fx.models.load(name).save_pretrained(tmp_path)
    tokens = [transformers.AutoTokenizer.from_pretrained(x)("Héllo!") for x in (name, tmp_path)]
    assert tokens[0] == tokens[1]
    weights = [transformers.AutoModel.from_pretrained(x).state_dict() for x in (name, tmp_path)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
