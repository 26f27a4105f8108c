"""`ferrax finetune` and `ferrax evaluate` on preferences, on every weight, and on a schedule."""

import datetime
import itertools
import json
import shutil
import signal

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from pretrained.test_finetuning import (  # noqa: F401
    CHATS,
    TEMPLATE,
    TERMS,
    byte_tokenizer,
    chat,
    checkpoint,
    command,
    token_losses,
    write,
)
from support import assert_close

from ferrax.cli import _finetune
from ferrax.cli._batches import Batches
from ferrax.train.loop._trainer import Trainer

# ruff: noqa: F811
PAIRS = [{"prompt": f"q{i}", "chosen": "yes", "rejected": "no" * (1 + i % 2)} for i in range(12)]


@pytest.fixture
def run(command):
    def run(*arguments):
        status, printed, shown = command(*arguments, "--json")
        assert status == 0, shown
        return json.loads(printed) | {"shown": shown}

    return run


def mean_loss(model, records):
    total, count = token_losses(model, byte_tokenizer(), records)
    return total / count


def test_full_splits_the_state_and_takes_the_step_of_pytorch(
    checkpoint, run, tmp_path, monkeypatch
):
    (folder, theirs), out, shares = checkpoint(), tmp_path / "out", []
    accept = Trainer._accept

    def measured(trainer):
        state = jax.tree.leaves((trainer._carry.params, trainer._carry.optimizer))
        shares.extend(x.addressable_shards[0].data.size / x.size for x in state if x.ndim)
        accept(trainer)

    monkeypatch.setattr(Trainer, "_accept", measured)
    file = write(tmp_path / "chats.jsonl", CHATS)
    options = ["--max-steps", 1, "--batch-size", 4, "--learning-rate", 0.1, "--validation", file]
    result = run("finetune", folder, file, "--out", out, "--full", *options)
    assert (jax.device_count(), set(shares)) == (4, {1 / 4})
    assert result["trained_parameters"] == result["parameters"] == theirs.num_parameters()

    mean_loss(theirs, CHATS).backward()
    torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
    torch.optim.Adam(theirs.parameters(), 0.01).step()  # the warm-up starts at a tenth
    ours = transformers.AutoModelForCausalLM.from_pretrained(out)
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        # Adam's first step is the gradient's sign, which rounding decides where that is about 0.
        is_clear = (want.grad.abs() > 1e-5) | (want.grad == 0)
        assert_close(got[is_clear].detach().numpy(), want[is_clear].detach().numpy(), terms=TERMS)
    want = mean_loss(ours, CHATS).item()
    assert_close(result["held_out_loss_after"], want, terms=TERMS**0.5)
    assert_close(run("evaluate", out, file)["loss"], want, terms=TERMS**0.5)


def answer_scores(model, pairs, key):
    """The log-probability of each token of each answer, up to the text's end as in TRL."""
    tokenizer = byte_tokenizer()
    for pair in pairs:
        messages = chat(pair["prompt"], pair[key])["messages"]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        yield scores[len(prompt["input_ids"]) - 1 :, 0].detach().double().numpy()


def preference_scores(model, base, pairs):
    def margins(model):
        sides = [list(map(sum, answer_scores(model, pairs, key))) for key in ("chosen", "rejected")]
        return np.subtract(*sides)

    gained = 0.1 * (margins(model) - margins(base))
    return np.logaddexp(0, -gained).mean(), (gained > 0).mean(), (margins(base) > 0).mean()


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--full"], marks=pytest.mark.exhaustive)], ids=["lora", "full"]
)
def test_preferences_are_trained_resumed_and_scored(checkpoint, run, options, tmp_path):
    (folder, base), out = checkpoint(), tmp_path / "out"
    # One held-out pair says the opposite, so a right accuracy is not 1.
    held_out = [*PAIRS[:3], {"prompt": "r", "chosen": "no", "rejected": "yes"}]
    files = write(tmp_path / "pairs.jsonl", PAIRS), write(tmp_path / "held.jsonl", held_out)
    arguments = ["finetune", folder, files[0], "--validation", files[1], "--out", out, *options]
    arguments += ["--learning-rate", 0.02, "--epochs", 3]
    result = run(*arguments)
    assert "  rejected     no</s>" in result["shown"]
    auto = transformers.AutoModelForCausalLM if options else peft.AutoPeftModelForCausalLM
    loss, accuracy, likelier = preference_scores(auto.from_pretrained(out), base, held_out)
    assert_close(result["held_out_loss_before"], np.log(2), terms=TERMS)
    assert_close(result["held_out_loss_after"], loss, terms=TERMS)
    assert result["held_out_preference_accuracy"] == accuracy == 0.75
    scored = run("evaluate", out, files[1])
    assert_close([scored["loss"], scored["preference_accuracy"]], [loss, accuracy], terms=TERMS)
    if options:  # the rest takes too long for CI
        scored = run("evaluate", folder, files[1])
        want = -np.concatenate(list(answer_scores(base, held_out, "chosen"))).mean()
        assert_close([scored["loss"], scored["chosen_is_likelier"]], [want, likelier], terms=TERMS)
        shutil.rmtree(max(out.glob("checkpoints/step-*"), key=lambda path: float(path.name[5:])))
        assert run(*arguments)["held_out_loss_after"] == result["held_out_loss_after"]


