import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from graft.images.decode import decode
from graft.images.limits import ImageError, ImageLimits

NOISE = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)
RGB = Image.fromarray(NOISE[..., :3])
GREY = NOISE[..., 0]


def saved(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def pixels(source, **limits):
    image = decode(source, ImageLimits(**limits))
    assert image.mode == "RGB"
    return np.asarray(image)


def grey(levels):
    return np.dstack([levels] * 3)


def png_header(width, height):
    """A PNG that claims a size and has no pixels: decoding it would fail with another message."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def with_palette():
    image = Image.fromarray(GREY % 2).convert("P")
    image.putpalette([9, 8, 7, 200, 100, 50])
    return image


ODD = grey(GREY % 2)
ANIMATED = {"save_all": True, "append_images": [ImageOps.invert(RGB)]}
LOSSLESS = {
    "png": (saved(RGB, "PNG"), RGB),
    "webp": (saved(RGB, "WEBP", lossless=True), RGB),
    "bmp": (saved(RGB, "BMP"), RGB),
    "animated png": (saved(RGB, "PNG", **ANIMATED), RGB),
    "animated webp": (saved(RGB, "WEBP", lossless=True, **ANIMATED), RGB),
    "animated gif": (saved(RGB, "GIF", **ANIMATED), RGB),
    "grey": (saved(Image.fromarray(GREY), "PNG"), grey(GREY)),
    "one bit": (saved(Image.fromarray(GREY > 127), "PNG"), grey((GREY > 127) * 255)),
    "16 bits": (saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"), grey(GREY)),
    "16 bits with a clear level": (
        saved(Image.fromarray((GREY % 2).astype(np.uint16) * 2570), "PNG", transparency=0),
        np.where(ODD, 10, 255),
    ),
    "palette": (saved(with_palette(), "PNG"), np.where(ODD, (200, 100, 50), (9, 8, 7))),
    "palette with a clear entry": (
        saved(with_palette(), "PNG", transparency=1),
        np.where(ODD, 255, (9, 8, 7)),
    ),
    "pillow": (RGB, RGB),
    "array": (NOISE[..., :3], RGB),
    "array with channels first": (NOISE[..., :3].transpose(2, 0, 1), RGB),
    "grey array": (GREY, grey(GREY)),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_an_image_gives_its_pixels(name):
    source, expected = LOSSLESS[name]
    np.testing.assert_array_equal(pixels(source), expected)


@pytest.mark.parametrize(("mode", "form"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG")])
@pytest.mark.parametrize("background", [(255, 255, 255), (0, 90, 200)])
def test_alpha_is_laid_over_the_background(mode, form, background):
    image = Image.fromarray(NOISE).convert(mode)
    rgba = np.asarray(image.convert("RGBA"), float)
    alpha = rgba[..., 3:] / 255
    expected = np.rint(rgba[..., :3] * alpha + np.array(background) * (1 - alpha))
    found = pixels(saved(image, form, lossless=True), background=background)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    ("mode", "color", "rgb"),
    [
        ("RGB", (200, 30, 90), (200, 30, 90)),
        ("L", 70, 70),
        ("CMYK", (0, 255, 55, 0), (255, 0, 200)),
    ],
)
def test_a_jpeg_keeps_its_color(mode, color, rgb, progressive):
    file = saved(Image.new(mode, (16, 8), color), "JPEG", quality=100, progressive=progressive)
    assert np.abs(pixels(file).astype(int) - rgb).max() <= 1


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_image(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(RGB, form, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((6, 10) if 5 <= orientation <= 8 else (10, 6))
    np.testing.assert_array_equal(pixels(file), expected)


def test_requests_may_share_an_image_that_is_not_read_yet():
    expected = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    shared = Image.open(io.BytesIO(saved(Image.fromarray(expected), "PNG")))
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(pixels, [shared] * 4):
            np.testing.assert_array_equal(found, expected)


def test_damaged_exif_is_ignored():
    np.testing.assert_array_equal(pixels(saved(RGB, "PNG", exif=b"Exif\0\0nonsense")), RGB)


@pytest.mark.parametrize(
    ("source", "limits", "words"),
    [
        (png_header(9000, 9000), {}, "9000 by 9000 .*--max-image-pixels"),
        (png_header(60000, 60000), {}, "more pixels"),
        (png_header(402, 2), {}, "200 times"),
        (RGB, {"max_pixels": 59}, "10 by 6"),
        (Image.new("RGB", (0, 0)), {}, "empty"),
        (saved(RGB, "PNG"), {"max_bytes": 100}, "--max-image-bytes"),
        (saved(RGB, "PNG")[:150], {}, "truncated"),
        (saved(RGB, "TIFF"), {}, "not a PNG, JPEG"),
        (b"", {}, "not a PNG, JPEG"),
        (np.zeros((4, 64), np.float32), {}, "embeddings"),
        (7, {}, "must be a Pillow image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_cause(source, limits, words):
    with pytest.raises(ImageError, match=words):
        pixels(source, **limits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_decoded_or_refused(form):
    draw, whole, num_refused = random.Random(form), saved(RGB, form), 0
    for _ in range(100):
        file = bytearray(whole[: draw.choice([len(whole), draw.randrange(1, len(whole))])])
        file[draw.randrange(len(file))] = draw.randrange(256)
        try:
            pixels(file, max_pixels=10**4)
        except ImageError:
            num_refused += 1
    assert 0 < num_refused < 100
