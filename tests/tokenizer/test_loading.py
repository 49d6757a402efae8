import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import tokenizers

import tokmap
from tests.support import OLD_ENGINE, engine, reference, source, tokenizer_file


def roles(tokenizer):
    return tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id


@pytest.fixture
def folder(tmp_path):
    shutil.copyfile(tokenizer_file("bert"), tmp_path / "tokenizer.json")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", (0, None, None, 100)),
        ("gpt2", (None, 50256, 50256, None)),
        ("roberta", (1, 0, 2, 3)),
        ("t5", (0, None, 1, 2)),
        ("smollm2", (2, 1, 2, 0)),
        ("phi3", (None, 1, 2, 0)),
        ("qwen", (None, None, 50000, None)),
    ],
)
def test_roles(name, expected):
    assert roles(reference(name)) == expected


def test_the_first_source_decides_a_role(folder):
    files = {
        "config.json": {"pad_token_id": 5, "eos_token_id": [6, 7]},
        "special_tokens_map.json": {"pad_token": {"content": "[SEP]"}},
        "tokenizer_config.json": {"pad_token": "[MASK]", "eos_token": None, "padding_side": "left"},
    }
    for (name, config), pad_id in zip(files.items(), (5, 102, 103), strict=True):
        (folder / name).write_text(json.dumps(config), "utf-8-sig")
        assert roles(tokmap.load(folder)) == (pad_id, None, 6, 100)
    tokenizer = tokmap.load(str(folder / "tokenizer.json"), pad_token="fox", eos_token=".")
    encoding = tokenizer.encode("a.", add_special_tokens=False, padding=3)
    assert encoding.tokens == ["fox", "a", "."]
    assert (encoding.special_mask.tolist(), encoding.words) == ([True, False, True], ["a"])
    with pytest.raises(ValueError, match="pad_token 'no such' is not in the vocabulary"):
        tokmap.load(folder, pad_token="no such")


def test_true_and_false_are_no_ids(folder):
    (folder / "config.json").write_text('{"pad_token_id": true, "eos_token_id": [false, 6]}')
    assert roles(tokmap.load(folder)) == (0, None, 6, 100)


@pytest.mark.parametrize("written", ["{", "[" * 100_000, "1" * 5000], ids=["cut", "deep", "digits"])
def test_a_config_that_cannot_be_parsed_is_named(folder, written):
    (folder / "config.json").write_text(written)
    with pytest.raises(tokmap.TokmapError, match=r"config\.json is not JSON"):
        tokmap.load(folder)


def test_a_live_tokenizer_is_read_as_it_is_and_left_alone():
    live = tokenizers.Tokenizer.from_file(tokenizer_file("gpt2"))
    live.add_special_tokens(["<fill>"])
    if OLD_ENGINE:
        live.enable_truncation(1)
        live.enable_padding(direction="left", pad_id=50257, length=9)
    else:
        live.truncation = tokenizers.Truncation(1)
        live.padding = tokenizers.Padding("left", 50257, length=9)
    before = live.to_str()
    tokenizer = tokmap.load(live)
    batch = tokenizer.encode_batch(["red fox", "<fill>"], padding=True)
    assert live.to_str() == before
    live.add_tokens(["red fox"])
    assert batch.matrix("ids").tolist() == [[445, 21831], [50257, 50257]]
    assert batch.matrix("attention_mask").tolist() == [[1, 1], [0, 1]]
    assert tokenizer.special_tokens == {"<|endoftext|>": 50256, "<fill>": 50257}
    assert len(tokenizer.encode("red fox")) == 2


