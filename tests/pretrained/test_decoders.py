"""Each family of decoders against transformers and PEFT, with its options off their defaults."""

import copy
import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx
from pretrained_support import AllFloat64, assert_as_accurate, their_tokens
from support import assert_close, normal

import ferrax as fx
from ferrax.models.pretrained import tensors

VOCAB, WIDTH, HIDDEN, LENGTH, PAD = 40, 16, 24, 14, 3
COMMON = {
    **{"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": HIDDEN},
    **{"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"max_position_embeddings": 64, "rms_norm_eps": 1e-2, "attention_dropout": 0.1},
    **{"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2},
}
ROPE = {"rope_type": "default", "rope_theta": 30.0}
YARN = {**ROPE, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {
    **{"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window": 4, "attention_bias": True},
    **{"hidden_activation": "gelu", "tie_word_embeddings": False},
    "layer_types": [f"{x}_attention" for x in ("full", "sliding", "sliding", "full")],
}
GEMMA3 = GEMMA | {
    "final_logit_softcapping": 2.0,
    "attn_logit_softcapping": 0.5,  # which transformers does not apply
    "rope_parameters": {
        "full_attention": {**ROPE, "rope_type": "linear", "factor": 2.0},
        "sliding_attention": {**ROPE, "rope_theta": 5.0},
    },
}
QWEN3_5 = {
    **{"head_dim": 8, "attention_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3},
    **{"linear_key_head_dim": 6, "linear_value_head_dim": 5, "full_attention_interval": 2},
    "rope_parameters": {**ROPE, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.3, "rope_parameters": ROPE}
FAMILIES = {
    "gemma2": GEMMA
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "rope_parameters": ROPE},
    "gemma3_text": GEMMA3,
    "phi3": {
        **{"hidden_size": 32, "sliding_window": 6, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
        **{"original_max_position_embeddings": 9, "tie_word_embeddings": True},
        "rope_parameters": {
            **{**ROPE, "rope_type": "longrope", "partial_rotary_factor": 0.5},
            **{"short_factor": [1.1, 1.5], "long_factor": [3.0, 7.0]},
        },
    },
    "smollm3": {
        **{"no_rope_layer_interval": 3, "use_sliding_window": True, "sliding_window": 3},
        **{"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
        "rope_parameters": YARN,
    },
    "olmo2": {"attention_bias": True, "tie_word_embeddings": True, "rope_parameters": ROPE},
    "granite": {
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.5},
        **{"attention_multiplier": 0.7, "attention_bias": True, "mlp_bias": True},
        **{"hidden_act": "gelu_pytorch_tanh", "rope_parameters": ROPE},
    },
    "mixtral": ROUTED
    | {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 5, "head_dim": 6}
    | {"router_jitter_noise": 0.1},
    "qwen3_moe": ROUTED
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10, "head_dim": 8}
    | {"decoder_sparse_step": 2, "norm_topk_prob": True, "attention_bias": True}
    | {"use_sliding_window": True, "sliding_window": 5},
    "qwen3_5_text": QWEN3_5,
}
VARIANTS = {name: (name, options) for name, options in FAMILIES.items()} | {
    "qwen3_moe, irregular": (
        "qwen3_moe",
        FAMILIES["qwen3_moe"]
        | {"decoder_sparse_step": 1, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    **{
        f"{name}, defaults": (name, {"head_dim": 8} if "gemma" in name or "3_5" in name else {})
        for name in FAMILIES
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8}
MULTIMODAL = {
    "gemma3": (
        GEMMA3,
        {**VISION, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8}
        | {"patch_size": 4},
        {"mm_tokens_per_image": 4},
    ),
    "qwen3_5": (
        QWEN3_5,
        {**VISION, "depth": 1, "num_heads": 1, "out_hidden_size": WIDTH, "patch_size": 2}
        | {"num_position_embeddings": 4},
        {"tie_word_embeddings": True},
    ),
}
IDS = np.random.default_rng(0).integers(VOCAB, size=(8, LENGTH))
IDS[0, 1] = PAD
PROMPTS = [IDS[0, :12].tolist(), [5], IDS[1, :6].tolist()]
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def cases(names=FAMILIES, in_ci=()):
    marked = [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in in_ci)) for x in names]
    return pytest.mark.parametrize("variant", marked)


def randomized(model, scale=0.3):
    """Each weight is drawn around its initial value if that is constant, as a norm's is."""
    for seed, param in enumerate(model.parameters()):
        if param.requires_grad:
            center = param.data.min().item() if param.data.min() == param.data.max() else 0
            param.data = torch.tensor(scale * normal(*param.shape, seed=seed) + center)
    return model.eval()


def written(variant, folder, task="CausalLM", **saving):
    if variant in MULTIMODAL:
        text, vision, outer = copy.deepcopy(MULTIMODAL[variant])
        parts = {"text_config": COMMON | text, "vision_config": vision}
        config = transformers.AutoConfig.for_model(variant, **parts, **outer)
        task = "ImageTextToText" if task == "CausalLM" else task
    else:
        kind, options = copy.deepcopy(VARIANTS[variant])
        config = transformers.AutoConfig.for_model(kind, **COMMON | options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, **EAGER)
    randomized(model).save_pretrained(folder, **saving)
    return model


def their_logits(model, ids):
    with torch.no_grad(), AllFloat64():
        return copy.deepcopy(model).double()(torch.tensor(np.atleast_2d(ids))).logits.numpy()


call = jax.jit(lambda model, *inputs: model(*inputs))


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        single = theirs(torch.tensor(IDS)).logits.numpy()
    assert_as_accurate(call(ours, IDS), single, their_logits(theirs, IDS), "logits")


@cases([*VARIANTS, *MULTIMODAL], in_ci=("granite", "olmo2", "smollm3", "phi3", "gemma3"))
def test_logits(variant, tmp_path):
    theirs = written(variant, tmp_path)
    assert_same_logits(fx.models.load(tmp_path), theirs)


@cases([*FAMILIES, "qwen3_moe, irregular"], in_ci=("gemma2", "mixtral"))
def test_the_loss_and_each_parameter_s_gradient(variant, tmp_path):
    """The rows are padded on the right, and the loss includes that of a router."""
    theirs, ours = written(variant, tmp_path), fx.models.load(tmp_path, remat="," in variant)
    real = np.arange(LENGTH) < LENGTH - np.arange(len(IDS))[:, None] % 4
    labels = np.where(real, IDS[::-1], -100)

    def their_pass():
        ids, mask, given = map(torch.tensor, (IDS, real.astype(int), labels))
        loss = theirs(ids, attention_mask=mask, labels=given).loss
        names, params = zip(*theirs.named_parameters(), strict=True)
        grads = torch.autograd.grad(loss, params, materialize_grads=True)
        return loss.item(), {name: x.numpy() for name, x in zip(names, grads, strict=True)}

    single = their_pass()
    theirs.double()
    with AllFloat64():
        exact = their_pass()
    targets = np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    loss, grads = fx.compile(fx.value_and_grad(lambda model: model.loss(IDS, targets, real)))(ours)
    assert_as_accurate(loss, single[0], exact[0], "loss")
    graph, _, rest = nnx.split(ours, nnx.Param, ...)
    table = tensors.table(nnx.merge(graph, grads, rest), ours._modules())
    assert table.keys() == exact[1].keys()
    typical = np.median([np.linalg.norm(x) for x in exact[1].values()])
    for name, x in exact[1].items():
        assert_as_accurate(table[name].joined(np.asarray), single[1][name], x, name, typical)


@cases(in_ci=("phi3", "qwen3_5_text"))
def test_packed_and_padded_examples_get_the_logits_that_they_get_alone(variant, tmp_path):
    """For phi3, the first example is long and the others are short."""
    theirs, ours = written(variant, tmp_path), fx.models.load(tmp_path)
    segments = np.array([[7] * 10 + [1] + [7] * 3, [0] * 6 + [1] * 8])
    real = np.array([[1] * LENGTH, [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0]], bool)
    if variant == "qwen3_5_text":  # without a window, even a gap changes nothing
        real[1, 8] = False
    got = np.asarray(call(ours, IDS[:2], real, segments))
    for row, start, end in [(0, 0, 10), (0, 10, 11), (0, 11, 14), (1, 0, 6), (1, 6, 14)]:
        at = row, start + np.flatnonzero(real[row, start:end])
        assert_close(got[at], their_logits(theirs, IDS[at])[0], terms=HIDDEN)


@cases(in_ci=("phi3",))
def test_greedy_tokens_from_ragged_prompts(variant, tmp_path):
    """For phi3, two of the sequences outgrow the short positions, at different steps."""
    theirs, ours = written(variant, tmp_path), fx.models.load(tmp_path)
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5}
    want = [their_tokens(theirs, prompt, **options) for prompt in PROMPTS]
    assert ours.generate(PROMPTS, **options) == want
    assert len({token for new in want for token in new}) > 3
    if variant == "phi3":
        assert list(ours.stream(PROMPTS[2], **options)) == want[2]
        with pytest.raises(ValueError, match="max_new_tokens=4 or fewer"):
            ours.generate(PROMPTS, num_beams=2, **options)


@cases(("gemma2", "mixtral", "qwen3_5_text"), in_ci=("qwen3_5_text",))
def test_beam_search(variant, tmp_path):
    theirs, ours = written(variant, tmp_path), fx.models.load(tmp_path)
    options = {"max_new_tokens": 10, "num_beams": 3}
    assert ours.generate(PROMPTS, **options) == [
        their_tokens(theirs, x, **options) for x in PROMPTS
    ]


def loaded(folder, task="CausalLM"):
    kind = getattr(transformers, f"AutoModelFor{task}")
    model, report = kind.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("origin", [True, False])
@cases([*FAMILIES, *MULTIMODAL], in_ci=("phi3", "mixtral", "qwen3_5", "gemma3_text", "granite"))
def test_transformers_loads_what_was_saved(variant, origin, tmp_path):
    theirs, ours = written(variant, tmp_path / "a"), fx.models.load(tmp_path / "a")
    if not origin:  # as if it had been built by hand
        ours.origin = None
        if variant == "smollm3":  # YaRN's parameters cannot be told from its frequencies
            with pytest.raises(ValueError, match="No class of transformers has the settings"):
                ours.save_pretrained(tmp_path / "b")
            return
    ours.save_pretrained(tmp_path / "b")
    again = loaded(tmp_path / "b")
    assert again.config.model_type == theirs.config.get_text_config().model_type
    np.testing.assert_allclose(their_logits(again, IDS), their_logits(theirs, IDS), rtol=1e-12)
    assert fx.models.load(tmp_path / "b").config == ours.config


@cases(("mixtral", "qwen3_moe", "gemma3"), in_ci=("mixtral",))
def test_files_with_the_names_of_the_modules(variant, tmp_path):
    written(variant, tmp_path / "a")
    written(variant, tmp_path / "b", save_original_format=False)
    first, second = (
        jax.tree.leaves(nnx.state(fx.models.load(tmp_path / x), nnx.Param)) for x in "ab"
    )
    assert all(map(np.array_equal, first, second))


def with_random_adapters(model, **options):
    fx.nn.add_lora(model, rank=3, alpha=2, rngs=nnx.Rngs(0), **options)
    for seed, (_, param) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))):
        param[...] = 0.3 * normal(*param.shape, seed=seed)
    return model


@cases([*FAMILIES, *MULTIMODAL], in_ci=("qwen3_moe",))
def test_peft_loads_the_adapters_and_they_merge(variant, tmp_path):
    written(variant, tmp_path / "base")
    ours = with_random_adapters(fx.models.load(tmp_path / "base"))
    ours.save_adapter(tmp_path / "a")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **EAGER)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "a")
    size = sum(x.size for x in jax.tree.leaves(nnx.state(ours, nnx.LoRAParam)))
    assert sum(x.numel() for name, x in theirs.named_parameters() if "lora_" in name) == size
    assert_same_logits(ours, theirs)
    fx.nn.merge_lora(ours)
    ours.save_pretrained(tmp_path / "b")
    assert_close(their_logits(loaded(tmp_path / "b"), IDS), their_logits(theirs, IDS), terms=HIDDEN)


