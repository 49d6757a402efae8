import re

import numpy as np
import pytest

import tokmap
from tests.support import reference


def shown(parse, picture):
    paragraph = parse(picture._repr_html_()).find(".//p")
    return "".join(paragraph.itertext()), list(paragraph.iter("span"))


def test_shade_follows_sign_and_size(parse):
    batch = reference("bert").encode_batch(["a", "The cat sat on it"])
    values = [[9, 0, 0, 0, 0], [1, -4, 2, np.nan, np.inf]]
    _, words = shown(parse, tokmap.shade_words(values, batch, row=-1))
    colours = [re.search(r"\((\d+),.*,(.*)\)", word.get("style")).groups() for word in words]
    assert [float(opacity) for _, opacity in colours] == [0.2, 0.8, 0.4, 0, 0.8]
    assert [int(red) > 200 for red, _ in colours[:3]] == [True, False, True]
    assert words[1].get("title") == "cat: -4"


@pytest.mark.parametrize(
    "text", ["Don't,  (ever).", "東京タワーは高い。", "ذهب الولد، ثم", '<script>"a"</script>&lt;']
)
@pytest.mark.parametrize("shared", ["split", "merge"])
def test_the_text_keeps_its_spacing_and_stays_text(parse, text, shared):
    groups = reference("gpt2").encode_batch([text]).groups(shared=shared)
    found, words = shown(parse, tokmap.shade_words(np.zeros(groups.mask.shape), groups))
    assert found == text
    assert [word.text for word in words] == groups.labels(0)


def test_pairs_and_kept_tokens(parse):
    batch = reference("bert").encode_batch(["Who?"], ["      Me."])
    assert shown(parse, tokmap.shade_words(np.ones(4), batch))[0] == "Who? ‖ Me."
    kept = tokmap.shade_words(np.ones(7), batch.groups(rest="keep"))
    assert shown(parse, kept)[0] == "[CLS] Who? [SEP] Me. [SEP]"


def test_a_row_may_come_padded_or_bare_or_as_a_tensor():
    torch = pytest.importorskip("torch")
    batch = reference("bert").encode_batch(["a b", "a b c"])
    tensor = torch.tensor([[1, 2, 99], [3, 4, 5]], dtype=torch.bfloat16, requires_grad=True)
    pages = {tokmap.shade_words(v, batch)._repr_html_() for v in ([1, 2], [1, 2, 0], tensor)}
    assert len(pages) == 1


def test_bad_arguments_name_the_cause():
    batch = reference("bert").encode_batch(["a b", "a b c"])
    with pytest.raises(ValueError, match=r"shape \(2, 5\), but these groups need \(2, 3\)"):
        tokmap.shade_words(np.ones((2, 5)), batch)
    with pytest.raises(TypeError, match="real numbers"):
        tokmap.shade_words(["x", "y"], batch)
    with pytest.raises(IndexError, match="row 2 is out of range"):
        tokmap.shade_words([1, 2], batch, 2)


def test_saving(tmp_path, parse):
    picture = tokmap.shade_words([1], reference("bert").encode_batch(["東"]))
    picture.save(tmp_path / "words.html")
    assert parse((tmp_path / "words.html").read_text("utf-8")).find(".//body//p/span").text == "東"
    with pytest.raises(tokmap.TokmapError, match=r"cannot write .*No such file"):
        picture.save(tmp_path / "absent" / "words.html")
