import pickle
import pickletools

import pytest

import tokmap
from tests.backends.engines import tiktoken_encoding
from tests.support import data_path, source

SOURCES = {
    "tokenizers": lambda: source("bert"),
    "tiktoken": lambda: "tiktoken:" + tiktoken_encoding("cl100k_base").name,
    "rwkv": lambda: f"rwkv:{next(data_path('rwkv').glob('*.txt'))}",
    "uci": lambda: "chess:uci",
    "san": lambda: "chess:san",
    "bpe": lambda: f"chess:bpe:{data_path('chess/bpe-standin.tokenizer.json')}",
}


@pytest.mark.parametrize("engine", SOURCES)
def test_a_pickle_is_one_function_and_plain_data(engine):
    live = tokmap.load(SOURCES[engine]())
    pickled = pickle.dumps(live, protocol=3)
    named = [name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    assert named == ["tokmap.tokenizer.pickles unpickle_tokenizer"]
    copy = pickle.loads(pickled)
    assert (type(copy), repr(copy), copy.pad_id) == (type(live), repr(live), live.pad_id)
    assert copy.encode("e2e4 e7e5").tokens == live.encode("e2e4 e7e5").tokens


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "version 2"), ({"engine": "new"}, "'new'")]
)
def test_a_newer_pickle_is_refused_by_name(change, message):
    unpickle, (state,) = tokmap.load("chess:san").__reduce__()
    with pytest.raises(tokmap.TokmapError, match=message):
        unpickle({**state, **change})
