"""Decoding and resizing images, in parallel."""

import hashlib
import io
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from infocensor.support.errors import InputError
from infocensor.support.pictures import framed, on_white

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MAX_PIXELS, MAX_ASPECT = 25_000_000, 200


class Decoded(NamedTuple):
    """An image file's name, the SHA-256 hash of its bytes, and its resized pixels."""

    name: str
    digest: bytes
    # RGB bytes, row by row. It is None if the file is not a whole image, and empty if skipped.
    pixels: bytes | None


# Converts an upright RGB image to the square array of bytes that a network takes.
Framer = Callable[[Image.Image], NDArray[np.uint8]]


def squashed(side: int) -> Framer:
    """Returns a function that resizes an image to a square, ignoring its aspect ratio."""
    return partial(
        framed, side=side, edge=side, keep_aspect=False, resample=Image.Resampling.BILINEAR
    )


def _decode(file: tuple[str, bytes], frame: Framer, only: Container[str] | None) -> Decoded:
    name, content = file
    digest = hashlib.sha256(content).digest()
    if only is not None and name not in only:
        return Decoded(name, digest, b"")
    try:
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "BMP", "WEBP")) as image:
            # A long, thin image would become huge when its shorter edge is scaled up.
            strip = max(image.size) > MAX_ASPECT * min(image.size)
            if strip or image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            upright = on_white(image)
    except Image.DecompressionBombError:
        raise InputError(
            f"The image '{name}' has more than {MAX_PIXELS:,} pixels, or is over {MAX_ASPECT} "
            "times as long as wide. Shrink or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError):
        return Decoded(name, digest, None)
    return Decoded(name, digest, frame(upright).tobytes())


def decode_images(
    files: Iterable[tuple[str, bytes]], frame: Framer, only: Container[str] | None = None
) -> Iterator[Decoded]:
    """Decodes and resizes (name, bytes) pairs in parallel, and yields them in order.

    With `only`, images of other names are hashed but not decoded.
    Threads suffice, since Pillow releases the interpreter lock while it decodes.
    """
    pending = iter(files)
    with ThreadPoolExecutor() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        while batch := list(islice(pending, 256)):
            yield from pool.map(partial(_decode, frame=frame, only=only), batch)
