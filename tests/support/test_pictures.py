import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from infocensor import InputError
from infocensor.data.images import decode_images, squashed

# Two columns of a grey that every depth has, and two that are transparent where the form allows.
GREY, WHITE = 85, 255


def png(depth, kind, samples, **chunks):
    """By hand, since Pillow writes few of the forms that it reads."""
    bits = "".join(f"{sample:0{depth}b}" for sample in samples)
    row = b"\0" + int(bits.ljust(8, "0"), 2).to_bytes(max(1, len(bits) // 8))
    header = struct.pack(">IIBBBBB", 4, 4, depth, kind, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(row * 4), "IEND": b""}
    tagged = [name.encode() + content for name, content in parts.items()]
    framed = (struct.pack(">I", len(t) - 4) + t + struct.pack(">I", zlib.crc32(t)) for t in tagged)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def saved(mode, kind, turned=False, **options):
    image = Image.fromarray(np.array([[GREY, GREY, WHITE, WHITE]] * 4, np.uint8))
    if turned:
        image, options["exif"] = image.rotate(90), Image.Exif()
        options["exif"][0x0112] = 6
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image, np.uint16) * 257)
    image.convert(mode).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


DEEP, DARK = GREY * 257, 0x2222
FORMS = {
    "16-bit grey": png(16, 0, [DEEP] * 2 + [65535] * 2),
    "16-bit grey, one clear": png(16, 0, [DEEP] * 2 + [DARK] * 2, tRNS=b"\x22\x22"),
    "16-bit grey and alpha": png(16, 4, [DEEP, 65535] * 2 + [0, 0] * 2),
    "16-bit colour, one clear": png(16, 2, [DEEP] * 6 + [0x2201] * 6, tRNS=b"\x22\x01" * 3),
    "16-bit colour and alpha": png(16, 6, [DEEP, DEEP, DEEP, 65535] * 2 + [0] * 8),
    "2-bit grey, one clear": png(2, 0, [1, 1, 2, 2], tRNS=b"\0\2"),
    "4-bit grey, one clear": png(4, 0, [5, 5, 2, 2], tRNS=b"\0\2"),
    "half-clear black": png(8, 4, [0, 170] * 2 + [0, 0] * 2),
    "palette": png(4, 3, [0, 0, 1, 1], PLTE=bytes(6), tRNS=b"\xaa\0"),
    "CMYK": saved("CMYK", "JPEG", quality=100),
    "sideways": saved("RGB", "JPEG", turned=True, quality=100),
    "sideways, 16-bit": saved("I;16", "PNG", turned=True),
    "WebP": saved("RGBA", "WEBP", lossless=True),
    "BMP": saved("P", "BMP"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_mode_is_read_as_it_looks_on_a_white_page(form):
    (image,) = decode_images([(form, FORMS[form])], squashed(4))
    wanted = [GREY, GREY, WHITE, WHITE]
    found = np.frombuffer(image.pixels, np.uint8).reshape(4, 4, 3)
    np.testing.assert_allclose(
        found,
        np.tile(np.array(wanted)[:, None], (4, 1, 3)),
        atol=2 * ("CMYK" in form or form == "sideways"),
    )


def test_a_strip_is_refused_before_it_is_blown_up():
    Image.new("L", (1, 9000)).save(content := io.BytesIO(), "PNG")
    with pytest.raises(InputError, match="as long as wide"):
        list(decode_images([("strip", content.getvalue())], squashed(4)))
