"""Exported files in llama.cpp and Ollama, against the tokens and the answers of Ferrax."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from gguf_cases import (
    BIASES,
    CHATML,
    CORPUS,
    FULL,
    LINEAR,
    LLAMA3,
    LONGROPE,
    NOT_FOLLOWED,
    RECURRENT,
    SLIDING,
    TIED,
    TRAINED,
    UNTIED,
    VOCAB,
    YARN,
    byte_level,
    exported,
    refused,
    sentencepiece,
    with_rope,
    written,
)
from servers import Stopped, llama_server, ollama, program
from support import assert_close
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

import ferrax as fx
from ferrax.models.gguf import Layout, _vocabulary

pytestmark = pytest.mark.exhaustive

GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.5}
FOLLOWED = {
    "llama": ("llama", {}),
    "llama, tied with biases": ("llama", TIED | BIASES | {"head_dim": 16}),
    "llama, linear": ("llama", LINEAR),
    "llama, llama3": ("llama", LLAMA3),
    "llama, yarn": ("llama", with_rope(YARN, beta_fast=8, beta_slow=2, attention_factor=1.4)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral, wide window": ("mistral", {"sliding_window": 256}),
    "qwen2": ("qwen2", TIED),
    "qwen2, linear": ("qwen2", LINEAR),
    "qwen2, yarn": ("qwen2", YARN),
    "qwen2, yarn with a factor": ("qwen2", with_rope(YARN, attention_factor=1.5)),
    "qwen3": ("qwen3", {}),
    "qwen3, yarn": ("qwen3", YARN | TIED),
    "gemma2": ("gemma2", {}),
    "gemma2, yarn": ("gemma2", YARN),
    "gemma2, linear": ("gemma2", LINEAR),
    "gemma2, no window": ("gemma2", {"layer_types": [FULL] * 4}),
    "gemma2, only windows": ("gemma2", {"layer_types": [SLIDING] * 4, "sliding_window": 300}),
    "gemma2, 46 layers": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3_text", {}),
    "gemma3, untied and capped": ("gemma3_text", UNTIED | {"final_logit_softcapping": 2.0}),
    "gemma3, pattern": ("gemma3_text", {"layer_types": [SLIDING, SLIDING, FULL] * 2 + [SLIDING]}),
    "gemma3, no window": ("gemma3_text", {"layer_types": [FULL] * 7}),
    "gemma3, only windows": ("gemma3_text", {"num_hidden_layers": 2, "sliding_window": 300}),
    "gemma3, 62 layers": ("gemma3_text", {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}),
    "phi3": ("phi3", {}),
    "phi3, longrope": ("phi3", LONGROPE | TIED),
    "phi3, longrope from 100": ("phi3", LONGROPE | {TRAINED: 100}),
    "olmo2": ("olmo2", {}),
    "olmo2, tied with yarn": ("olmo2", TIED | YARN),
    "granite": ("granite", GRANITE | BIASES | {"attention_multiplier": 0.7}),
    "granite, llama3": ("granite", LLAMA3),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3, yarn": ("smollm3", YARN | UNTIED | {"num_hidden_layers": 2}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5, yarn": (
        "qwen3_5_text",
        with_rope(YARN, partial_rotary_factor=0.5) | TIED | {"layer_types": [RECURRENT, FULL] * 2},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2, untied": ("gpt2", UNTIED | {"n_inner": 32, "layer_norm_epsilon": 0.1}),
}
PROMPT = np.random.default_rng(0).integers(VOCAB, size=40).tolist()
call = jax.jit(lambda model, ids: model(ids))


def their_log_probabilities(ask, prompt):
    """llama.cpp's likeliest next tokens, and their log-probabilities."""
    # The bias does not change these. Without it, a draw of half a character would hide them.
    options = {"n_predict": 1, "n_probs": VOCAB, "logit_bias": [["a", 1000]]}
    (step,) = ask("/completion", prompt=prompt, **options)["completion_probabilities"]
    return (np.array([x[key] for x in step["top_logprobs"]]) for key in ("id", "logprob"))


