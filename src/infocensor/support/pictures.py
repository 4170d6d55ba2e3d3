"""A picture as it looks on a white page, and the square of it that a network gets.

An export's client.py holds this very text, so it needs only NumPy and Pillow.
"""

import io
from typing import Any

import numpy as np

# Pillow brings a PNG's samples to 8 bits, and leaves its transparent colour as it was.
_TO_BYTES = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}


def on_white(image: Any) -> Any:
    """Of an image that Pillow has just opened: upright, in RGB, and with no transparency."""
    from PIL import Image, ImageCms, ImageOps

    packing = getattr(image, "tile", None) and image.format == "PNG" and image.tile[0].args
    image = ImageOps.exif_transpose(image)
    clear = image.info.get("transparency")
    if image.mode.startswith("I"):
        # Converting would clip its 16 bits, and not scale them.
        levels = np.asarray(image)
        image = Image.fromarray(np.where(levels == clear, 255, levels / 257).round().astype("u1"))
    elif clear is not None and packing in _TO_BYTES:
        colour = (np.array(clear) * _TO_BYTES[packing]).astype(int).tolist()
        image.info["transparency"] = tuple(colour) if image.mode == "RGB" else colour
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def framed(image: Any, side: int, edge: int, keep_aspect: bool, resample: int) -> Any:
    """The middle of the image, once both its edges or the shorter have been brought to `edge`."""
    width, height = (int(edge * e / min(image.size)) if keep_aspect else edge for e in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    resized = image.resize((width, height), resample)
    return np.array(resized.crop((left, top, left + side, top + side)))
