"""OpenCV's faster decoding gives Pillow's pixels and Pillow's errors."""

import io
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image

from localformer.data.decoding import ImageReader, UnreadableImage

READER, PATH = ImageReader(), Path("image.jpg")


def jpeg(mode="RGB", orientation=None, **options):
    noise = np.random.default_rng(0).integers(256, size=(37, 50, 3), dtype=np.uint8)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.fromarray(noise).convert(mode).save(content := io.BytesIO(), "JPEG", exif=exif, **options)
    return content.getvalue()


def outcome(read, content):
    try:
        return np.array(read(PATH, content)).tolist()
    except UnreadableImage as error:
        return str(error)


@pytest.mark.parametrize(
    ("options", "is_opencvs"),
    [
        *(({"subsampling": each}, True) for each in (0, 1, 2)),
        ({"progressive": True}, False),
        ({"restart_marker_blocks": 2}, True),
        ({"keep_rgb": True}, True),
        ({"orientation": 6}, False),
        ({"mode": "L"}, False),
        ({"mode": "CMYK"}, False),
    ],
    ids=str,
)
def test_a_jpeg_has_pillows_pixels(options, is_opencvs):
    with mock.patch.object(cv2, "imdecode", wraps=cv2.imdecode) as decode:
        assert np.array_equal(READER.read_pixels(PATH, jpeg(**options)), READER.read(PATH, jpeg(**options)))
    assert decode.called == is_opencvs


def test_real_images_have_pillows_pixels(imagenet_sample):
    paths = sorted(imagenet_sample.glob("val/*/*"))[::5]
    assert len(paths) == 100
    assert [path for path in paths if not np.array_equal(READER.read_pixels(path), READER.read(path))] == []


@pytest.mark.parametrize("progressive", [False, True])
def test_a_truncated_file_is_named_wherever_it_ends(progressive):
    content = jpeg(progressive=progressive)
    for end in range(0, len(content) - 20, 29):
        with pytest.raises(UnreadableImage, match=r"Cannot read image\.jpg"):
            READER.read_pixels(PATH, content[:end])


@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_file_has_pillows_pixels_or_pillows_error(progressive):
    rng, whole = np.random.default_rng(0), jpeg(progressive=progressive)
    for _ in range(300):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.choice([0xFF, rng.integers(256)])
        assert outcome(READER.read_pixels, bytes(content)) == outcome(READER.read, bytes(content))
