"""Decoding an inline image, so that the model sees what a viewer would show.

Triton's vLLM backend only converts an image to RGB. That turns a transparent background black,
leaves a phone's photo on its side, and turns a 16-bit greyscale image white.
"""

import base64
import io
import threading
import warnings
from contextlib import closing

from PIL import ExifTags, Image, ImageOps

from gateway.errors import InvalidRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 25_000_000  # The most pixels in an input image, since a small file can hold many.
DAMAGED = "An image is not a whole PNG, JPEG, WebP or GIF file in base64."
# A transparent image with no pixel darker than this grey level is put on black instead of white.
NEARLY_WHITE = 224
# A worker decodes one image at a time, because the largest takes about 300 MB to convert.
DECODING = threading.Lock()

# Pillow's decompression bomb warning is redundant, because MAX_PIXELS is a lower limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageFile:
    """The image in a data URL. The constructor reads only the file's header, which is cheap."""

    def __init__(self, url: str) -> None:
        header, _, payload = url.partition(",")
        if not (header[:5].lower() == "data:" and header.endswith(";base64")):
            raise InvalidRequest(
                "The gateway fetches no URL. Send each image inline, as data:image/png;base64,… or "
                "as a base64 source."
            )
        too_large = InvalidRequest(f"An image has over {MAX_PIXELS:,} pixels. Scale it down.")
        try:
            self._data = base64.b64decode("".join(payload.split()) + "==")
            self._image = Image.open(io.BytesIO(self._data), formats=FORMATS)
        except Image.DecompressionBombError:
            raise too_large from None
        except Exception as error:  # Pillow raises many kinds of exception on a damaged file.
            raise InvalidRequest(DAMAGED) from error
        if self._image.width * self._image.height > MAX_PIXELS:
            raise too_large

    def for_backend(self) -> str:
        """The image file in base64, converted first if the backend would misread the original."""
        try:
            # Verify the file's checksums. Pillow needs the image reopened after `verify`.
            self._image.verify()
            with DECODING, closing(Image.open(io.BytesIO(self._data), formats=FORMATS)) as image:
                image.load()
                data = _redrawn(image) or self._data
        except Exception as error:
            raise InvalidRequest(DAMAGED) from error
        return base64.b64encode(data).decode()


def _redrawn(original: Image.Image) -> bytes | None:
    """Re-encode an image as upright, opaque and 8-bit. None if it is all of those already."""
    image = original
    if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level / 256).convert("L")
    if image.has_transparency_data:
        image = _on_background(image)
    if image is original:
        return None
    file = io.BytesIO()
    if original.format in ("PNG", "GIF"):
        image.convert("RGB").save(file, "PNG", compress_level=1)
    else:  # Photos stay lossy: as a PNG, a JPEG or WebP file would be many times as large.
        image.convert("RGB").save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _on_background(image: Image.Image) -> Image.Image:
    """Flatten a transparent image onto white, or onto black if it would vanish on white."""
    drawing = image.convert("RGBA")
    if not any(drawing.getchannel("A").histogram()[:255]):
        return image
    shown = Image.new("RGB", image.size, "white")
    shown.paste(drawing, mask=drawing)
    if drawing.getbbox() and not any(shown.convert("L").histogram()[:NEARLY_WHITE]):
        shown.paste("black", (0, 0, *image.size))
        shown.paste(drawing, mask=drawing)
    return shown
