import json
import re
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import tokmap
from tokmap.cli import app
from tokmap.cli.images import with_answers

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from scripts import tiny_models
from tests.display.pages import data_in
from tests.models.plain_scores import letters_engine

SOURCES = ["Ada hid the key.", "Bob slept.", "It rained all day."]
CONTEXT = "Ada hid the key. Bob slept.\n\nIt rained all day."
QUESTION, ANSWER = "Who hid it", "Ada did. She was quick."
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One tiny model without and with a chat template, whose settings ask for sampling."""
    plain, chat = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("chat")
    model = tiny_models.build(
        "llama", None, "AutoModelForCausalLM", bos_token_id=0, max_position_embeddings=200
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 3 if weight.ndim == 2 else 1  # so that sources matter
        model.lm_head.weight[letters_engine("$A").get_vocab_size() :] = 0
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    model.save_pretrained(plain)
    letters_engine("$A").save(str(plain / "tokenizer.json"))
    shutil.copytree(plain, chat, dirs_exist_ok=True)
    (chat / "chat_template.jinja").write_text(TEMPLATE)
    return {"plain": plain, "chat": chat, "model": model}


@pytest.fixture
def why(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*flags, kind="chat", context=CONTEXT):
        data = context.encode() if isinstance(context, str) else context
        (tmp_path / "in.txt").write_bytes(data)
        given = "-m", folders[kind], "--file", "in.txt", "--question", QUESTION, *flags
        return CliRunner().invoke(app, ["why", *map(str, given)])

    return invoke


def printed(result):
    assert result.exit_code == 0, result.stderr or result.exception
    return json.loads(result.stdout)


def prompt_of(folders, kind):
    tok, text = tokmap.load(folders[kind]), f"{CONTEXT}\n\nQuestion: {QUESTION}"
    if kind == "plain":
        return tok, tok.encode_batch([f"{text}\nAnswer:"], add_bos=True)
    return tok, tok.encode_chat([{"role": "user", "content": text}], add_generation_prompt=True)


@pytest.mark.parametrize("kind", ["plain", "chat"])
def test_a_given_answer_gets_the_values_of_attribute(why, folders, kind):
    saved = f"\ufeff\n{CONTEXT}\n".replace("\n", "\r\n")
    found = printed(why("--answer", ANSWER, "--json", "--html", "a.html", kind=kind, context=saved))
    tok, prompt = prompt_of(folders, kind)
    whole = tok.extend(prompt, [" " * (kind == "plain") + ANSWER])
    targets = whole.groups("sentence", within="assistant")
    expected = tokmap.attribute(folders["model"], targets, whole.find(SOURCES))[0]
    assert (found["answer"], found["is_cut"]) == (ANSWER, False)
    assert [each["text"] for each in found["sentences"]] == ["Ada did.", "She was quick."]
    assert [(each["text"], each["line"]) for each in found["sources"]] == [
        *zip(SOURCES, [2, 2, 4], strict=True)
    ]
    assert expected.abs().max() > 0.1
    np.testing.assert_allclose([each["nats"] for each in found["sentences"]], expected, atol=1e-3)
    with open("a.html", encoding="utf-8") as page:
        np.testing.assert_allclose(data_in(page.read())[1], expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["plain", "chat"])
def test_the_answer_is_greedy_and_says_if_it_is_cut(why, folders, kind):
    tok, prompt = prompt_of(folders, kind)
    ids = prompt.ids.tolist()
    for _ in range(6):
        ids.append(int(folders["model"](torch.tensor([ids])).logits[0, -1].argmax()))
    result = why("--json", "--max-new-tokens", 6, kind=kind)
    found = printed(result)
    assert (found["answer"], found["is_cut"]) == (tok.decode(ids[-6:]).strip(), True)
    assert None not in found["sentences"][-1]["nats"]
    assert result.stderr == "tokmap: the answer was cut after 6 tokens, by --max-new-tokens\n"


def test_the_best_sources_are_printed_and_cannot_act_on_the_terminal(why):
    context = "Ada \x1b[2Jhid it. Bob </s> slept.\n\nIt rained \u202eall day. So it is. No more."
    flags = "--answer", f"{ANSWER} \x1b[1m"
    found, shown = printed(why(*flags, "--json", context=context)), why(*flags, context=context)
    assert not {"\x1b", "\u202e"} & set(shown.stdout)
    assert "Bob </s> slept." in [each["text"] for each in found["sources"]]
    sides = set()
    for sentence, block in zip(found["sentences"], shown.stdout.split("\n\n")[1:], strict=True):
        ordered = sorted(sentence["nats"])
        expected = [x for x in ordered[::-1][:3] if x >= 0.1] + [
            x for x in ordered[:3] if x <= -0.1
        ]
        lines = re.findall(r"(?m)^  (for|against) +(\S+)  line \d: ", block)
        np.testing.assert_allclose([float(nats) for _, nats in lines], expected, atol=0.051)
        sides |= {(side, nats[0]) for side, nats in lines}
    assert sides == {("for", "+"), ("against", "-")}


def test_paragraphs_as_sources(why):
    found = printed(why("--answer", ANSWER, "--json", "--by", "paragraph"))
    assert [each["text"] for each in found["sources"]] == CONTEXT.split("\n\n")


@pytest.mark.parametrize(
    ("context", "flags", "cause"),
    [
        (" \n", [], "in.txt is empty"),
        (CONTEXT, ["--question", ""], "--question is empty"),
        (CONTEXT, ["--answer", " "], "--answer is empty"),
        (CONTEXT, ["--file", "absent.txt"], "cannot read absent.txt"),
        (b"caf\xe9", [], "not UTF-8"),
        (CONTEXT.encode("utf-16-le"), [], "UTF-16"),
        (CONTEXT * 9, [], "the context is too long: .* takes 200"),
        (CONTEXT, ["--answer", ANSWER * 20], "the context is too long: .* takes 200"),
        (CONTEXT, ["--html", "in.txt"], "is also an input"),
        (CONTEXT, ["--html", "absent/a.html"], "cannot write absent.a.html"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failure_is_one_line(why, context, flags, cause):
    result = why(*flags, context=context)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"tokmap: .*{cause}.*\n", result.stderr)


def test_a_masked_model_is_refused(why, folders, tmp_path):
    tiny_models.build("bert", None, "AutoModelForMaskedLM").save_pretrained(tmp_path / "bert")
    assert "is a masked model" in why("-m", "bert", "-t", folders["plain"]).stderr


@pytest.mark.slow
def test_a_real_model_finds_the_sentence_with_the_fact(why):
    context = "The shop opens at nine. Its owner is Marisol Okonkwo. It sells maps and lamps."
    flags = "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-q", "Who owns the shop?", "--json"
    found = printed(why(*flags, "--max-new-tokens", 24, context=context))
    nats = found["sentences"][0]["nats"]
    assert "Marisol" in found["sentences"][0]["text"]
    assert np.argmax(nats) == 1
    assert nats[1] > 5


@pytest.mark.parametrize("gap", ["", " "])
def test_a_given_answer_has_the_space_that_the_template_writes(folders, tmp_path, gap):
    shutil.copy(folders["plain"] / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }},"
        f"{{% else %}}{gap}{{{{ m.content }}}}</s>{{% endif %}}{{% endfor %}}"
    )
    tok = tokmap.load(tmp_path)
    prompt = tok.encode_chat([{"role": "user", "content": "Who"}], add_generation_prompt=True)
    assert with_answers(tok, prompt, ["Ada"]).texts == [f"<s>Who,{gap}Ada"]
