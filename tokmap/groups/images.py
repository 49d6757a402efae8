"""Groups of an image's tokens: whole images, patches, and regions that the caller draws."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tokmap._arguments import check_integer
from tokmap._arrays import on_host
from tokmap._errors import InputError, InputTypeError, OutOfRangeError
from tokmap.batch.images import PlacedImage, placed_images, row_images
from tokmap.groups.grouping import Grouping
from tokmap.groups.plan import Plan
from tokmap.text.ragged import Array, offsets_of, owners
from tokmap.text.texts import list_rows

if TYPE_CHECKING:
    from tokmap.batch.batch import Batch

# A smaller share of a patch is a rounding error of boxes that only touch.
LEAST_SHARE = 1e-9


def by_image(batch: Batch, sequence: int | None) -> Grouping:
    images = _images_of(batch)
    boxes = [np.array([[0.0, 0.0, *image.picture.size]]) for image in images]
    sizes = [len(image.tokens) for image in images]
    grouping = _grouping(batch, images, boxes, sizes, [image.tokens for image in images])
    return replace(grouping, names=[f"image {image.number}" for image in images])


def by_patch(batch: Batch, sequence: int | None) -> Grouping:
    images = _images_of(batch)
    tokens, boxes = zip(*(_patches(batch, image) for image in images), strict=True)
    return _grouping(batch, images, boxes, np.ones(sum(map(len, tokens)), int), tokens)


def by_regions(batch: Batch, boxes: Any, number: int, labels: Any) -> tuple[Grouping, Plan]:
    number, rows = check_integer("image", number), list_rows(on_host(boxes), "boxes")
    if len(rows) != len(batch):
        raise InputError(
            f"boxes has {len(rows)} items, but needs an (n, 4) array for each of the batch's "
            f"{len(batch)} rows"
        )
    held = {image.row: image for image in _images_of(batch) if image.number == number}
    regions = [_check_boxes(given, held.get(row), row, number) for row, given in enumerate(rows)]
    sizes, tokens, weights = [np.empty(0, int)], [np.empty(0, int)], [np.empty(0)]
    for row, image in held.items():
        patch_tokens, patches = _patches(batch, image)
        shares = shares_inside(patches, regions[row])
        is_inside = shares > LEAST_SHARE
        sizes.append(is_inside.sum(axis=1))
        tokens.append(patch_tokens[is_inside.nonzero()[1]])
        weights.append(shares[is_inside])
    chosen, counts = [regions[row] for row in held], np.concatenate(sizes)
    grouping = _grouping(batch, held.values(), chosen, counts, tokens)
    if labels is not None:
        grouping = replace(grouping, names=_check_labels(labels, regions))
    token_offsets, group_rows = batch._columns.tokens.row_offsets, owners(grouping.row_offsets)
    positions = grouping.tokens - token_offsets[group_rows[grouping.groups]]
    entries = offsets_of(counts), positions, np.concatenate(weights)
    return grouping, Plan(token_offsets, grouping.row_offsets, *entries)


def shares_inside(patches: Array, regions: Array) -> Array:
    """(regions, patches): how much of each patch's area lies in each region."""
    lows = np.maximum(regions[:, None, :2], patches[:, :2])
    highs = np.minimum(regions[:, None, 2:], patches[:, 2:])
    shares = (highs - lows).clip(min=0) / (patches[:, 2:] - patches[:, :2])
    return np.asarray(shares.prod(axis=2))


def box_names(boxes: Array) -> list[str]:
    """Labels for rows of (image, left, top, right, bottom)."""
    return ["image {:g} ({:g}, {:g}, {:g}, {:g})".format(*box) for box in boxes.round(1).tolist()]


def _images_of(batch: Batch) -> list[PlacedImage]:
    if not batch.has_images:
        raise InputError(
            "this batch has no images: pass them in a chat's content parts, or as images="
        )
    return list(placed_images(batch._columns))


def _patches(batch: Batch, image: PlacedImage) -> tuple[Array, Array]:
    """The tokens that stand for pixels, and their boxes."""
    boxes = image.picture.boxes
    if boxes is None:
        made = row_images(batch._columns)[image.row]
        assert made is not None
        raise InputError(
            f"tokmap has not verified which pixels a token stands for under {made.processor} with "
            f"{made.image_processor} as it is set up, so row {image.row} has no patches or "
            "regions. groups('image') works"
        )
    has_pixels = ~np.isnan(boxes[:, 0])
    return image.tokens[has_pixels], boxes[has_pixels]


def _grouping(
    batch: Batch, images: Iterable[PlacedImage], boxes: Any, sizes: Any, tokens: Any
) -> Grouping:
    """`boxes` has an array for each image, and `sizes` the count of `tokens` in each group."""
    places = np.array([(image.row, image.number) for image in images], int).reshape(-1, 2)
    rows, numbers = places.repeat(list(map(len, boxes)), axis=0).T
    return Grouping(
        offsets_of(np.bincount(rows, minlength=len(batch))),
        owners(offsets_of(sizes)),
        np.concatenate(tokens),
        boxes=np.column_stack([numbers, np.concatenate([np.empty((0, 4)), *boxes])]),
    )


def _check_boxes(given: Any, image: PlacedImage | None, row: int, number: int) -> Array:
    try:
        boxes = np.asarray(on_host(given), np.float64)
    except (TypeError, ValueError):
        raise InputTypeError(f"row {row} of boxes is not an (n, 4) array of numbers") from None
    if boxes.shape in ((0,), (0, 4)):
        return np.empty((0, 4))
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise InputError(
            f"row {row} of boxes has shape {boxes.shape}, but each row needs an (n, 4) array of "
            "(left, top, right, bottom)"
        )
    if image is None:
        raise OutOfRangeError(f"row {row} has no image {number}, so its boxes must be empty")
    width, height = image.picture.size
    for box in boxes[~(boxes[:, :2] < boxes[:, 2:]).all(axis=1)].tolist():
        raise InputError(
            f"row {row} has the box {box}, which has no area as (left, top, right, bottom)"
        )
    if boxes.max() <= 1 < min(width, height):
        raise InputError(
            f"the boxes of row {row} all lie in the first pixel, so they seem to be fractions: "
            f"multiply them by the size of its image {number}, {width} by {height} pixels"
        )
    is_outside = (boxes < 0) | (boxes > np.multiply([width, height] * 2, 1 + LEAST_SHARE))
    for box in boxes[is_outside.any(axis=1)].tolist():
        raise OutOfRangeError(
            f"row {row} has the box {box}, outside its image {number} of {width} by {height} pixels"
        )
    return boxes


def _check_labels(labels: Any, regions: list[Array]) -> list[str]:
    """One list for all rows that have boxes, or a list for each row."""
    rows = list_rows(labels, "labels")
    if all(isinstance(each, str) for each in rows):
        rows = [rows if len(boxes) else [] for boxes in regions]
    if len(rows) != len(regions):
        raise InputError(f"labels has {len(rows)} rows, but the batch has {len(regions)}")
    names: list[str] = []
    for row, (given, boxes) in enumerate(zip(rows, regions, strict=True)):
        own = list_rows(given, f"row {row} of labels")
        if len(own) != len(boxes) or not all(isinstance(each, str) for each in own):
            raise InputError(f"row {row} needs a string for each of its {len(boxes)} boxes: {own}")
        names += map(str, own)
    return names