@pytest.mark.exhaustive
@pytest.mark.parametrize("targets", [["gate_proj", "up_proj"], "down_proj", "gate_up_proj"])
def test_peft_tells_the_dense_layers_from_the_experts(targets, tmp_path):
    theirs = written("qwen3_moe", tmp_path / "base")
    ours = with_random_adapters(fx.models.load(tmp_path / "base"), targets=targets)
    ours.save_adapter(tmp_path / "a")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(theirs, tmp_path / "a"))


@cases([*FAMILIES, *MULTIMODAL], in_ci=("mixtral",))
def test_adapters_that_peft_wrote(variant, tmp_path):
    theirs, ours = written(variant, tmp_path / "base"), fx.models.load(tmp_path / "base")
    targets = ["q_proj", "down_proj"] if variant in MULTIMODAL else "all-linear"  # also for images
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets)
    theirs = randomized(peft.get_peft_model(theirs, config))
    theirs.save_pretrained(tmp_path / "a")
    ours.load_adapter(tmp_path / "a")
    assert_same_logits(ours, theirs)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")  # PEFT's, for "gate"
@pytest.mark.parametrize("pattern", ["gate.weight", "gate"])
def test_a_router_s_adapter_with_its_own_rank_and_alpha(pattern, tmp_path):
    base, ours = written("mixtral", tmp_path / "base"), fx.models.load(tmp_path / "base")
    patterns = {"alpha_pattern": {pattern: 11}, "rank_pattern": {pattern: 4}}
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=["q_proj", "v_proj", "gate"], **patterns
    )
    theirs = randomized(peft.get_peft_model(copy.deepcopy(base), config))
    theirs.save_pretrained(tmp_path / "a")
    ours.load_adapter(tmp_path / "a")
    assert_same_logits(ours, theirs)
    ours.save_adapter(tmp_path / "b")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(base, tmp_path / "b"))


