"""From records to tokens, under small templates that behave as the real ones do."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import CHATML, KINDS, chat, chatml, template, tokenizer

import ferrax as fx
from ferrax.data.text import chats, token_ids
from ferrax.data.text.records import checked
from ferrax.data.text.templates import end_of_turn, read_template
from ferrax.data.text.tokens import Encoder

ASSISTANT = "{% if m.role == 'assistant' %}"
SYSTEM_IN_THE_LAST_QUESTION = template(
    "{% if m.role == 'user' %}[{{ messages[0].content + ': ' if loop.last }}{{ m.content }}]"
    "{% elif m.role == 'assistant' %} {{ m.content|trim }}</s>{% endif %}",
    ask="",
)
DROPS_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"
OPENS_A_THOUGHT = chatml(DROPS_THOUGHTS, ask="<|start|>assistant\n<think>\n")
THINKS_LAST = chatml(
    ASSISTANT + "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{% endif %}"
    "{{ m.content }}"
)
NUMBERS_TURNS = chatml("{{ loop.index if m.role == 'user' }}{{ m.content }}")
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]


def encoded(record, source=CHATML, max_length=2048, **options):
    """The masked and the learned text of each example, and the encoder."""
    encoder = Encoder(tokenizer(source, **options), max_length)
    examples, decode = encoder(checked(record, "here")), encoder.tokenizer.decode
    assert [x.continues for x in examples] == [i > 0 for i in range(len(examples))]
    return [
        (decode(x.token_ids[~x.learned]), decode(x.token_ids[x.learned])) for x in examples
    ], encoder


def learned(*arguments, **options):
    return [text for _, text in encoded(*arguments, **options)[0]]


def with_message(record, index, **keys):
    record["messages"][index] |= keys
    return record


def after(role, content, record):
    return record | {"messages": [{"role": role, "content": content}, *record["messages"]]}


def calling(arguments='{"city": "Zoë", "now": true}', content="", **keys):
    record = chat("q", content, "noon", "done", **keys)
    call = {"type": "function", "function": {"name": "clock", "arguments": arguments}}
    return with_message(with_message(record, 1, tool_calls=[call]), 2, role="tool")


def writes_calls(arguments, content="{{ m.content }}", **options):
    call = "{{ c.function.name }}{{ " + arguments + " }}"
    return chatml(content + "{% for c in m.tool_calls %}" + call + "{% endfor %}", **options)


def test_a_system_message_that_only_the_prompt_has_is_trained_on():
    found, _ = encoded(
        after("system", "Rhyme", chat("q", "a", "r", "b")), SYSTEM_IN_THE_LAST_QUESTION
    )
    assert found == [("[Rhyme: q]", " a</s>"), ("[q] a</s>[Rhyme: r]", " b</s>")]


def test_a_greeting_is_left_out_only_if_the_template_refuses_it():
    record = after("assistant", "Hello", chat("q", "a"))
    assert "Hello" in encoded(record)[0][0][0]
    alternates = "{{ raise_exception('alternate') if messages[0].role != 'user' }}" + CHATML
    found, encoder = encoded(record, alternates)
    assert found == encoded(chat("q", "a"))[0]
    assert ["greeting" in note for note in encoder.notes] == [True]


def test_a_developer_message_is_a_system_message_where_the_template_has_none():
    record = after("developer", "Rhyme", chat("q", "a"))
    source = template(
        "{% if m.role != 'developer' %}{{ m.role }}:{{ m.content }}</s>{% endif %}", "assistant:"
    )
    found, encoder = encoded(record, source)
    assert found == [("system:Rhyme</s>user:q</s>assistant:", "a</s>")]
    assert ['"developer"' in note for note in encoder.notes] == [True]
    assert "developer\nRhyme" in encoded(record)[0][0][0]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", None])
def test_reasoning_is_learned_in_its_turn_and_is_dropped_from_later_prompts(key):
    thought = {key: "why"} if key else {"content": "<think>\nwhy\n</think>\n\na"}
    record = with_message(chat("q", "a", "r", "b"), 1, **thought)
    (first, second), _ = encoded(record, OPENS_A_THOUGHT)
    assert first == (
        "<|start|>user\nq<|end|>\n<|start|>assistant\n<think>\n\n",
        "why\n</think>\n\na<|end|>",
    )
    assert ("why" in second[0], second[1]) == (False, "\n</think>\n\nb<|end|>")
    assert learned(record, chatml(DROPS_THOUGHTS))[0] == "<think>\nwhy\n</think>\n\na<|end|>"
    native = "<think>why</think>a" if key else "<think>\nwhy\n</think>\n\na"
    assert learned(record, THINKS_LAST)[0].startswith(f"{native}<|end|>")


def test_an_empty_thought_is_closed_in_the_template_s_own_way():
    content = "{{ '(' + m.reasoning + ')' if m.reasoning }}{{ m.content }}"
    assert learned(chat("q", "a"), chatml(content, ask="<|start|>assistant\n(")) == [")a<|end|>"]


def test_reasoning_that_the_prompt_turns_off_needs_the_option():
    ask = "<|start|>assistant\n{{ '<think>' if enable_thinking else '</think>' }}"
    source, record = chatml(DROPS_THOUGHTS, ask=ask), with_message(chat("q", "a"), 1, thinking="so")
    with pytest.raises(ValueError, match=r'"chat_template_kwargs": {"enable_thinking": true}'):
        encoded(record, source)
    record["chat_template_kwargs"] = {"enable_thinking": True}
    assert learned(record, source) == ["\nso\n</think>\n\na<|end|>"]


@pytest.mark.parametrize(
    "arguments",
    ["c.function.arguments|tojson", "c.function.arguments", "'' + c.function.arguments"],
)
def test_arguments_are_learned_as_json_once(arguments):
    want = 'clock{"city": "Zoë", "now": true}<|end|>done<|end|>'
    assert learned(calling(), writes_calls(arguments)) == [want]


def test_calls_get_the_ids_that_a_template_insists_on():
    strict = "raise_exception('id') if c.id|length != 9 else c.id ~ c.function.arguments|tojson"
    ((masked, text),), _ = encoded(
        calling(), writes_calls(strict, "{{ m.tool_call_id }}{{ m.content }}")
    )
    assert f"tool\n{text.removeprefix('clock')[:9]}noon" in masked


CALLS = "c.function.arguments|tojson"
LOSSES = {
    "message 1 has the role 'system'": (
        after("system", "q", chat("q", "a")),  # its text is in the output all the same
        chatml("{{ m.content if m.role != 'system' }}"),
    ),
    "message 3 has the role 'tool'": (
        calling(),
        writes_calls(CALLS, "{{ m.content if m.role != 'tool' }}"),
    ),
    '"content" beside its "tool_calls"': (
        calling(content="Wait"),
        writes_calls(CALLS, "{{ m.content if not m.tool_calls }}"),
    ),
    'has "tool_calls"': (calling(), writes_calls("''")),
    'has "tools"': (chat("Use the clock", "a", tools=TOOLS), CHATML),
    "has reasoning": (with_message(chat("q", "a"), 1, reasoning="a"), CHATML),
    "part of message 1, from 'hidden'": (
        chat("seen # hidden", "a"),
        chatml("{{ m.content.split('#')[0] }}"),
    ),
    "may not set 'chat_template'": (
        chat("q", "a", chat_template_kwargs={"chat_template": "x"}),
        CHATML,
    ),
    "line 2 of the chat template": (chat("q", "a"), "{{ strftime_now('%Y') }}\n{% endfor %}"),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_what_a_template_leaves_out_is_refused(cause):
    with pytest.raises(ValueError, match=f"^here: .*{cause}"):
        encoded(*LOSSES[cause])


def test_a_template_may_trim_escape_and_act_on_a_switch():
    record = after("system", 'Say "é" /brief', chat(' "x"\n\ty é ', "a", tools=TOOLS))
    content = "{{ m.content.replace('/brief', '')|trim|tojson(ensure_ascii=true) }}"
    assert learned(record, chatml(content, before="{{ tools|tojson }}")) == ['"a"<|end|>']


def test_notes_count_the_records_with_a_key_that_is_ignored():
    encoder, named = Encoder(tokenizer(), 99), with_message(chat("q", "a"), 0, name="Ann")
    for place, record in enumerate([chat("q", "a"), named, named]):
        encoder(checked(record, f"line {place}"))
    assert encoder.notes == {
        "The chat template ignores the key 'name' of a message.": (2, "line 1")
    }
    assert not encoded(named, chatml("{{ m.name }}{{ m.content }}"))[1].notes


NEXT_TURN = (
    "{{ {'user': '<|user|>', 'tool': '<|result|>'}.get(m.role, '<|start|>') }}{{ m.content }}"
)
ENDINGS = {
    "a token": (CHATML, ["a<|end|>b<|end|>"], ["<|end|>"]),
    "plain text": (
        template("{{ m.role }}:{{ m.content }}\n\n", "assistant:"),
        ["a</s>", "b</s>"],
        ["</s>"],
    ),
    "no token": (CHATML.replace("end|", "im_end|"), ["a</s>", "b</s>"], ["</s>"]),
    "the next turn": (template(NEXT_TURN, "<|start|>"), ["a<|user|>b<|user|>"], ["<|user|>"]),
    "an EOS after the last": (
        chatml(after="{{ eos_token if not add_generation_prompt }}"),
        ["a<|end|>\n</s>", "b<|end|>\n</s>"],
        ["<|end|>", "</s>"],
    ),
    "always a prompt": (
        chatml(ask="", after="<|start|>assistant"),
        ["\na<|end|>\nb<|end|>"],
        ["<|end|>"],
    ),
    "one that ends a thought too": (
        chatml("{{ m.reasoning + '<|end|>' if m.reasoning }}{{ m.content }}"),
        ["a<|end|></s>", "b<|end|></s>"],
        ["</s>"],
    ),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_each_answer_ends_in_a_token_to_stop_at(case):
    source, want, tokens = ENDINGS[case]
    found, encoder = encoded(chat("q", "a", "r", "b"), source)
    ids = encoder.tokenizer.convert_tokens_to_ids(tokens)
    assert [text for _, text in found] == want
    assert (end_of_turn(encoder.tokenizer), encoder.end_tokens) == (ids[0], set(ids))


def test_a_call_ends_with_the_token_that_opens_its_result():
    source = template(
        NEXT_TURN + "{{ m.tool_calls[0].function|tojson if m.tool_calls }}", "<|start|>"
    )
    want = '{"name": "clock", "arguments": {}}<|result|>done<|user|>'
    assert learned(calling("{}"), source) == [want]


@pytest.mark.parametrize("kind", KINDS)
def test_an_end_token_that_an_answer_spells_out_is_text(kind):
    tok = tokenizer(kind=kind)
    (example,) = fx.data.tokenize([chat("q", "<s>old</s>,<|end|>!<|end|></s>")], tok)
    ids = example.token_ids[example.learned].tolist()
    text = tok.decode(ids, skip_special_tokens=True)
    assert text.replace(" ", "") == "<s>old</s>,<|end|>!"
    assert [x for x in ids if x in tok.added_tokens_decoder] == [end_of_turn(tok)] == ids[-1:]


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_text_has_one_bos_and_one_eos(frame):
    for record in {"text": "<s>xy</s>"}, {"prompt": "<s><s>x", "completion": "y"}:
        (example,) = fx.data.tokenize([record], tok := tokenizer(None, frame=frame))
        assert (tok.decode(example.token_ids), example.learned[-2:].all()) == ("<s>xy</s>", True)
    ((masked, _),), _ = encoded(chat("<s>q", "a"), chatml(before="<s>"), frame=frame)
    assert masked.count("<s>") == 1


def test_an_instruction_with_no_template_is_asked_without_its_blank_line():
    assert encoded({"instruction": "q", "output": "a"}, None)[0] == [("q", "\n\na</s>")]


TEXTS = st.text("ab \n:é", min_size=1, max_size=5).filter(str.strip)


@pytest.mark.parametrize("kind", KINDS)
def test_each_answer_follows_the_tokens_that_transformers_asks_with(kind):
    plain, templated = tokenizer(None, kind, "<s> $A"), tokenizer(CHATML, kind)

    @given(st.lists(TEXTS, min_size=4, max_size=4))
    @settings(max_examples=15)
    def check(texts):
        (example,) = fx.data.tokenize([{"prompt": texts[0], "completion": texts[1]}], plain)
        assert example.token_ids[~example.learned].tolist() == plain(texts[0])["input_ids"]
        joined = plain(texts[0] + texts[1])["input_ids"]
        assert plain.decode(example.token_ids) == plain.decode(joined) + "</s>"
        asked = []
        for x in fx.data.tokenize([chat(*texts)], templated):
            edges = np.flatnonzero(np.diff(x.learned)) + 1
            for start, end, answer in zip(
                edges[::2], edges[1::2], texts[1 + 2 * len(asked) :: 2], strict=False
            ):
                asked.append(x.token_ids[:start].tolist())
                assert templated.decode(x.token_ids[:end]).endswith(f"assistant\n{answer}<|end|>")
        options = {"add_generation_prompt": True, "return_dict": False}
        assert asked == [
            templated.apply_chat_template(chat(*texts[:n])["messages"], **options) for n in (1, 3)
        ]

    check()


def test_a_template_writes_the_date_that_it_is_given():
    form, today = "%d %b %Y, %A %-d %B %H:%M %%d", datetime.datetime(2001, 2, 3, 4, 5)
    tok = tokenizer(chatml(before=f"  {{% if 1 %}}{{{{ strftime_now('{form}') }}}}{{% endif %}}"))
    (example,) = fx.data.tokenize([chat("q", "a")], tok, today=today)
    assert tok.decode(example.token_ids).startswith("03 Feb 2001, Saturday 3 February 04:05 %d<|")


def long_chat(turns):
    record = chat(*(f"{i} ab" * (1 + i % 3) for i in range(2 * turns)))
    return after("system", "Rhyme", with_message(record, 7, weight=0))


@pytest.mark.parametrize(
    "source", [CHATML, THINKS_LAST, NUMBERS_TURNS, SYSTEM_IN_THE_LAST_QUESTION]
)
def test_a_long_chat_gives_what_each_of_its_turns_gives_alone(source):
    tok, messages, length = tokenizer(source), long_chat(18)["messages"], 150
    found, alone = fx.data.tokenize([{"messages": messages}], tok, length), []
    for i in (i for i in range(2, len(messages), 2) if i != 8):
        record = {"prompt": messages[:i], "completion": messages[i : i + 1]}
        alone += fx.data.tokenize([record], tok, length)
    if source in (CHATML, NUMBERS_TURNS):
        mask = np.any([np.pad(x.learned, (0, length - len(x.learned))) for x in alone], 0)
        alone = [fx.data.Example(alone[-1].token_ids, mask, alone[-1].cut)]
    assert alone[-1].cut > length
    for got, want in zip(found, alone, strict=True):
        assert (got.token_ids.tolist(), got.cut) == (want.token_ids.tolist(), want.cut)
        assert (got.learned.tolist(), got.token_ids.base) == (want.learned.tolist(), None)


@pytest.mark.parametrize("source", [CHATML, THINKS_LAST])
def test_a_chat_twice_as_long_takes_twice_the_work(source, monkeypatch):
    render, chunk, work = chats.ChatTemplate.render, token_ids.TokenIds._chunk, []

    def counting(function, size):
        def counted(*arguments, **options):
            work.append(size(result := function(*arguments, **options)))
            return result

        return counted

    monkeypatch.setattr(chats.ChatTemplate, "render", counting(render, len))
    monkeypatch.setattr(token_ids.TokenIds, "_chunk", counting(chunk, np.size))
    totals = []
    for turns in 40, 80:
        work.clear()
        examples = fx.data.tokenize([long_chat(turns)], tokenizer(source), 100)
        totals.append(sum(work))
    assert totals[1] < 2.5 * totals[0]
    assert len({id(x.token_ids) for x in examples}) < 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_has_the_same_tokens_in_chunks(kind, monkeypatch):
    monkeypatch.setattr(token_ids, "_CHUNK", 400)
    pieces = ["a", "b", " ", "  ", "\n", "🙂", "</s>", "aaaaa"]
    text = "".join(np.random.default_rng(0).choice(pieces, 1500)) + "a" * 1001 + " b"
    tok = tokenizer(None, kind, "<s> $A")
    first, *rest = fx.data.tokenize([{"text": text}], tok, 64)
    ids = np.concatenate([first.token_ids, *(x.token_ids[1:] for x in rest)])
    assert ids.tolist() == [*tok(text)["input_ids"], tok.eos_token_id]


def test_each_answer_of_a_preference_is_cut_by_itself():
    record, tok = {"prompt": "q ", "chosen": "a", "rejected": "xyzxyz"}, tokenizer(None)
    (example,) = fx.data.tokenize([record], tok, 5)
    sides = [
        (tok.decode(x.token_ids[~x.learned]), tok.decode(x.token_ids), x.cut)
        for x in (example, example.rejected)
    ]
    assert sides == [("q ", "q a</s>", 0), ("q ", "q xyz", 4)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", [CHATML, THINKS_LAST, None])
def test_a_preference_has_the_tokens_that_trl_trains_on(source, tmp_path):
    import datasets
    import transformers
    import trl

    record = {"prompt": "q:", "chosen": " a b", "rejected": " é"}
    if source:
        record = {x: [{"role": "assistant", "content": text}] for x, text in record.items()}
        record["prompt"] = chat("q", "a", "r")["messages"]
    tok = tokenizer(source, frame="<s> $A")
    (example,) = fx.data.tokenize([record], tok)
    config = transformers.GPT2Config(vocab_size=len(tok), n_embd=2, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = None
    policy, reference = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    options = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    rows = datasets.Dataset.from_list([record])
    (want,) = trl.DPOTrainer(
        policy, reference, options, train_dataset=rows, processing_class=tok
    ).train_dataset
    for name, side in {"chosen_ids": example, "rejected_ids": example.rejected}.items():
        assert side.token_ids[~side.learned].tolist() == want["prompt_ids"]
        assert side.token_ids[side.learned].tolist() == want[name]


def test_read_template(tmp_path):
    path = tmp_path / "template"
    for text in CHATML, json.dumps({"chat_template": CHATML}):
        path.write_bytes(text.encode("utf-8-sig"))
        assert read_template(path) == CHATML
    for data in b"", b"{{ .Prompt }}", b'{"messages": []}', CHATML.encode("utf-16"):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"holds no chat template|is not UTF-8"):
            read_template(path)


@pytest.mark.exhaustive
def test_every_template_of_trl_keeps_a_chat_or_refuses_it():
    import trl

    messages, kept = after("system", "Rhyme", chat("Who?", "Ann.", "Why?", "So."))["messages"], 0
    paths = list((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    for path in paths:
        encoder = Encoder(tok := tokenizer(read_template(path)), 10**5)
        try:
            examples = encoder(checked({"messages": messages}, path.name))
        except ValueError:
            continue
        last, kept = examples[-1], kept + 1
        answers = "".join(tok.decode(x.token_ids[x.learned]) for x in examples)
        assert [answers.count(x["content"]) for x in messages] == [0, 0, 1, 0, 1], path
        assert all(x["content"] in tok.decode(last.token_ids) for x in messages), path
        assert last.token_ids[last.learned][-1] in encoder.end_tokens & {*tok.added_tokens_decoder}
    assert kept > 0.9 * len(paths)
