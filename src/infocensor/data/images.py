"""Decoding and resizing images, in parallel, and varying them for training."""

import hashlib
import io
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

from PIL import Image, ImageOps

from infocensor.support.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MAX_PIXELS = 25_000_000


class Decoded(NamedTuple):
    name: str
    digest: bytes
    # RGB bytes, row by row; None if the file is not a whole image.
    pixels: bytes | None


def _decode(file: tuple[str, bytes], side: int) -> Decoded:
    name, content = file
    digest = hashlib.sha256(content).digest()
    try:
        with Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "BMP", "WEBP")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(
            f"The image '{name}' has more than {MAX_PIXELS:,} pixels. Shrink or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError):
        return Decoded(name, digest, None)
    return Decoded(name, digest, upright.resize((side, side), Image.Resampling.BILINEAR).tobytes())


def decode_images(files: Iterable[tuple[str, bytes]], side: int) -> Iterator[Decoded]:
    """Threads suffice, since Pillow releases the interpreter lock while it decodes."""
    pending = iter(files)
    with ThreadPoolExecutor() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        while batch := list(islice(pending, 256)):
            yield from pool.map(partial(_decode, side=side), batch)
