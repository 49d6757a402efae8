import io

import numpy as np
import pytest

import tokmap
from tests.support import reference

pyplot = pytest.importorskip("matplotlib.pyplot")
pyplot.switch_backend("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def labels(ticks):
    return [tick.get_text() for tick in ticks]


def test_the_rows_own_words_are_on_the_axes():
    queries = reference("bert").encode_batch(["a b c d", "Das Haus"])
    keys = reference("bert").encode_batch(["a b c d e", "The house"]).groups(rest="merge")
    matrix = np.arange(24.0).reshape(4, 6)
    _, given = pyplot.subplots()
    ax = tokmap.plot_attention(matrix, queries, 1, key_groups=keys, ax=given)
    assert ax is given
    np.testing.assert_array_equal(ax.images[0].get_array(), matrix[:2, :3])
    assert labels(ax.get_yticklabels()) == ["Das", "Haus"]
    assert labels(ax.get_xticklabels()) == ["The", "house", "[rest]"]


def test_signed_values_are_centred_on_zero():
    ax = tokmap.plot_attention([[-1, 3], [np.nan, 0]], reference("bert").encode_batch(["a b"]))
    assert ax.images[0].get_clim() == (-3, 3)


@pytest.mark.filterwarnings("error")
def test_labels_are_no_formulas():
    batch = reference("bert").encode_batch(["$\\nosuch$ \x1b שלום"], words="whitespace")
    ax = tokmap.plot_attention(np.eye(3), batch)
    ax.figure.savefig(io.BytesIO())
    assert labels(ax.get_yticklabels()) == ["$\\nosuch$", "\\x1b", "שלום"]


@pytest.mark.filterwarnings("error")  # matplotlib warns of each missing glyph
def test_an_installed_font_is_found_for_cjk():
    if not any("CJK" in name for name in pyplot.matplotlib.font_manager.get_font_names()):
        pytest.skip("needs a CJK font")
    ax = tokmap.plot_attention(np.eye(2), reference("bert").encode_batch(["東京"]))
    ax.figure.savefig(io.BytesIO())
    assert "CJK" in ax.get_yticklabels()[0].get_fontfamily()[-1]


@pytest.mark.parametrize("shape", [(4, 4), (2,), (1, 2, 2)])
def test_a_matrix_of_other_groups_is_refused(shape):
    with pytest.raises(ValueError, match="row 0 has 2 by 2 groups"):
        tokmap.plot_attention(np.ones(shape), reference("bert").encode_batch(["a b"]))
