"""Files become the pixels that a person sees, or are refused by name."""

import asyncio
import contextlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from runtime_service.media import image
from runtime_service.media.pixels import decode
from service_core.errors import FailedPrecondition, InvalidArgument
from tests.pictures.files import claiming, noise, saved

# Four flat quarters, which lossy formats keep.
COLOURS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [240, 240, 240]]], np.uint8)
QUARTERS = COLOURS.repeat(32, 0).repeat(48, 1)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]


def seen(file):
    picture = decode(file, 1 << 20)
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


def assert_quarters(file):
    pixels = seen(file)
    assert pixels.shape == QUARTERS.shape
    np.testing.assert_allclose(pixels[16::32, 24::48], COLOURS, atol=6)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_whole_and_refused_when_cut(format):
    assert_quarters(saved(QUARTERS, format))
    whole = saved(noise(0), format)
    for length in (8, len(whole) // 2, len(whole) * 9 // 10):
        with pytest.raises(InvalidArgument) as caught:
            seen(whole[:length])
        assert caught.value.reason == "INVALID_PICTURE"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photograph_is_turned_as_its_exif_says(format):
    # What a camera stores under each orientation, by EXIF's own table.
    stored = [QUARTERS, QUARTERS[:, ::-1], QUARTERS[::-1, ::-1], QUARTERS[::-1]]
    stored += [QUARTERS.swapaxes(0, 1), np.rot90(QUARTERS), np.rot90(QUARTERS)[:, ::-1], np.rot90(QUARTERS, -1)]
    for orientation, pixels in enumerate(stored, 1):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        assert_quarters(saved(pixels, format, exif=exif))


def test_what_is_transparent_is_white():
    alpha = np.array([[0, 128, 255]], np.uint8)
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette([0] * 9)
    for file in (
        saved(np.dstack([0 * alpha] * 3 + [alpha])),
        saved(np.dstack([0 * alpha] * 3 + [alpha]), "WEBP", lossless=True),
        saved(np.dstack([0 * alpha, alpha])),
        saved(palette, transparency=alpha.tobytes()),
    ):
        assert seen(file).tolist() == [[[255] * 3, [127] * 3, [0] * 3]]
    for pixels in (np.array([[0, 100]], np.uint8), np.array([[0, 100 * 257]], np.uint16)):
        assert seen(saved(pixels, transparency=0))[..., 0].tolist() == [[255, 100]]


def test_grey_of_any_depth_keeps_its_shades():
    shades = np.array([[0, 64, 200, 255]], np.uint8)
    deep = shades.astype(np.uint16) * 257
    inverted = saved(~deep, "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    for file in (saved(shades), saved(deep), saved(deep, "TIFF"), saved(deep.astype(">u2"), "TIFF"), inverted):
        assert seen(file).tolist() == np.dstack([shades] * 3).tolist()
    assert seen(saved(shades > 100, "TIFF", compression="group4"))[..., 0].tolist() == [[0, 0, 255, 255]]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_inks_become_colours(format):
    inks = np.dstack([255 - QUARTERS, np.zeros_like(QUARTERS[..., 0])])
    assert_quarters(
        saved(Image.frombytes("CMYK", (96, 64), inks.tobytes()), format, quality=95 if format == "JPEG" else None)
    )


def test_an_animation_gives_its_first_frame():
    for format in ("GIF", "PNG", "WEBP"):
        assert_quarters(saved(QUARTERS, format, save_all=True, append_images=[Image.new("RGB", (96, 64))]))


def test_bad_files_are_refused_by_name():
    flipped = bytearray(saved(noise(0), compress_level=0))
    flipped[200] ^= 1
    for file, reason, words in [
        (b"", "INVALID_PICTURE", "unknown"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "INVALID_PICTURE", "unknown"),
        (saved(QUARTERS, "EPS"), "INVALID_PICTURE", "unknown"),
        (bytes(flipped), "INVALID_PICTURE", "checksum"),
        (saved(QUARTERS, "TIFF", save_all=True, append_images=[Image.new("L", (9, 9))]), "INVALID_PICTURE", "pages"),
        (saved(np.ones((4, 4), np.float32), "TIFF"), "INVALID_PICTURE", "32-bit"),
        (claiming(1025), "PICTURE_TOO_LARGE", "1048576 pixels"),
        (claiming(100_000), "PICTURE_TOO_LARGE", "1048576 pixels"),
    ]:
        with pytest.raises(InvalidArgument, match=words) as caught:
            seen(file)
        assert caught.value.reason == reason


def test_without_pillow_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(image.Images, "library", "not_installed")
    with pytest.raises(FailedPrecondition, match=r"enginehouse\[pictures\]"):
        asyncio.run(image.Images().read(saved(QUARTERS), tmp_path, tmp_path, contextlib.ExitStack()))