@pytest.mark.exhaustive
def test_the_best_adapter_is_kept_across_a_resume_and_curves_are_logged(checkpoint, run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, out = checkpoint()[0], tmp_path / "out"
    records = [chat(f"q{i}", "yes") for i in range(100)]
    held_out = [chat("q", "y1234")]  # which is helped at first, and then harmed
    files = write(tmp_path / "chats.jsonl", records), write(tmp_path / "held.jsonl", held_out)
    arguments = ["finetune", folder, files[0], "--validation", files[1], "--out", out]
    arguments += ["--learning-rate", 0.05, "--validate-every", 2, "--keep-best", "--tensorboard"]
    arguments += ["--targets", "all-linear"]
    first = run(*arguments, "--max-steps", 13)
    assert run(*arguments, "--max-steps", 13)["held_out_losses"] == first["held_out_losses"]
    result = run(*arguments, "--max-steps", 17)
    losses = {int(update): x for update, x in result["held_out_losses"].items()}
    assert (first["updates"], result["updates"]) == (13, 17)
    assert losses.keys() >= {*range(2, 17, 2), 13, 17}
    assert result["saved_update"] == min(losses, key=losses.get) < 13
    want = mean_loss(peft.AutoPeftModelForCausalLM.from_pretrained(out), held_out).item()
    assert_close([result["held_out_loss_after"], min(losses.values())], [want] * 2, terms=TERMS)
    logs = EventAccumulator(str(out / "logs")).Reload()
    assert_close([x.value for x in logs.Scalars("epoch/val_loss")], list(losses.values()))
    assert len(logs.Scalars("step/learning_rate")) == 17


@pytest.fixture
def untaught(tmp_path):
    """A base model, and a template that ends a turn with a token whose rows are zeros."""
    folder, tokenizer = tmp_path / "base", byte_tokenizer(None)
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["initializer_range"] = 0.2  # or no logit of the frozen table could be high
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), **sizes, num_attention_heads=2, eos_token_id=1
    )
    base = transformers.LlamaForCausalLM(config)
    for table in (base.lm_head, base.model.embed_tokens):
        table.weight.data[-1] = 0
    base.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE.replace("</s>", "<end>"))
    return folder, template


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--full"]], ids=["lora", "full"])
def test_evaluate_has_the_reference_of_a_run_with_new_tokens(untaught, run, options, tmp_path):
    (folder, template), file = untaught, write(tmp_path / "pairs.jsonl", PAIRS)
    arguments = ["--validation", file, "--chat-template", template, "--out", tmp_path / "out"]
    run("finetune", folder, file, *arguments, "--max-steps", 1, "--learning-rate", 1e-12, *options)
    assert_close(run("evaluate", tmp_path / "out", file)["loss"], np.log(2), terms=TERMS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [["--merge"], ["--full"]], ids=["lora", "full"])
