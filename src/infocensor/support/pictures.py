"""Converting an image to the square RGB array that a network takes.

This source is copied into an export's client.py, so it may need only NumPy and Pillow.
"""

import io
from typing import Any

import numpy as np

# Pillow scales a PNG's samples to 8 bits, but not its transparent colour. These are the factors.
_TO_BYTES = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}


def on_white(image: Any) -> Any:
    """Returns the image upright and in RGB, with any transparency composited onto white.

    Pillow must have just opened the image, and not yet loaded its pixels.
    """
    from PIL import Image, ImageCms, ImageOps

    is_png = getattr(image, "tile", None) and image.format == "PNG"
    raw_mode = image.tile[0].args if is_png else None
    image = ImageOps.exif_transpose(image)
    transparent = image.info.get("transparency")
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16-bit values instead of scaling them.
        levels = np.asarray(image)
        image = Image.fromarray(
            np.where(levels == transparent, 255, levels / 257).round().astype("u1")
        )
    elif transparent is not None and raw_mode in _TO_BYTES:
        colour = (np.array(transparent) * _TO_BYTES[raw_mode]).astype(int).tolist()
        image.info["transparency"] = tuple(colour) if image.mode == "RGB" else colour
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def framed(image: Any, side: int, edge: int, keep_aspect: bool, resample: int) -> Any:
    """Resizes the image, and returns its centre crop of `side` by `side` pixels.

    With `keep_aspect` the shorter edge is resized to `edge`, and otherwise both are.
    """
    if keep_aspect:
        width, height = (int(edge * length / min(image.size)) for length in image.size)
    else:
        width = height = edge
    left, top = (width - side) // 2, (height - side) // 2
    resized = image.resize((width, height), resample)
    return np.array(resized.crop((left, top, left + side, top + side)))