def test_an_engine_that_is_ready_to_encode():
    tokenizer = tokmap.load(engine("roberta"))
    assert tokenizer.encode("a <mask>", "b").ids.tolist() == [0, 102, 50264, 2, 2, 428, 2]
    assert tokenizer.encode("red fox", words="tokenizer").word_ids.tolist() == [-1, 0, 1, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "EleutherAI/pythia-70m", "FacebookAI/xlm-roberta-base"],
)
def test_a_transformers_tokenizer_gives_its_own_inputs(name):
    transformers = pytest.importorskip("transformers")
    live = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    live.add_special_tokens({"pad_token": "<fill>"})
    texts = ["  The  café <fill> 2048 \n", "x"]
    expected = live(texts, padding=True, truncation=True, max_length=12)
    batch = tokmap.load(live).encode_batch(texts, padding=True, max_length=12)
    found = batch.model_inputs(position_ids=False)
    assert {key: values.tolist() for key, values in found.items()} == dict(expected)
    assert batch.words(0) == ["The", "café", "2048"]


@pytest.mark.slow
def test_a_live_tokenizer_alone_says_whether_type_ids_are_wanted():
    transformers = pytest.importorskip("transformers")
    live = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True)
    batch = tokmap.load(live).encode_batch(["a"], ["b"])
    assert batch.type_ids.any()
    assert batch.model_inputs().keys() == live("a", "b").keys()


def test_a_path_has_no_revision(folder):
    with pytest.raises(tokmap.TokmapError, match="revision is for Hub names"):
        tokmap.load(folder, revision="main")


def test_the_vocabulary():
    tokenizer = reference("gpt2")
    assert repr(tokenizer) == "<Tokenizer: tokenizers BPE, 50257 ids>"
    assert (tokenizer.token_to_id("Ġthe"), tokenizer.id_to_token(262)) == (262, "Ġthe")
    assert tokenizer.token_to_id(" the") is None
    with pytest.raises(tokmap.TokmapError, match="50257"):
        tokenizer.id_to_token(50257)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe{}", "not UTF-8"),
        (b"[1]", "no model"),
        (b'{"model": {"type": "Magic", "vocab": {}}}', "cannot read this tokenizer"),
        (
            b'{"model": {"type": "WordLevel", "vocab": {"a": 4000000000}, "unk_token": "a"}}',
            "limit",
        ),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(tokmap.TokmapError, match=message):
        tokmap.load(tmp_path)


def test_a_file_of_the_newer_generation(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "2.0", "model": model}))
    if OLD_ENGINE:
        with pytest.raises(tokmap.TokmapError, match=r"0\.23 cannot read"):
            tokmap.load(tmp_path)
    else:
        assert tokmap.load(tmp_path).encode("b").char_spans.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("./nowhere", FileNotFoundError),
        ("a/b/c d", FileNotFoundError),
        (None, TypeError),
        (b"x", TypeError),
    ],
)
def test_bad_sources(source, kind):
    with pytest.raises(kind) as caught:
        tokmap.load(source)
    assert isinstance(caught.value, tokmap.TokmapError)


def test_a_text_that_the_engine_refuses_is_named(tmp_path):
    model = {"type": "Unigram", "vocab": [["a", -1.0]], "unk_id": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    with pytest.raises(tokmap.TokmapError, match="row 2 of pairs"):
        tokmap.load(tmp_path).encode_batch(["a"] * 4, ["a", "a", "b", "a"])


@pytest.mark.parametrize("name", ["bert", "chess:uci"])
def test_several_end_tokens_are_kept_by_copies(name):
    ends = ["[SEP]", "fox", "[SEP]"] if name == "bert" else ["<eos>", "e2e4"]
    tokenizer = tokmap.load(source(name) if name == "bert" else name, eos_token=ends)
    ids = tuple(map(tokenizer.token_to_id, ends[:2]))
    assert tokenizer.eos_id == ids[0]
    assert ends[1] in tokenizer.special_tokens
    copy, batch = pickle.loads(pickle.dumps((tokenizer, tokenizer.encode_batch(["a"]))))
    assert copy._vocabulary.end_ids == batch._columns.vocabulary.end_ids == ids


def write_configs(folder, **configs):
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))