def test_an_adapter_that_would_not_be_saved_whole_is_refused(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["linear_attn"])
    peft.get_peft_model(written("qwen3_5_text", tmp_path), config).save_pretrained(tmp_path / "a")
    with pytest.raises(ValueError, match="in its modules_to_save"):
        fx.models.load(tmp_path).load_adapter(tmp_path / "a")


@cases(MULTIMODAL, in_ci=("gemma3",))
def test_the_text_part_is_not_saved_over_the_whole(variant, tmp_path):
    written(variant, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="were not loaded"):
        fx.models.load(tmp_path).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def their_classes(model, ids, real):
    with torch.no_grad():
        return model(torch.tensor(ids), attention_mask=torch.tensor(real).long()).logits.numpy()


@cases([x for x in (*FAMILIES, *MULTIMODAL) if x != "granite"], in_ci=("gemma2",))
def test_a_classifier(variant, tmp_path):
    """Its rows are padded on the left, on the right and not at all. transformers has none for
    Granite."""
    written(variant, tmp_path / "base")
    ours = with_random_adapters(fx.models.load(tmp_path / "base", num_classes=3))
    real = (np.arange(LENGTH) >= np.array([[3], [0], [0]])) & (
        np.arange(LENGTH) < np.array([[LENGTH], [11], [LENGTH]])
    )
    ids = np.where(real, IDS[:3], PAD)
    got = call(ours, ids, real)
    assert_close(call(ours, ids)[1:], got[1:], terms=HIDDEN)  # the padding token stands for a mask

    ours.save_adapter(tmp_path / "a")
    task = transformers.AutoModelForSequenceClassification
    base = task.from_pretrained(tmp_path / "base", num_labels=3, **EAGER)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "a")
    assert_close(got, their_classes(adapted, ids, real), terms=HIDDEN)
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["task_type"] == "SEQ_CLS"

    fx.nn.merge_lora(ours)
    ours.save_pretrained(tmp_path / "b")
    merged = loaded(tmp_path / "b", "SequenceClassification")
    assert_close(got, their_classes(merged, ids, real), terms=HIDDEN)
    again = fx.models.load(tmp_path / "b")
    assert again.labels == ours.labels
    assert all(
        map(np.array_equal, *(jax.tree.leaves(nnx.state(x, nnx.Param)) for x in (ours, again)))
    )


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_gpt2_as_a_classifier(tied, tmp_path):
    sizes = {"n_embd": WIDTH, "n_head": 2, "n_layer": 1, "n_positions": LENGTH}
    tokens = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(**sizes, **tokens, tie_word_embeddings=tied)
    randomized(transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "a")
    fx.models.load(tmp_path / "a", num_classes=3).save_pretrained(tmp_path / "b")
    real = np.arange(LENGTH) < np.array([[9], [LENGTH]])
    ids = np.where(real, IDS[:2], PAD)
    want = their_classes(loaded(tmp_path / "b", "SequenceClassification"), ids, real)
    assert_close(call(fx.models.load(tmp_path / "b"), ids, real), want, terms=HIDDEN)
