import json
import re

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.backends.engines import BPE_FILE, game_text, games, id_rows, other_engine
from tests.support import OLD_ENGINE, data_path


def parity():
    return json.loads(data_path("chess/parity.json").read_text())


def joined(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=12).map("".join)


def test_ids_are_those_that_the_models_expect():
    uci, san = other_engine("uci"), other_engine("san")
    assert (uci.vocab_size, san.vocab_size) == (2030, 35)
    for game in parity()["games"]:
        facts = (game[key] for key in ("uci", "white_elo", "black_elo", "result"))
        assert uci.encode_game(*facts).ids.tolist() == game["uci_ids"]
        if "san_ids" in game:
            assert san.encode(game_text(game, "san")).ids.tolist() == game["san_ids"]
    for move, id_ in parity()["promotion_ids"].items():
        assert uci.token_to_id(move) == uci.find_token_id(move) == id_


@pytest.mark.parametrize("form", ["uci", "san", "bpe"])
def test_every_game_round_trips_with_its_moves_as_words(form):
    tokenizer, texts = other_engine(form), [game_text(game, form) for game in games()]
    batch = tokenizer.encode_batch(texts)
    assert len(batch) == 2963
    assert tokenizer.decode_batch(id_rows(batch)) == texts
    assert (np.diff(batch.word_token_offsets) > 0).all()
    for row, game in enumerate(games()):
        moves = re.sub(r"\d+\.", "", game["san"]) if form == "san" else game["uci"]
        assert batch.words(row) == moves.split()
        assert len(moves.split()) == len(game["uci"].split())


def test_bpe_ids_are_the_engines_and_a_token_may_span_moves():
    own = tokenizers.Tokenizer.from_file(str(data_path(BPE_FILE)))
    texts = [game_text(game, form) for game in games()[:100] for form in ("bpe", "uci")]
    expected = (own if OLD_ENGINE else own.compile()).encode_batch(texts)
    assert id_rows(other_engine("bpe").encode_batch(texts)) == [row.ids for row in expected]
    opening = other_engine("bpe").encode("e2e4e7e5")
    assert opening.tokens == ["e2e4e7e5"]
    assert opening.word_to_tokens([0, 1]).tolist() == [[0, 1], [0, 1]]


@given(joined("e2e4", "a7a8", "b7", "b", "q", "n", "8", "9", "é", " ", "\u3000", "<eos>"))
def test_finding_joined_moves(text):
    expected = re.findall(r"(?:[a-h][1-8]){2}(?:[qrn]|b(?![0-9]))?", text)
    assert other_engine("bpe").encode(text).words == expected


@given(joined("1", "23", ".", "...", "e4", "O-O", "0-0", "1-0", "1/2-1/2", "+", " ", " "))
def test_finding_san_moves(text):
    bare = (re.sub(r"^\d*\.+", "", run) for run in text.split())
    expected = [move for move in bare if move[:1].isalpha() or move.startswith("0-0")]
    assert other_engine("san").encode(text).words == expected


@given(joined("e2e4", "a7a8", "q", "é", " ", " ", "\n", "\u3000", "<bos>", "<unk>"), st.booleans())
def test_uci_has_one_token_per_run(text, splits):
    tokenizer, runs = other_engine("uci"), list(re.finditer(r"\S+", text))
    encoding = tokenizer.encode(text, split_special_tokens=splits)
    is_special = [run[0] in tokenizer.special_tokens and not splits for run in runs]
    known = {"e2e4", "a7a8", "a7a8q", *([] if splits else ["<bos>"])}
    assert encoding.tokens == [run[0] if run[0] in known else "<unk>" for run in runs]
    assert encoding.char_spans.tolist() == [list(run.span()) for run in runs]
    assert encoding.special_mask.tolist() == is_special
    assert encoding.words == [r[0] for r, skip in zip(runs, is_special, strict=True) if not skip]
    by_tokenizer = tokenizer.encode(text, split_special_tokens=splits, words="tokenizer")
    assert by_tokenizer.word_ids.tolist() == list(range(len(runs)))


def test_decoding_ids_outside_the_vocabulary():
    assert other_engine("uci").decode([1, 997, 2030, -1, 2**40]) == "<bos> e2e4 <unk> <unk> <unk>"
    assert other_engine("bpe").decode(np.array([32, 10**6])) == "e4<unk>"
    assert other_engine("san").decode_batch([[1, 29, 35, 12, -1, 2, 0], [99]]) == ["e4", ""]


def test_generated_ids_find_their_moves():
    san = other_engine("san")
    assert san.align([san.encode("1.e4 e5 2.Nf3 1-0").ids]).words(0) == ["e4", "e5", "Nf3"]
    assert other_engine("uci").align([[1, 14, 37, 997, 1164, 5, 2]]).words(0) == ["e2e4", "e7e5"]


def test_san_wraps_each_text_of_a_pair():
    pair = other_engine("san").encode("e4", "d5")
    assert pair.tokens == ["<bos>", "e", "4", "<eos>", "<bos>", "d", "5", "<eos>"]


def test_a_character_outside_san_is_named():
    with pytest.raises(ValueError, match=r"row 1 of pairs: .* not '♘', at character 2"):
        other_engine("san").encode_batch(["e4", "e4"], ["e5", "1.♘f3!"])


@pytest.mark.parametrize("source", ["chess:pgn", "chess:bpe", "chess:uci:x", "rwkv:"])
def test_an_unknown_form_lists_the_known(source):
    with pytest.raises(ValueError, match="none of rwkv:PATH, chess:uci, chess:san"):
        tokmap.load(source)
