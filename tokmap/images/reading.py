"""Whatever a caller gives as an image, as a Pillow image."""

import base64
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from tokmap._arrays import to_numpy
from tokmap._errors import (
    InputError,
    InputTypeError,
    MissingFileError,
    TokmapError,
    TooLargeError,
    import_extra,
)

# A processor that scales the short side up would make gigabytes of a thinner image.
MAX_ASPECT_RATIO = 1000
CHANNEL_COUNTS = (1, 3, 4)


def read_image(given: Any, place: str) -> Any:
    """`place` names it in errors, as in "image 0 of row 2".

    As in transformers, a file is turned upright by its EXIF tag, and an open image is not.
    """
    pillow = import_extra("PIL.Image", "images")
    try:
        if isinstance(given, pillow.Image):
            return _checked(given, place)
        if isinstance(given, str | os.PathLike | bytes):
            with pillow.open(_file_of(given, place)) as image:
                upright = import_extra("PIL.ImageOps", "images").exif_transpose
                # Without its alpha, black ink on a clear ground would be all black.
                mode = "RGBA" if _checked(image, place).has_transparency_data else "RGB"
                return upright(image).convert(mode)
        if hasattr(given, "shape"):
            return _checked(pillow.fromarray(_channels_last(given, place)), place)
    except TokmapError:
        raise
    except pillow.DecompressionBombError as error:
        raise TooLargeError(f"{place} is too large, so scale it down: {error}") from None
    except FileNotFoundError:
        raise MissingFileError(f"{place} names no file: {str(given)[:200]!r}") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow's decoders raise all three
        raise InputError(f"{place} is broken, empty or no image: {error}") from None
    raise InputTypeError(
        f"{place} is of type {type(given).__name__}, not a Pillow image, an array, a path or bytes"
    )


def _file_of(given: str | os.PathLike[str] | bytes, place: str) -> Any:
    if isinstance(given, bytes):
        return io.BytesIO(given)
    if isinstance(given, str) and given.lower().startswith("data:"):
        return io.BytesIO(base64.b64decode(given.partition(",")[2]))
    if isinstance(given, str) and "://" in given:
        raise InputError(
            f"{place} is a URL, and tokmap downloads no image. Load it first: "
            f"transformers.image_utils.load_image({given!r})"
        )
    return Path(given).expanduser()


def _channels_last(given: Any, place: str) -> Any:
    pixels = to_numpy(place, given)
    if pixels.dtype != np.uint8:
        raise InputTypeError(f"{place} holds {pixels.dtype}: pass uint8, from 0 to 255")
    if not pixels.size:
        raise InputError(f"{place} is empty: its shape is {pixels.shape}")
    if pixels.ndim == 2:
        return pixels
    is_first, is_last = (pixels.shape[axis] in CHANNEL_COUNTS for axis in (0, -1))
    if pixels.ndim != 3 or is_first == is_last:
        raise InputError(
            f"{place} has shape {pixels.shape}, which does not show one image with its channels "
            "first or last: pass a Pillow image. Video is not supported"
        )
    pixels = np.moveaxis(pixels, 0, -1) if is_first else pixels
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def _checked(image: Any, place: str) -> Any:
    """Decodes the image, but only after its size has passed."""
    (width, height), limit = image.size, import_extra("PIL.Image", "images").MAX_IMAGE_PIXELS
    size = f"{width} by {height} pixels"
    if not width or not height:
        raise InputError(f"{place} is empty: it has {size}")
    if limit and width * height > limit:
        raise TooLargeError(
            f"{place} has {size}, more than PIL.Image.MAX_IMAGE_PIXELS ({limit:,}): scale it down"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"{place} has {size}, which is too thin to be resized: crop or pad it")
    if image.mode[0] in "IF":  # converting these clips every value over 255 to white
        raise InputError(f"{place} has more than 8 bits a pixel: scale it to uint8, from 0 to 255")
    image.load()
    return image
