import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference


def texts_of(tree, kind):
    return ["".join(each.itertext()) for each in tree.iterfind(f".//*[@class='{kind}']")]


def test_tokens_are_coloured_within_words(parse):
    tree = parse(reference("bert").encode("Tokenizers don't", "Ok")._repr_html_())
    words = tree.findall(".//*[@class='word']")
    assert [texts_of(word, "token") for word in words] == [
        ["Token", "izer", "s"],
        ["don", "'", "t"],
        ["Ok"],
    ]
    assert texts_of(tree, "chip") == ["[CLS]", "[SEP]", "[SEP]"]
    assert len({token.get("style") for token in words[0]}) == 3
    assert words[0][1].get("title") == "2: ##izer (id 17629)"


def test_a_token_in_two_words_has_one_colour(parse):
    tree = parse(reference("gpt2").encode('."')._repr_html_())
    first, second = tree.findall(".//*[@class='word']/*")
    assert (first.text, second.text) == (".", '"')
    assert first.attrib == second.attrib


def test_a_character_of_several_tokens_is_striped(parse):
    (token,) = parse(reference("gpt2").encode("東")._repr_html_()).findall(".//*[@class='token']")
    assert token.text == "東"
    assert token.get("style").count("#") == len(token.get("title").split("\n")) == 2


def test_unknown_and_invented_tokens_stand_out(parse):
    tree = parse(reference("t5").encode("東 is")._repr_html_())
    assert texts_of(tree, "token unknown") == ["東"]
    assert texts_of(tree, "chip") == ["▁", "</s>"]


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
@given(st.lists(st.sampled_from(["<script>", "</p>", '"', "&lt;", " ", "a", "東", "שלום", "$"])))
def test_the_text_is_all_there_and_stays_text(parse, name, parts):
    text = "".join(parts).strip()
    tree = parse(reference(name).encode(text, add_special_tokens=False)._repr_html_())
    assert {each.tag for each in tree.iter()} <= {"root", "style", "div", "p", "span", "bdi"}
    for chip in tree.iter("bdi"):
        chip.text = ""
    assert "".join(tree.find(".//p").itertext()) == text


def test_rows_have_their_own_direction_and_padding_is_one_chip(parse):
    batch = reference("mbert").encode_batch(["שלום", "a b c d e f"], padding=True)
    tree = parse(batch._repr_html_())
    assert [row.get("dir") for row in tree.iter("p")] == ["rtl", "ltr"]
    assert texts_of(tree.find(".//p"), "chip")[-1] == f"[PAD] × {(batch.ids == 0).sum()}"


def test_long_batches_and_rows_are_abridged(parse):
    batch = reference("gpt2").encode_batch(["a " * 999 + "a", *(f"row {i}" for i in range(1, 500))])
    tree = parse(batch._repr_html_())
    rows = ["".join(row.itertext()) for row in tree.iter("p")]
    assert rows[0].endswith("a … 904 more tokens")
    assert rows[1:] == [f"row {i}" for i in (1, 2, 3, 4, 5, 6, 7, 498, 499)]
    assert "… 490 more rows" in texts_of(tree, "note")


def test_a_huge_token_is_abridged():
    assert len(reference("bert").encode("x" * 200_000)._repr_html_()) < 50_000


def test_empty_batches_and_rows_draw():
    assert "Batch of 0 rows" in reference("gpt2").encode_batch([])._repr_html_()
    assert "Batch of 1 row, 0 tokens" in reference("gpt2").encode_batch([""])._repr_html_()
