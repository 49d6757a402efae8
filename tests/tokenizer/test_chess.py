import pickle

import numpy as np
import pytest

import tokmap
from tests.backends.engines import games, id_rows, other_engine


@pytest.fixture
def uci():
    return other_engine("uci")


def test_a_game_frames_its_moves_with_inserted_tokens(uci):
    game = pickle.loads(pickle.dumps(uci)).encode_game(["e2e4", "oops"], 1850, 999, " 1/2-1/2\n")
    assert game.tokens == ["<bos>", "<w1800>", "<b0900>", "e2e4", "<unk>", "<1/2>", "<eos>"]
    assert game.words == ["e2e4", "oops"]
    assert game.word_ids.tolist() == [-1, -1, -1, 0, 1, -1, -1]
    assert game.sequence_ids.tolist() == [-1, -1, -1, 0, 0, -1, -1]
    assert game.special_mask.tolist() == [True, True, True, False, False, True, True]
    assert game.char_spans[2:6].tolist() == [[-1, -1], [0, 4], [5, 9], [-1, -1]]
    assert uci.decode(game.ids[:4], skip_special_tokens=True) == "e2e4"


@pytest.mark.parametrize(
    ("elo", "token"),
    [(-5, 600), (699, 600), (700, 700), (np.int16(3199), 3100), (9999, 3200), (1499.9, 1400)],
)
def test_ratings_are_clamped_and_floored(uci, elo, token):
    tokens = uci.encode_game("", elo, elo, "0-1").tokens
    assert tokens == ["<bos>", f"<w{token:04}>", f"<b{token:04}>", "<0-1>", "<eos>"]


@pytest.mark.parametrize("max_length", range(9))
def test_a_long_game_keeps_its_first_ids(uci, max_length):
    game = uci.encode_game("e2e4 e7e5", 1200, 800, "1-0", max_length)
    assert game.ids.tolist() == [1, 14, 37, 997, 1164, 5, 2][:max_length]
    assert game.words == ["e2e4", "e7e5"][: max(max_length - 3, 0)]


def test_every_game(uci):
    columns = [[game[k] for game in games()] for k in ("uci", "white_elo", "black_elo", "result")]
    whole, cut = uci.encode_games(*columns, max_length=None), uci.encode_games(*columns)
    assert uci.decode_batch(id_rows(whole), skip_special_tokens=True) == columns[0]
    assert whole.lengths.max() > 200
    assert id_rows(cut) == [ids[:200] for ids in id_rows(whole)]
    for row in [*range(0, len(cut), 100), whole.lengths.argmax()]:
        alone = uci.encode_game(*(column[row] for column in columns))
        assert alone.ids.tolist() == cut[row].ids.tolist()
        assert cut.words(row) == columns[0][row].split()[:197]


def test_one_value_serves_every_game(uci):
    batch = uci.encode_games(["e2e4", "", "e2e4"], 1200, np.array([800, 900, 1000]), "1-0")
    assert id_rows(batch) == [[1, 14, 37, 997, 5, 2], [1, 14, 38, 5, 2], [1, 14, 39, 997, 5, 2]]
    assert batch.pad().model_inputs()["input_ids"][1].tolist() == [1, 14, 38, 5, 2, 0]
    assert len(uci.encode_games([], [], [], [])) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["", ""], 1, 1, ["1-0", "*"]), r"row 1 of result must be one of '1-0'.* not '\*'"),
        ((["", ""], [1, float("nan")], 1, "1-0"), "row 1 of white_elo must be a rating, not nan"),
        (([""], 1, "?", "1-0"), r"black_elo must be a rating, not '\?'"),
        (([""], [1, 2], 1, "1-0"), "1 games, but 2 in white_elo"),
        ((["", None], 1, 1, "1-0"), "row 1 of moves is missing"),
        (([["e2e4", 7]], 1, 1, "1-0"), "row 0 of moves must hold UCI strings"),
        (("e2e4", 1, 1, "1-0"), "put it in a list"),
        (([""], 1, 1, "1-0", -1), "max_length must be"),
    ],
)
def test_bad_input_is_named(uci, arguments, message):
    with pytest.raises(tokmap.TokmapError, match=message):
        uci.encode_games(*arguments)
