"""The engines beside Hugging Face's, and the chess games."""

import functools
import json
from itertools import pairwise

import pytest
from hypothesis import strategies as st

import tokmap
from tests.support import data_path

RWKV_FILE = "rwkv/rwkv_vocab_v20230424.txt"
BPE_FILE = "chess/bpe-standin.tokenizer.json"

awkward_text = st.lists(
    st.text(max_size=4)
    | st.sampled_from([" ", "  ", "\n", "\r\n", " the", "'S", "123", "中", "😀", "e\u0301", "\0"])
    | st.sampled_from(["<|endoftext|>", "<|endofprompt|>", "<|", "-" * 70, " " * 130]),
    max_size=10,
).map("".join)


@functools.cache
def other_engine(name):
    """The tokenizer for a tiktoken encoding's name, "rwkv", "uci", "san" or "bpe"."""
    if name == "rwkv":
        return tokmap.load(f"rwkv:{data_path(RWKV_FILE)}")
    if name == "bpe":
        return tokmap.load(f"chess:bpe:{data_path(BPE_FILE)}")
    if name in ("uci", "san"):
        return tokmap.load(f"chess:{name}")
    tiktoken_encoding(name)
    return tokmap.load(f"tiktoken:{name}")


def tiktoken_encoding(name):
    data_path("tiktoken")
    return pytest.importorskip("tiktoken").get_encoding(name)


@functools.cache
def games():
    return list(map(json.loads, data_path("chess/games.jsonl").read_text().splitlines()))


def game_text(game, form):
    """A game as the models of this form read it."""
    if form == "san":
        return f"{game['san']} {game['result']}"
    return game["uci"].replace(" ", "") if form == "bpe" else game["uci"]


def id_rows(batch):
    ids, offsets = batch.ids.tolist(), batch.row_offsets.tolist()
    return [ids[start:stop] for start, stop in pairwise(offsets)]
