import numpy as np
import pytest

import tokmap
from tests.images.support import noise, tiny


@pytest.fixture(scope="module")
def batch():
    """Gemma's tokens lie on a grid of 4 by 4, here of 20 by 10 pixels each in the last image."""
    texts = ["No image", "One <start_of_image> two <start_of_image>."]
    images = [[], [noise(30, 30), noise(80, 40)]]
    return tiny("gemma3")[0].encode_batch(texts, images=images, padding=True, padding_side="left")


def test_a_token_weighs_the_share_of_its_patch_inside_a_region(batch):
    boxes = [[0, 0, 80, 40], [10, 0, 40, 15], [20, 10, 40, 20]]
    regions = batch.regions([[], boxes], image=1, labels=["all", "part", "one"])
    patches = batch.groups("patch")
    positions = patches.positions()[1, patches.images[1] == 1]
    expected = np.zeros((3, 4, 4))
    expected[0], expected[1, :2, :2], expected[2, 1, 1] = 1, [[0.5, 1], [0.25, 0.5]], 1
    np.testing.assert_array_equal(regions.matrix("sum")[1][:, positions], expected.reshape(3, 16))
    assert regions.matrix("sum").sum() == expected.sum()
    assert (regions.labels(1), regions.counts.tolist()) == (["all", "part", "one"], [0, 3])
    assert regions.boxes[1].tolist() == boxes
    assert regions.images.tolist() == [[-1] * 3, [1] * 3]


def test_a_box_that_only_touches_a_patch_leaves_it_out():
    batch = tiny("idefics3")[0].encode_batch(["<image>"], images=[[noise(100, 100)]])
    boxes = batch.groups("patch").boxes[:, :144]  # the tiles', in twelfths
    assert ((batch.regions(boxes * (1 + 1e-15)).matrix() > 0).sum(axis=2) == 2).all()


def test_boxes_follow_their_groups(batch):
    patches = batch.groups("patch", rest="merge")
    assert patches.labels(1)[17] == "image 1 (20, 0, 40, 10)"
    chosen = patches.select([17, -1]).predicting()
    assert chosen.boxes[1].tolist() == [[20, 0, 40, 10], [-1] * 4]
    assert chosen.images.tolist() == [[-1, -1], [1, -1]]
    inside = batch.groups("patch", within=batch.regions([[], [[0, 0, 40, 10]]], image=1))
    assert inside.boxes[1].tolist() == [[0, 0, 20, 10], [20, 0, 40, 10]]
    assert (batch.groups().boxes == -1).all()


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        (
            [[], [[0, 0, 31, 10]]],
            r"row 1 has the box \[0.0, 0.0, 31.0, 10.0\], outside .* 30 by 30",
        ),
        ([[], [[-1, 0, 5, 5]]], "row 1 .* outside"),
        ([[], [[0, 0, 0.5, 1]]], "row 1 .* fractions: multiply .* 30 by 30"),
        ([[], [[5, 5, 5, 9]]], "row 1 .* no area"),
        ([[], [[0, 0, np.nan, 9]]], "row 1 .* no area"),
        ([[], [0, 0, 5, 5]], r"row 1 of boxes has shape \(4,\)"),
        ([[[0, 0, 5, 5]], []], "row 0 has no image 0"),
        ([[[0, 0, 5, 5]]], "each of the batch's 2 rows"),
    ],
)
def test_bad_boxes_name_their_row(batch, boxes, cause):
    with pytest.raises(tokmap.TokmapError, match=cause):
        batch.regions(boxes)