def test_a_base_model_learns_to_stop_at_the_end_of_its_templates_turn(
    untaught, run, options, tmp_path
):
    (folder, template), out = untaught, tmp_path / "out"
    file = write(tmp_path / "chats.jsonl", [chat(f"q{i}", "yes") for i in range(12)])
    arguments = ["--chat-template", template, "--learning-rate", 0.02, "--max-steps", 60, *options]
    result = run("finetune", folder, file, "--out", out, *arguments)
    assert "<end>, whose rows" in result["shown"]
    assert run("generate", out, "q1").items() >= {"text": "yes", "finished": True}.items()
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["merged"])
    prompt = tokenizer.apply_chat_template(
        chat("q1")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(result["merged"])
    new = merged.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == "yes<end>"


@pytest.mark.exhaustive
def test_a_template_that_writes_the_date_resumes_on_another_day(
    checkpoint, run, tmp_path, monkeypatch
):
    (template := tmp_path / "chat.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    arguments = ["finetune", checkpoint()[0], write(tmp_path / "chats.jsonl", CHATS)]
    arguments += ["--out", tmp_path / "out", "--chat-template", template]

    class LastYear(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2020, 2, 3)

    with monkeypatch.context() as patch:
        patch.setattr(datetime, "datetime", LastYear)
        run(*arguments, "--epochs", 1)
    result = run(*arguments, "--epochs", 2)
    assert (result["resumed"], result["epochs"]) == (True, 2)
    assert "03 Feb 2020" in result["shown"]


def test_what_is_not_used_is_named(checkpoint, run, tmp_path):
    folder, base = checkpoint()
    rows = [f"{i},q{i},yes" for i in range(20)]
    (file := tmp_path / "table.csv").write_text("\n".join(["id,ask,say", *rows, "20,q,"]))
    result = run("evaluate", folder, file, "--columns", "prompt=ask", "completion=say")
    assert (result["records"], result["skipped_records"], result["unused_keys"]) == (20, 1, ["id"])
    assert "not used       'id'" in result["shown"]
    assert "line 22" in result["shown"]
    want = mean_loss(base, [chat(f"q{i}", "yes") for i in range(20)]).item()
    assert_close(result["loss"], want, terms=TERMS**0.5)


def test_options_that_contradict_each_other_or_the_data_are_refused(checkpoint, command, tmp_path):
    folder, out = checkpoint()[0], tmp_path / "out"
    chats, mixed = write(tmp_path / "a", CHATS[:4]), write(tmp_path / "b", [PAIRS[0], CHATS[0]])
    for arguments, cause in {
        (mixed,): "line 1 is a preference",
        (chats, "--beta", 1): "--beta is for",
        (chats, "--keep-best"): "needs held-out records",
        (chats, "--full", "--rank", 4): "Leave out --rank",
        (chats, "--full", "--merge"): "Leave out --merge",
        (chats, "--full", "--quantize", "nf4"): "4 bits cannot be trained",
    }.items():
        status, _, error = command("finetune", folder, *arguments, "--out", out)
        assert (status, error.count("\n"), cause in error) == (2, 1, True), error
    assert not out.exists()


@pytest.fixture
def interrupt(monkeypatch):
    """Press Ctrl-C once, during this batch of the next run."""

    def at(batch):
        calls, train = itertools.count(1), Trainer.train

        def interrupted(*arguments):
            if next(calls) == batch:
                signal.raise_signal(signal.SIGINT)
            return train(*arguments)

        monkeypatch.setattr(Trainer, "train", interrupted)

    # A shell starts a background job with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield at
    signal.signal(signal.SIGINT, before)


@pytest.mark.exhaustive
@pytest.mark.parametrize("limit", ["--epochs", "--max-steps"])
def test_a_run_past_a_lowered_limit_reports_the_weights_that_it_saves(
    checkpoint, command, run, interrupt, limit, tmp_path
):
    file, out = write(tmp_path / "chats.jsonl", [chat("q", "yes")] * 48), tmp_path / "out"
    arguments = ["finetune", checkpoint()[0], file, "--validation", file, "--out", out]
    arguments += ["--learning-rate", 0.05]
    interrupt(5)
    assert command(*arguments, "--batch-size", 4, "--epochs", 3)[0] == 130
    result = run(*arguments, limit, 1)
    assert (result["updates"], list(result["held_out_losses"])) == (5, ["3", "5"])
    assert "already made 5 updates" in result["shown"]
    want = mean_loss(peft.AutoPeftModelForCausalLM.from_pretrained(out), [chat("q", "yes")])
    assert_close(result["held_out_loss_after"], want.item(), terms=TERMS)


@pytest.mark.exhaustive
def test_merging_again_keeps_the_users_files(checkpoint, run, tmp_path):
    (folder, base), out = checkpoint(), tmp_path / "out"
    arguments = ["finetune", folder, write(tmp_path / "chats.jsonl", CHATS), "--out", out]
    run(*arguments, "--epochs", 1, "--merge")
    (card := out / "merged/README.md").write_text("mine")
    run(*arguments, "--epochs", 2)
    assert card.read_text() == "mine"
    want = peft.PeftModel.from_pretrained(base, out).merge_and_unload()
    merged = transformers.AutoModelForCausalLM.from_pretrained(out / "merged")
    for pair in zip(merged.parameters(), want.parameters(), strict=True):
        assert_close(*(x.detach().numpy() for x in pair), terms=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [4, 5])
def test_a_stopped_run_keeps_its_rows(checkpoint, run, tmp_path, monkeypatch, version):
    """Before version 5, rows were as long as the longest example, and shared nothing."""
    chats = [
        chat("the same long start, and " + "q" * (i % 7), "yes" * (1 + i % 3)) for i in range(90)
    ]
    folder, out, file = checkpoint()[0], tmp_path / "out", write(tmp_path / "chats.jsonl", chats)
    arguments = ["finetune", folder, file, "--out", out, "--epochs", 2, "--batch-size", 8]
    with monkeypatch.context() as patch:
        if version == 4:
            patch.setattr(_finetune, "Batches", lambda *args: Batches(*args[:3], {"version": 4}))
        first = run(*arguments)
    assert (first["packed_tokens"] < 0.6 * first["tokens"]) == (version == 5)
    if version == 4:
        stored = json.loads((out / "finetune.json").read_text()) | {"version": 4}
        del stored["row_length"], stored["update_rows"]
        (out / "finetune.json").write_text(json.dumps(stored))
    weights = (out / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(max(out.glob("checkpoints/step-*"), key=lambda path: float(path.name[5:])))
    (out / "adapter_model.safetensors").unlink()
    again = run(*arguments)
    assert (again["resumed"], again["packed_tokens"]) == (True, first["packed_tokens"])
    assert (out / "adapter_model.safetensors").read_bytes() == weights
