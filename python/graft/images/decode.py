"""Decodes image files and objects to 8-bit RGB, with their EXIF orientation applied."""

import contextlib
import io
import threading

from PIL import ExifTags, Image, UnidentifiedImageError

from graft.errors import brief
from graft.images.limits import Color, ImageError, ImageLimits

# Pillow supports many more formats, but some of its decoders run external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_ASPECT = 200
# Pillow loads an opened file lazily, and concurrent requests may pass the same Image object.
_CALLERS_IMAGES = threading.Lock()
_TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(source: object, limits: ImageLimits) -> Image.Image:
    """Takes a file's bytes, a Pillow image or an array. An animation gives its first frame."""
    try:
        image = _open(source, limits)
        _check_size(*image.size, limits)
        with _CALLERS_IMAGES if image is source else contextlib.nullcontext():
            image.load()
            return _upright(_flatten(image, limits.background), image)
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError("is not a PNG, JPEG, WebP, GIF or BMP file. Convert it.") from error
    except Image.DecompressionBombError as error:
        raise ImageError("has more pixels than can be decoded safely. Shrink it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be decoded: {brief(str(error))}. Save it again.") from error


def _open(source: object, limits: ImageLimits) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        limits.check_bytes(len(source))
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if hasattr(source, "__array__"):
        return _from_array(source)
    raise ImageError(f"must be a Pillow image, an array, bytes or a URL, not {brief(source)}.")


def _from_array(source: object) -> Image.Image:
    import numpy as np

    array, channels = np.asarray(source), (1, 3, 4)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in channels:
        raise ImageError(
            f"is an array of {array.dtype} with shape {array.shape}. Pass uint8 pixels with 1, 3 "
            "or 4 channels; embeddings are not supported."
        )
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _check_size(width: int, height: int, limits: ImageLimits) -> None:
    if width * height > limits.max_pixels:
        raise ImageError(
            f"has {width} by {height} pixels, more than {limits.max_pixels} in all. Shrink it, or "
            "raise --max-image-pixels."
        )
    if not 0 < max(width, height) <= _MAX_ASPECT * min(width, height):
        raise ImageError(
            f"has {width} by {height} pixels, but no side may be empty or more than {_MAX_ASPECT} "
            "times the other. Crop it."
        )


def _flatten(image: Image.Image, background: Color) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PNG"):
        image = _from_16_bit_grey(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image)
    return flat


def _from_16_bit_grey(image: Image.Image) -> Image.Image:
    """Keeps the high byte, as Pillow does for colour. Its convert() would clip grey to white."""
    import numpy as np

    levels = np.asarray(image)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    try:
        turn = _TURN_OF_ORIENTATION[original.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # no orientation, or metadata too damaged to read: viewers ignore it too
        return image
    return image.transpose(turn)