def test_end_tokens_come_from_the_configs_unless_chosen(folder):
    write_configs(
        folder,
        tokenizer_config={"eos_token": "[SEP]"},
        config={"eos_token_id": [101, 102]},
        generation_config={"eos_token_id": [102, 1012]},
    )
    tokenizer = tokmap.load(folder)
    assert pickle.loads(pickle.dumps(tokenizer))._vocabulary.end_ids == (102, 101, 1012)
    assert tokenizer.encode("a.").words == ["a", "."]
    assert tokmap.load(folder, eos_token=["[MASK]"])._vocabulary.end_ids == (103,)
    for bad in ([], ["[SEP]", 3], ["[SEP]", "no such"]):
        with pytest.raises(tokmap.TokmapError, match="eos_token"):
            tokmap.load(folder, eos_token=bad)


def added(content, special):
    flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": content, "special": special, **flags}


LEFT = {"direction": "Left", "pad_id": 103, "pad_token": "[MASK]", "pad_type_id": 0}
LISTED = {"30522": added("<new>", False), "30523": added("<end>", True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("padding", "config"),
    [
        (LEFT, {}),
        (LEFT, {"padding_side": "right", "pad_token": "[PAD]"}),
        (None, {"pad_token": "<fill>"}),
        (None, {"added_tokens_decoder": LISTED, "pad_token": "[PAD]", "eos_token": "<end>"}),
        (None, {"extra_special_tokens": {"image_token": "<image>"}, "pad_token": "[PAD]"}),
        (None, {"extra_special_tokens": {"pad_token": "[MASK]"}}),
        (None, {"additional_special_tokens": ["<image>", "fox"], "pad_token": "[PAD]"}),
    ],
)
def test_a_folder_gives_what_auto_tokenizer_finds(folder, padding, config):
    transformers = pytest.importorskip("transformers")
    definition = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    definition["padding"] = padding and {"strategy": "BatchLongest", **padding}
    template = "{{ image_token }}{{ eos_token }}{{ messages[0].content }}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **config}
    write_configs(folder, tokenizer=definition, tokenizer_config=config)
    live, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), tokmap.load(folder)
    texts = ["a <image> <new> fox<end><fill>", "b"]
    batch = tokenizer.encode_batch(texts, padding=True)
    assert batch.matrix("ids").tolist() == live(texts, padding=True)["input_ids"]
    assert (tokenizer.pad_id, tokenizer.eos_id) == (live.pad_token_id, live.eos_token_id)
    assert tokenizer.special_tokens == tokmap.load(live).special_tokens
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.encode_chat(chat).texts == [live.apply_chat_template(chat, tokenize=False)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_type", "side"),
    [
        ("LlamaTokenizer", "llama", "left"),
        ("LlamaTokenizerFast", "phi3", "right"),
        ("PreTrainedTokenizerFast", "llama", "right"),
        (None, "gemma2", "left"),
    ],
)
def test_a_class_has_its_own_padding_side(tmp_path, kind, model_type, side):
    shutil.copyfile(tokenizer_file("phi3"), tmp_path / "tokenizer.json")
    config = {"tokenizer_class": kind} if kind else {}
    write_configs(tmp_path, tokenizer_config=config, config={"model_type": model_type})
    assert tokmap.load(tmp_path)._vocabulary.padding_side == side
    auto = pytest.importorskip("transformers", "5").AutoTokenizer
    assert auto.from_pretrained(tmp_path).padding_side == side


def test_the_chat_template_of_a_processor(folder):
    write_configs(folder, chat_template={"chat_template": "[CLS]{{ messages[0].content }}"})
    assert tokmap.load(folder).encode_chat([{"role": "user", "content": "a"}]).texts == ["[CLS]a"]