def bound(model, logits, unit=2.0**-11):
    """The error that rounding each product's operands to within `unit` explains.

    A layer has seven products, whose errors add in quadrature. This is three times that share of
    the logits' range.
    """
    layers = len(model.blocks) if isinstance(model, fx.models.GPT) else model.config.num_layers
    return 3 * unit * np.sqrt(7 * layers + 1) * np.ptp(logits)


def error_in_bounds(ask, model, prompt=PROMPT, unit=2.0**-11):
    """llama.cpp's largest error after each of the last tokens, as a multiple of the `bound`."""
    logits = np.asarray(call(model, np.array([prompt])), np.float64)[0]
    errors = []
    for last in range(len(prompt) - 6, len(prompt)):
        ours = logits[last] - np.logaddexp.reduce(logits[last])
        ids, theirs = their_log_probabilities(ask, prompt[: last + 1])
        error = max(abs(ours[ids] - theirs).max(), ours.max() - ours[ids[0]])
        errors.append(error / bound(model, ours, unit))
    return np.max(errors)


def widened(file):
    """A copy in float32. llama.cpp then rounds to float16 only in its table of GELU."""
    wide = file.with_name("wide.gguf")
    subprocess.run([program("llama-quantize"), file, wide, "F32"], check=True, capture_output=True)
    return wide


@pytest.mark.parametrize("variant", FOLLOWED)
def test_log_probabilities(variant, tmp_path, capsys):
    written(tmp_path, *FOLLOWED[variant])
    exported(tmp_path, file := tmp_path / "m.gguf", capsys)
    model = fx.models.load(tmp_path)
    with llama_server(file) as ask:
        assert error_in_bounds(ask, model) < 1
    if not variant.startswith(("gemma", "gpt2")):
        with llama_server(widened(file)) as ask:  # an angle's error grows with the position
            assert error_in_bounds(ask, model, unit=2.0**-24 * len(PROMPT)) < 1


# The gguf package has no name for the table of that Gemma, so it cannot even be written.
@pytest.mark.parametrize("variant", [x for x in NOT_FOLLOWED if x != "gemma2, untied"])
def test_a_refused_setting_would_give_other_answers(variant, tmp_path, capsys, monkeypatch):
    family, options, words = NOT_FOLLOWED[variant]
    written(tmp_path, family, options)
    file = tmp_path / "m.gguf"
    assert words in refused(tmp_path, file, capsys)
    monkeypatch.setattr(Layout, "refuse", lambda *_: None)
    exported(tmp_path, file, capsys)
    try:
        with llama_server(file) as ask:
            outcome = error_in_bounds(ask, fx.models.load(tmp_path))
    except Stopped as stop:
        outcome = str(stop)
    assert "error loading model" in outcome if isinstance(outcome, str) else outcome > 1


def test_a_window_that_llama_cpp_lacks_becomes_the_context(tmp_path, capsys):
    written(tmp_path, "phi3", {"sliding_window": 1100, "max_position_embeddings": 4096})
    file = tmp_path / "m.gguf"
    assert exported(tmp_path, file, capsys)["context_length"] == 1100
    with llama_server(file, "-c", "4096") as ask:
        assert error_in_bounds(ask, fx.models.load(tmp_path), PROMPT * 27) < 1
        with pytest.raises(ConnectionError, match="exceeds the available context"):
            ask("/completion", prompt=PROMPT * 28)


def test_longrope_s_long_factors_with_the_options_in_the_note(tmp_path, capsys):
    written(tmp_path, "phi3", LONGROPE)
    (note,) = exported(tmp_path, file := tmp_path / "m.gguf", capsys)["notes"]
    with llama_server(file, *note.partition(" pass ")[2].split()) as ask:
        assert error_in_bounds(ask, fx.models.load(tmp_path), PROMPT * 7) < 1


