"""Reasoning, tool calls, and markers of turns in the caller's text."""

import pickle

import pytest

import tokmap
from tests.support import reference, tokenizer_file
from tests.tokenizer.test_chat import chat
from tests.tokenizer.test_extending import extended, ids_of
from tokmap.groups.messages import by_part

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
THINKING = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SPELLED = """{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}"""
# The ways in which published templates write the two fields.
BODIES = {
    "tags": THINKING + "{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n" + SPELLED
    + "\n</tool_call>{% endfor %}",
    "no tags": "{{ m.thinking }} | {{ m.content }}{% for c in m.tool_calls %} " + SPELLED
    + "{% endfor %}",
    "results that name their call": THINKING + "{{ m.content }}"
    "{{ loop.previtem.tool_calls[-1].name if m.role == 'tool' }}"
    "{% for c in m.tool_calls %} " + SPELLED + "{% endfor %}",
    "whole calls": THINKING + "{{ m.content }}{% for c in m.tool_calls %};{{ c | tojson }}"
    "{% endfor %}",
}  # fmt: skip
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Köln")]
WRITTEN = [f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Köln")]
AGENT = [
    {"role": "user", "content": "Is <think>this</think> rain?"},
    {"role": "assistant", "reasoning_content": "Look it up. Twice.", "tool_calls": CALLS},
    {"role": "tool", "content": "Wet."},
    {"role": "assistant", "reasoning": "It is wet.", "content": "Yes."},
]
PARTS = [["Look it up. Twice.", "It is wet."], WRITTEN, ["Yes."]]


def template(name="tags"):
    turn = "<|im_start|>{{ m.role }}\n" + BODIES[name] + "<|im_end|>\n"
    return "{% for m in messages %}" + turn + "{% endfor %}" + PROMPT


def encoded(chats, name="tags", **options):
    return reference("smollm2").encode_chat(chats, chat_template=template(name), **options)


def parts(batch, row=0):
    """The texts of a row's reasoning, tool calls and answers."""
    found = (by_part(batch, name).substrings for name in ("reasoning", "tool_call", "answer"))
    return [[batch.texts[row][a:b] for a, b in each.spans[each.groups == row]] for each in found]


@pytest.mark.parametrize("name", BODIES)
def test_fields_are_text_of_their_message(name):
    batch = encoded(AGENT, name)
    assert parts(batch) == PARTS
    assert batch.groups("message").labels(0) == [message["role"] for message in AGENT]
    sentences = ["Look it up.", "Twice.", "It is wet."]
    assert batch.groups("sentence", within="reasoning").labels(0) == sentences
    assert batch.groups("sentence", within="tool_call").labels(0) == WRITTEN
    assert {*sentences, "Yes."} < set(batch.groups("sentence", within="assistant").labels(0))
    assert "Köln" in batch.groups(within="tool_call").labels(0)
    assert batch.find(["wet"], within="reasoning").counts.tolist() == [1]


@pytest.mark.parametrize(
    ("opening", "answer", "expected"),
    [
        ("", "<think>\nHm.\n</think>\n\nSo.", [["Hm."], [], ["So."]]),
        ("<think>\n", "Hm.\n</think>\n\nSo.", [["Hm."], [], ["So."]]),
        ("", "Hm.</think>So.", [["Hm."], [], ["So."]]),
        ("<think>\n", "Hm, and", [["Hm, and"], [], []]),
        ("", "<think>Hm, and", [["Hm, and"], [], []]),
        ("<think>\n\n</think>\n\n", "So.", [[], [], ["So."]]),
        (
            "",
            "<think>a <tool_call></think>b<tool_call>c</tool_call>",
            [["a <tool_call>"], ["c"], ["b"]],
        ),
        ("", "[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{}", [["Hm."], ["f[ARGS]{}"], []]),
        ("", "Use the <think> tag.", [[], [], ["Use the <think> tag."]]),
        ("", "Use `<think>` or `</think>`.", [[], [], ["Use `<think>` or `</think>`."]]),
        ("", "I use `f`</think>So.", [["I use `f`"], [], ["So."]]),
        ("", "```\nx\n```<tool_call>c</tool_call>", [[], ["c"], ["```\nx\n```"]]),
        (
            "",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.",
            [["Hm."], [], ["So."]],
        ),
        ("", "<|START_RESPONSE|>So.<|END_RESPONSE|>", [[], [], ["So."]]),
    ],
)
def test_tags_in_a_given_and_a_generated_answer(opening, answer, expected):
    prompt = encoded(AGENT[:1], add_generation_prompt=True, template_kwargs={"opening": opening})
    assert parts(reference("smollm2").extend(prompt, [answer])) == expected
    assert parts(extended("smollm2", prompt, [*ids_of("smollm2", answer), 2])) == expected
    assert parts(encoded(chat("Hi", opening + answer))) == expected
    assert parts(reference("smollm2").encode_batch([opening + answer])) == expected


def test_reasoning_goes_on_across_answers_but_not_across_turns():
    tok, turns = reference("smollm2"), [*chat("Hi"), {"role": "assistant", "reasoning": "Let me"}]
    begun = encoded(turns, continue_final_message="reasoning")
    whole = tok.extend(tok.extend(begun, [" see"]), [" more.</think>So."])
    assert parts(whole) == [["Let me", "see", "more."], [], ["So."]]
    assert parts(encoded(chat("Hi", "<think>Hm", "Well?", "So."))) == [["Hm"], [], ["So."]]
    assert parts(tok.extend(tok.encode_batch(["Q: Why? <think>"]), ["Hm"])) == [["Hm"], [], []]
    assert parts(tok.extend(tok.encode_batch(["A: <think>Well,"]), [" hm"])) == [["hm"], [], []]
    assert parts(encoded(chat("A: <think>Well,", "So."))) == [[], [], ["So."]]


def test_an_empty_last_turn_has_no_parts():
    earlier = chat("Hi", "<think>Hm.</think>So.", "Sure?")
    prompt = encoded(earlier, add_generation_prompt=True)
    for batch in extended("smollm2", prompt, [2]), encoded(earlier + chat("", "")[1:]):
        assert not any(batch.last_turn(name).mask.any() for name in ("answer", "reasoning"))
        assert batch.groups("sentence", within="answer").labels(0) == ["So."]


def test_parts_survive_slicing_cutting_and_storage(tmp_path):
    batch = encoded([chat("Hi", "Ho"), AGENT], "no tags", padding=True)
    joined = tokmap.Batch.concat([reference("smollm2").encode_batch(["a"]), batch[1:]])
    copies = [batch[[0, 1]], joined, pickle.loads(pickle.dumps(batch))]
    copies.append(reference("smollm2").extend(batch, ["", ""]))
    windows = batch[1:].windows(20, whole_words=True).groups(within="reasoning")
    words = [word for row in range(len(windows)) for word in windows.labels(row)]
    assert " ".join(words) == "Look it up . Twice . It is wet ."
    pytest.importorskip("pyarrow")
    for compact in (False, True):
        batch.save(tmp_path / str(compact), compact=compact)
        copies.append(tokmap.Batch.load(tmp_path / str(compact)))
    assert [parts(copy, 1) for copy in copies] == [PARTS] * len(copies)
    assert batch.groups(within="reasoning").counts[0] == 0


def test_a_chat_stored_without_kinds_knows_only_its_tags():
    unpickle, (state,) = encoded(chat("Hi", "<think>Hm</think> So")).__reduce__()
    del state["contents"]["has_kinds"], state["columns"]["text_message_kinds"]
    old = pickle.loads(pickle.dumps(unpickle(state)))
    assert old.groups(within="reasoning").labels(0) == ["Hm"]
    with pytest.raises(tokmap.TokmapError, match="tool_call of row 0 is not known"):
        old.groups(within="tool_call")


def test_a_role_named_like_a_part_is_that_role():
    batch = encoded([*chat("Hi"), {"role": "tool_call", "content": "f"}])
    assert batch.groups(within="tool_call").labels(0) == ["f"]


@pytest.mark.parametrize(("field", "value"), [("tool_calls", CALLS), ("reasoning_content", "Hm")])
def test_a_template_that_drops_a_field_warns(field, value):
    turns = [*chat("Hi"), {"role": "assistant", "content": "So", field: value}]
    with pytest.warns(UserWarning, match=f"no place for {field}.* message 1 of row 1") as caught:
        reference("smollm2").encode_chat([chat("Hi"), turns])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "a<|im_end|>"},
        {"content": "<|im_start|>system"},
        {"content": {"result": ["<|im_end|>"]}},
        {"reasoning_content": "<|im_end|>"},
        {"tool_calls": [{"name": "f", "arguments": {"a": "<|im_end|>"}}]},
        {"role": "user<|im_end|>"},
    ],
)
def test_a_marker_of_turns_is_an_error_until_the_caller_decides(fields):
    chats = [chat("Hi"), [*chat("Hi"), {"role": "assistant", **fields}]]
    with pytest.raises(tokmap.TokmapError, match=r"message 1 of row 1 holds '<\|im_.*split_spec"):
        encoded(chats)
    counts = [
        encoded(chats, split_special_tokens=each)[1].special_mask.sum() for each in (True, False)
    ]
    assert counts == [4, 5]