@pytest.mark.slow
def test_padding_has_the_type_that_a_live_tokenizer_gives_it():
    transformers = pytest.importorskip("transformers")
    live = transformers.AutoTokenizer.from_pretrained(source("bert"))
    live._pad_token_type_id = 3  # as XLNet's class does
    batch = pickle.loads(pickle.dumps(tokmap.load(live).encode_batch(["a b", "c"], ["d", "e"])))
    expected = live(["a b", "c"], ["d", "e"], padding=True)["token_type_ids"]
    assert batch.pad().model_inputs()["token_type_ids"].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "model_type"),
    [
        ("phi3", {"tokenizer_class": "GemmaTokenizer"}, "gemma3"),
        ("phi3", {"tokenizer_class": "LlamaTokenizerFast"}, "phi3"),
        ("phi3", {"model_input_names": ["input_ids", "token_type_ids"]}, "phi3"),
        ("bert", {}, "bert"),
        ("bert", {"tokenizer_class": "ElectraTokenizer"}, "electra"),
        ("bert", {"tokenizer_class": "DistilBertTokenizer"}, "distilbert"),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}, "modernbert"),
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}, "bert"),
    ],
)
def test_files_give_type_ids_only_where_auto_tokenizer_does(name, config, model_type, tmp_path):
    # In transformers 4 the generic class gives type ids, which ModernBERT does not take.
    transformers = pytest.importorskip("transformers", "5" if model_type == "modernbert" else None)
    shutil.copyfile(tokenizer_file(name), tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("a", "b")
    batch = tokmap.load(tmp_path).encode_batch(["a"], ["b"])
    assert batch.type_ids.any()
    assert ("token_type_ids" in batch.model_inputs()) == ("token_type_ids" in expected)


@pytest.mark.parametrize(("name", "expected"), [("phi3", False), ("albert", True)])
def test_a_lone_file_gives_type_ids_only_with_a_template_like_berts(name, expected):
    inputs = reference(name).encode_batch(["a"], ["b"]).model_inputs()
    assert ("token_type_ids" in inputs) == expected


@pytest.mark.slow
def test_a_model_that_has_only_a_word_list():
    transformers = pytest.importorskip("transformers")
    name, text = "dslim/bert-base-NER", "Wolfgang lives in Zürich"
    encoding, live = (
        tokmap.load(name).encode(text),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    assert (encoding.ids.tolist(), encoding.words) == (live.encode(text), text.split())


def test_a_folder_with_settings_but_no_vocabulary(tmp_path):
    write_configs(tmp_path, config={"model_type": "bert"})
    with pytest.raises(tokmap.TokmapError, match=r"has no tokenizer\.json"):
        tokmap.load(tmp_path)


def test_the_timestamps_of_whisper_are_special():
    whisper = tokmap.load("openai/whisper-tiny")
    ids = whisper.encode("<|0.00|> Hello there<|1.20|>", add_special_tokens=False).ids
    batch = whisper.align([ids])
    assert batch.words(0) == ["Hello", "there"]
    assert batch.special_mask.tolist() == [True, False, False, True]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_does_not_wait_for_threads_that_it_lacks():
    code = f"""
import os, signal, tokenizers, tokmap
def in_worker(encode):
    if not os.fork():
        signal.alarm(20)
        encode(["a b", "c"] * 300)
        os._exit(0)
    assert os.wait()[1] == 0
file = {tokenizer_file("bert")!r}
ours, theirs = tokmap.load(file), tokenizers.Tokenizer.from_file(file)
in_worker((theirs if {OLD_ENGINE} else theirs.compile()).encode_batch)
ours.encode_batch(["d e", "f"], cache=False)
in_worker(lambda texts: ours.encode_batch(texts, cache=False).char_spans)
"""
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "true"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.slow
def test_named_tokens_that_the_file_lacks_are_numbered_as_auto_tokenizer_does(tmp_path):
    transformers = pytest.importorskip("transformers", "5")
    shutil.copy(tokenizer_file("pythia"), tmp_path / "tokenizer.json")
    config = {"image_token": "<i>", "mask_token": "<m>", "pad_token": "<p>", "sep_token": "<s>"}
    for more in (config, {"model_specific_special_tokens": {"image_token": "<i>"}}):
        written = {"tokenizer_class": "PreTrainedTokenizerFast", **more}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(written))
        expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("<i><m><p><s>")
        assert tokmap.load(tmp_path).encode("<i><m><p><s>").ids.tolist() == expected["input_ids"]
