"""A picture's file as a person sees it: upright, on white, in 8 bits of red, green and blue."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from runtime_service.media.image import Images
from service_core.errors import InvalidArgument, ServiceError

# Pillow reads many more, and some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_WHITE_IS_ZERO = 0
_PREVIEW_OR_MASK = 0b101


def decode(data: bytes, most_pixels: int) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        # Loading passes over a PNG's checksums.
        _open(data, most_pixels).verify()
        image = _open(data, most_pixels)
        ImageOps.exif_transpose(image, in_place=True)
        return _on_white(_in_8_bits(image))
    except (ServiceError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Images.unreadable("its format is unknown, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise _too_large(most_pixels) from None
    except Exception as error:  # Pillow's readers raise whatever a damaged file leads them to.
        raise Images.unreadable(f"{error!s:.200}") from None


def _open(data: bytes, most_pixels: int) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > most_pixels:
        raise _too_large(most_pixels)
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        image.seek(1)
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            raise InvalidArgument("INVALID_PICTURE", "It has several pages. Send each as a picture of its own.")
        image.seek(0)
    return image


def _too_large(most_pixels: int) -> InvalidArgument:
    return InvalidArgument(Images.too_large, f"It has over {most_pixels} pixels. Scale it down.")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys at 255, which leaves a white picture."""
    if image.mode in ("I", "F"):
        raise InvalidArgument("INVALID_PICTURE", "Its signed or 32-bit samples have no set white. Use 8 or 16 bits.")
    if not image.mode.startswith("I;16"):
        return image
    tags, samples = getattr(image, "tag_v2", {}), np.asarray(image)
    grey = (samples >> tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 8).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    """What is transparent is usually stored as black, which would hide black text."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