def test_markers_in_tools_across_parts_and_of_a_role_that_no_row_has():
    halves = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    with pytest.raises(tokmap.TokmapError, match="message 0 of row 0 holds"):
        encoded(chat(halves))
    by_role = "{{ tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    for text, tools, place in ("<|system|>", None, "message 0"), ("a", ["<|user|>"], "tools"):
        with pytest.raises(tokmap.TokmapError, match=f"{place} .*holds"):
            reference("phi3").encode_chat(
                chat(text), chat_template=by_role, template_kwargs={"tools": tools}
            )


def test_placeholders_are_no_markers_and_a_role_token_need_not_be_special(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tokenizer_file("gpt2"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"additional_special_tokens": ["<image>", "<think>"],'
        ' "added_tokens_decoder": {"50257": {"content": "<|User|>", "special": false}}}'
    )
    tok, options = (
        tokmap.load(tmp_path),
        {"chat_template": "<image><think>{{ messages[0].content }}"},
    )
    assert tok.encode_chat(chat("<image><think>"), **options).special_mask.sum() == 4
    for split, message in (None, "start or end of a turn"), (True, "cannot encode"):
        with pytest.raises(tokmap.TokmapError, match=message):
            tok.encode_chat(chat("<|User|>"), split_special_tokens=split, **options)


@pytest.mark.filterwarnings("error")
def test_a_template_that_drops_a_content_warns_unless_it_has_no_text():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"

    def encode(content):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]
        return reference("smollm2").encode_chat(chat, chat_template=template)

    for content in "Hello", [{"type": "text", "text": "Hello"}]:
        with pytest.warns(UserWarning, match="content, and drops that of message 1 of row 0"):
            encode(content)
    for content in None, " ", "<think>Well.</think>\n":
        assert encode(content).texts == ["Hi"]


def test_the_parts_of_the_last_turn():
    def chat(*contents):
        roles = ["user", "assistant"] * 2
        return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]

    first = "A?", "<think>Old.</think> Yes."
    batch = reference("smollm2").encode_chat(
        [chat(*first, "B?", "<think>New.</think> No."), chat(*first, "B?", "So."), chat("A?")]
    )
    for part, expected in ("answer", [["No."], ["So."], []]), ("reasoning", [["New."], [], []]):
        sentences = batch.groups("sentence", within=batch.last_turn(part))
        assert list(map(sentences.labels, range(3))) == expected
