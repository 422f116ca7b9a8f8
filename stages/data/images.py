"""Loading, validating and decoding images from files or base64 strings."""

import base64
import binascii
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from stages.config import IMAGE_EXTENSIONS
from stages.core.errors import StillhouseError

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 2**28
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Some other Pillow formats run external programs.
IMAGE_REF_PREFIX = "\0"  # It is interpreted only in the shards of a task with images.
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


class ImageRef(str):
    """A reference to an image, stored as the first of an example's texts.

    The string is IMAGE_REF_PREFIX followed by "<content hash> <width> <height>", so an image is stored, hashed and
    compared like any other text.

    Attributes:
        read_bytes: Returns the encoded image file.
        name: The image's name in its input row.
        location: The file and line of that row, for error messages.
    """

    read_bytes: Callable[[], bytes]
    name: str
    location: str

    @classmethod
    def from_string(cls, text: str, read_bytes: Callable[[], bytes], name: str = "", location: str = "") -> Self:
        """Restore a reference from its string form, without reading the image."""
        image_ref = cls(text)
        image_ref.read_bytes = read_bytes
        image_ref.name = name
        image_ref.location = location
        return image_ref

    @classmethod
    def from_content(cls, read_bytes: Callable[[], bytes], name: str, location: str) -> Self:
        """Create a reference by hashing the image and reading its header."""
        content = read_bytes()
        with _open_image(content, f"{location}: {name}") as image:
            orientation = image.getexif().get(_EXIF_ORIENTATION_TAG)
            width, height = image.size
            # Pillow already applies the orientation to the size of a TIFF.
            if orientation in _TRANSPOSED_ORIENTATIONS and image.format != "TIFF":
                width, height = height, width
        content_hash = hashlib.blake2b(content, digest_size=8).hexdigest()
        return cls.from_string(f"{IMAGE_REF_PREFIX}{content_hash} {width} {height}", read_bytes, name, location)

    @property
    def content_hash(self) -> int:
        """The unsigned 64-bit hash of the original file's bytes."""
        return int(self[1:17], 16)  # The 16 hexadecimal digits after IMAGE_REF_PREFIX.

    @property
    def size(self) -> tuple[int, int]:
        """The original width and height in pixels, after applying the EXIF orientation."""
        _, width, height = self.split(" ")
        return int(width), int(height)

    def load_image(self, image_size: int) -> Any:
        """Return an RGB Pillow image of `image_size` by `image_size` pixels.

        The image is stretched, not cropped, so the relative coordinates of a bounding box are preserved.
        """
        from PIL import Image, ImageOps

        with _open_image(self.read_bytes(), f"{self.location}: {self.name}") as original:
            image = ImageOps.exif_transpose(original)
            # Modes I and F are 16-bit or 32-bit grayscale, whose values above 255 `convert` would clip to white.
            if image.mode.startswith(("I", "F")):
                values = np.asarray(image, np.float32)
                rescaled = 255 * values.clip(0) / max(values.max(), 1e-6)
                image = Image.fromarray(np.uint8(rescaled))
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return image.convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC)

    def encode_image(self, image_size: int, format: str) -> bytes:
        """Return the resized image as a file in the Pillow format `format`."""
        image = self.load_image(image_size)
        image.info.clear()  # Keeps GPS and camera metadata out of shards and reports.
        buffer = io.BytesIO()
        image.save(buffer, format, compress_level=1)
        return buffer.getvalue()


@contextmanager
def _open_image(content: bytes, description: str) -> Iterator[Any]:
    """Yield a Pillow image, and translate decoding errors into a StillhouseError that starts with `description`."""
    try:
        from PIL import Image
    except ImportError as error:
        raise StillhouseError("Images need Pillow. Install stillhouse's `vision` extra.") from error
    size_error = StillhouseError(f"{description} has over {MAX_IMAGE_PIXELS:,} pixels. Downscale it.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise size_error
            yield image
    except Image.DecompressionBombError:
        raise size_error from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise StillhouseError(
            f"{description} is not a valid {', '.join(IMAGE_FORMATS)} image. Replace it or delete the row."
        ) from error


@lru_cache(256)
def _load_channels_first(image_ref: ImageRef, image_size: int) -> np.ndarray:
    return np.asarray(image_ref.load_image(image_size)).transpose(2, 0, 1)


def load_pixels(image_refs: Sequence[ImageRef], image_size: int) -> np.ndarray:
    """Return the images as a uint8 array of shape [images, 3, image_size, image_size]."""
    return np.stack([_load_channels_first(image_ref, image_size) for image_ref in image_refs])


def split_image_and_texts(texts: Sequence[str]) -> tuple[ImageRef | None, Sequence[str]]:
    """Return an example's image, or None if it has none, and its remaining texts."""
    if isinstance(texts[0], ImageRef):
        return texts[0], texts[1:]
    return None, texts


def _decode_base64(value: str) -> bytes:
    """Decode standard or URL-safe base64, with an optional data URL prefix, whitespace and padding."""
    payload = value.rpartition("base64,")[2]
    unpadded = "".join(payload.split()).rstrip("=")
    padding = "=" * (-len(unpadded) % 4)
    return base64.b64decode(unpadded + padding, altchars=b"-_", validate=True)


def _create_base64_ref(value: str, location: str) -> ImageRef:
    try:
        return ImageRef.from_content(partial(_decode_base64, value), "base64", location)
    except (binascii.Error, ValueError) as error:
        raise StillhouseError(
            f"{location}: {value[:60]!r} is not an image. "
            f"Use base64, or a path that ends in one of {', '.join(IMAGE_EXTENSIONS)}."
        ) from error


class ImageResolver:
    """Converts the values of an image column, paths or base64 strings, to references.

    Args:
        directory: The base directory of relative paths. Without one, only base64 is accepted.
        allow_any_path: Accept paths outside `directory`, and cache nothing. Pipeline steps must not set this,
            because their cache keys cover only the files in `directory`.
    """

    def __init__(self, directory: Path | None, allow_any_path: bool = False) -> None:
        self.directory = directory
        self.allow_any_path = allow_any_path
        self.cache: dict[str, ImageRef] = {}

    def __call__(self, value: str, location: str) -> ImageRef:
        """Return the image that `value` names or contains. `location` prefixes error messages."""
        if not value.lower().endswith(IMAGE_EXTENSIONS):
            return _create_base64_ref(value, location)
        if value in self.cache:
            return self.cache[value]
        path = self._resolve_path(value, location)
        image_ref = ImageRef.from_content(path.read_bytes, value, location)
        if not self.allow_any_path:
            self.cache[value] = image_ref
        return image_ref

    def _resolve_path(self, value: str, location: str) -> Path:
        if self.directory is None:
            raise StillhouseError(f"{location}: {value} is a file. Set `task.images` to the base directory of images.")
        path = Path(os.path.abspath(self.directory / value.replace("\\", "/")))
        if not self.allow_any_path and not path.is_relative_to(os.path.abspath(self.directory)):
            raise StillhouseError(
                f"{location}: {value} is outside {self.directory}. Set `task.images` to a directory that contains it."
            )
        if not os.path.isfile(path):
            raise StillhouseError(f"{location}: there is no image {path}. Correct the row or the image directory.")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise StillhouseError(f"{location}: {value} is over {MAX_IMAGE_BYTES:,} bytes. Downscale it.")
        return path