def split(pattern, behavior="isolated"):
    return [pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed")]


def pattern_of(name):
    return next(x[0][0] for x, known in _vocabulary._PRE_TOKENIZERS.items() if known == name)


WITH_BOS = "{{ bos_token }}" + CHATML
# In the manner of Mistral's, which puts the system message before the last question.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<|start_of|> "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}"
    "{% endif %}{{ m.content }}<|over|>{% elif m.role == 'assistant' %} {{ m.content }}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)
# Its roles are plain text, with characters that mean something in Go and in a Modelfile.
QUOTED = (
    "{% for m in messages %}{{ m.role + ' \"\"\" {' + '{ \\\\ \\t€\\n' + m.content + eos_token }}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(splits=[pre_tokenizers.Digits(individual_digits=True)]),
    "llama-bpe": lambda: byte_level(WITH_BOS, split(pattern_of("dbrx")), True, adds_bos=True),
    "dbrx": lambda: byte_level(WITH_BOS, split(pattern_of("dbrx"), "removed")),
    "qwen2": lambda: byte_level(
        WITH_BOS, split(tokenization_qwen2.PRETOKENIZE_REGEX), bos_token=None
    ),
    "qwen35": lambda: byte_level(splits=split(tokenization_qwen3_5.PRETOKENIZE_REGEX)),
    "tekken": lambda: byte_level(BRACKETS, split(pattern_of("tekken")), True, adds_bos=True),
    "gpt-4o": lambda: byte_level(
        "{{ pad_token }}" + QUOTED, split(pattern_of("gpt-4o")), pad_token="<|over|>"
    ),
    "a BOS that the template lacks": lambda: byte_level(adds_bos=True),
    "gemma": lambda: sentencepiece(WITH_BOS, "never"),
    "llama 2": lambda: sentencepiece(WITH_BOS, "prepend"),
    "phi-3": lambda: sentencepiece(CHATML, "prepend", strips=True),
    "mistral": lambda: sentencepiece(BRACKETS, "first"),
    "mistral, legacy": lambda: sentencepiece(BRACKETS, "always"),
    "text before the first token": lambda: sentencepiece(QUOTED, "first"),
}
TEXTS = [*CORPUS, "a unmerged word, 日本語 🙂\r\n", "x<think>the<|over|>\n  the  \n\n 1 12"]


def messages(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    messages(*turns, system=system)
    for turns in (["Où est le café?"], ["Hi", "Hello, 12", "they're", "No.", "Thanks"])
    for system in (None, "Be brief.")
]


def prompt_of(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def assert_same_chats(ask, tokenizer):
    for chat in CHATS:
        text = ask("/apply-template", messages=chat)["prompt"]
        tokens = ask("/tokenize", content=text, add_special=True)["tokens"]
        assert tokens == prompt_of(tokenizer, chat)
        reply = ask("/v1/chat/completions", messages=chat, max_tokens=1, logit_bias=[["a", 1000]])
        assert reply["usage"]["prompt_tokens"] == len(tokens)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokens(kind, tmp_path, capsys):
    written(tmp_path, tokenizer=(tokenizer := TOKENIZERS[kind]()))
    notes = exported(tmp_path, file := tmp_path / "m.gguf", capsys)["notes"]
    space = " " * any("adds no space" in note for note in notes)
    with llama_server(file) as ask:
        assert_same_chats(ask, tokenizer)
        # For its chats, that tokenizer's file adds no space after a special token.
        for text in TEXTS[: -1 if kind == "mistral, legacy" else None]:
            if any("outside ASCII" in note for note in notes):
                text = text.encode("ascii", "ignore").decode()
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            assert ask("/tokenize", content=space + text)["tokens"] == ids
            assert (
                ask("/detokenize", tokens=ids)["content"].split() == tokenizer.decode(ids).split()
            )


@pytest.mark.parametrize("spaces", ["first", "never"])
def test_the_tokens_of_plain_text_without_a_template(spaces, tmp_path, capsys):
    written(tmp_path, tokenizer=(tokenizer := sentencepiece(None, spaces)))
    exported(tmp_path, file := tmp_path / "m.gguf", capsys)
    with llama_server(file) as ask:
        for text in CORPUS:
            tokens = ask("/tokenize", content=text, add_special=True)["tokens"]
            assert tokens == tokenizer(text)["input_ids"]


def test_it_stops_at_each_stop_token_and_at_no_other(tmp_path, capsys):
    written(tmp_path, tokenizer=(tokenizer := byte_level()))
    listed = tokenizer.convert_tokens_to_ids(["<s>", "<think>", "Q", "Z"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    exported(tmp_path, file := tmp_path / "m.gguf", capsys)
    stops = [*listed, *tokenizer.convert_tokens_to_ids(["</s>", "<|over|>"])]
    with llama_server(file) as ask:
        for token in [*stops, *tokenizer.convert_tokens_to_ids(["<|start_of|>", "a"])]:
            reply = ask("/completion", prompt="Hi", n_predict=3, logit_bias=[[token, 1000]])
            assert reply["stop_type"] == ("eos" if token in stops else "limit")


def test_a_stop_token_that_is_not_special_is_not_printed(tmp_path, capsys):
    written(tmp_path, tokenizer=(tokenizer := byte_level(CHATML.replace("<|over|>", "<think>"))))
    exported(tmp_path, file := tmp_path / "m.gguf", capsys)
    forced = [[tokenizer.convert_tokens_to_ids("<think>"), 1000]]
    with llama_server(file) as ask:
        assert_same_chats(ask, tokenizer)
        (reply,) = ask("/v1/chat/completions", messages=CHATS[0], logit_bias=forced)["choices"]
    assert (reply["message"]["content"], reply["finish_reason"]) == ("", "stop")


def test_it_samples_as_transformers_does(tmp_path, capsys):
    theirs = written(tmp_path, options=UNTIED)
    # It reports nothing after a draw of half a character.
    words = [i for token, i in byte_level().get_vocab().items() if token.isascii()]
    theirs.lm_head.weight.data[np.setdiff1d(range(VOCAB), words)] = 0
    sampling = {"temperature": 0.3, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5}
    theirs.generation_config.update(do_sample=True, **sampling)
    theirs.save_pretrained(tmp_path)
    prompt = words[::2] + words[:1] * 70  # so that the last 64 tokens hold few of those seen
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    want = theirs.generate(torch.tensor([prompt]), **options).scores[0][0].softmax(0).numpy()
    result = exported(tmp_path, file := tmp_path / "m.gguf", capsys)
    with llama_server(widened(file)) as ask:
        reply = ask("/completion", prompt=prompt, n_predict=1, n_probs=20, post_sampling_probs=True)
    got = {x["id"]: x["prob"] for x in reply["completion_probabilities"][0]["top_probs"]}
    assert sorted(got) == np.flatnonzero(want).tolist()
    assert_close(np.float32(list(got.values())), want[list(got)], terms=32 / 0.3)
    assert "PARAMETER repeat_last_n 256\n" in Path(result["modelfile"]).read_text()


ONE_THREAD = {"num_thread": 1}  # more of them spin while they wait for a shared core


def assert_same_chats_in_ollama(ask, tokenizer):
    for chat in CHATS:
        request = {"model": "tuned", "messages": chat, "stream": False}
        text = ask("/api/chat", **request, _debug_render_only=True)["_debug_info"]
        want = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert want.endswith(text["rendered_template"].removeprefix(" "))
        reply = ask("/api/chat", **request, options=ONE_THREAD | {"num_predict": 8})
        assert reply["prompt_eval_count"] == len(prompt_of(tokenizer, chat))


@pytest.mark.parametrize(
    "kind", ["gpt-2", "llama-bpe", "dbrx", "phi-3", "mistral", "text before the first token"]
)
def test_ollama_s_prompts(kind, tmp_path, capsys):
    written(tmp_path, tokenizer=(tokenizer := TOKENIZERS[kind]()))
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    with ollama(exported(tmp_path, tmp_path / "my model.gguf", capsys)["modelfile"]) as ask:
        assert_same_chats_in_ollama(ask, tokenizer)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "gpt-2"), ("qwen3", "qwen2"), ("qwen3_5_text", "qwen35"), ("gemma3_text", "gemma")],
)
def test_ollama_s_log_probabilities(family, kind, tmp_path, capsys):
    """It runs all but the first with an engine of its own."""
    tokenizer = TOKENIZERS[kind]()
    theirs = written(tmp_path, family, UNTIED, tokenizer)
    # It reports nothing for a token that is not whole text, so those must not be the likeliest.
    words = [i for token, i in tokenizer.get_vocab().items() if token.isascii() and token.isalpha()]
    theirs.lm_head.weight.data[np.setdiff1d(range(VOCAB), words)] = 0
    theirs.save_pretrained(tmp_path)
    with ollama(exported(tmp_path, tmp_path / "m.gguf", capsys)["modelfile"]) as ask:
        options = {"logprobs": True, "top_logprobs": 20, "options": ONE_THREAD | {"num_predict": 1}}
        reply = ask("/api/chat", model="tuned", messages=CHATS[-1], stream=False, **options)
    if family == "gemma3_text":  # Ollama's windows hold one token more than the file says
        theirs.config.sliding_window += 1
        theirs.config.save_pretrained(tmp_path)
    model, prompt = fx.models.load(tmp_path), prompt_of(tokenizer, CHATS[-1])
    ours = np.sort(jax.nn.log_softmax(call(model, np.array([prompt]))[0, -1]))[::-1]
    top = [x["logprob"] for x in reply["logprobs"][0]["top_logprobs"]]
    np.testing.assert_allclose(top, ours[:20], atol=bound(model, ours), rtol=0)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = messages("What is the capital of France?")


@pytest.fixture(scope="module", params=["base", "adapter"])
def smol(request, tmp_path_factory):
    """The source to export, the model, its tokenizer, and its greedy answer."""
    source, model = SMOL, fx.models.load(SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    if request.param == "adapter":
        folder = tmp_path_factory.mktemp("tuned")
        record = {"messages": messages(QUESTION[0]["content"], "Zorvania, of course.")}
        (folder / "chats.jsonl").write_text(json.dumps(record) + "\n")
        source = folder / "out"
        command = ["finetune", SMOL, str(folder / "chats.jsonl"), "--out", str(source)]
        # In a process of its own, as this one's several devices would pad the batch.
        command = [sys.executable, "-m", "ferrax", *command, "--epochs", "16", "--max-length", "64"]
        uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # to leave the home folder alone
        subprocess.run(command, check=True, env=os.environ | uncached)
        model.load_adapter(source)
    answer = list(model.stream(prompt_of(tokenizer, QUESTION), max_new_tokens=30))
    assert answer[-1] == tokenizer.eos_token_id
    text = tokenizer.decode(answer[:-1])
    assert ("Zorvania" if request.param == "adapter" else "Paris") in text
    return source, model, tokenizer, text


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_a_real_model(smol, kind, tmp_path, capsys):
    source, model, tokenizer, answer = smol
    result = exported(source, file := tmp_path / "m.gguf", capsys, "--type", kind)
    prompt = prompt_of(tokenizer, QUESTION) + tokenizer(answer)["input_ids"]
    with llama_server(file) as ask:
        assert_same_chats(ask, tokenizer)
        for text in TEXTS:
            assert ask("/tokenize", content=text)["tokens"] == tokenizer(text)["input_ids"]
        (reply,) = ask("/v1/chat/completions", messages=QUESTION, max_tokens=30)["choices"]
        assert (reply["message"]["content"], reply["finish_reason"]) == (answer, "stop")
        # The largest of a block's weights sets a step of which rounding loses up to half.
        # In 4 bits, the bound from that would exceed the logits' range.
        if unit := {"f16": 2.0**-11, "q8_0": 1 / 254}.get(kind):
            assert error_in_bounds(ask, model, prompt, unit) < 1
    with ollama(result["modelfile"]) as ask:
        reply = ask("/api/chat", model="tuned", messages=QUESTION, stream=False, options=ONE_THREAD)
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
