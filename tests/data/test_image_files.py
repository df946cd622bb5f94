import struct
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from localformer.config.schema import AugmentConfig
from localformer.data.decoding import ImageReader, read_image
from localformer.data.masks import Labelling
from localformer.data.pairs import FilePairs
from localformer.data.transforms import Preprocessing, RandomView
from localformer.errors import UserError
from tests.support import image_folder, script

ORANGE = (250, 120, 10)


@pytest.mark.parametrize(
    ("image", "format", "shown"),
    [
        (Image.new("RGB", (8, 8), ORANGE), "PNG", ORANGE),
        (Image.new("RGB", (8, 8), ORANGE).convert("CMYK"), "JPEG", ORANGE),
        (Image.new("RGB", (8, 8), ORANGE).quantize(), "GIF", ORANGE),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 256), "PNG", (90, 90, 90)),
        (Image.new("RGBA", (8, 8), (*ORANGE, 255)), "PNG", ORANGE),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it_whatever_its_name(image, format, shown):
    image.save("image.JPEG", format)
    np.testing.assert_allclose(read_image(Path("image.JPEG")), np.full((8, 8, 3), shown), atol=3)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("photo.jpg", exif=exif)
    assert read_image(Path("photo.jpg")).size == (4, 8)


def test_check_folder_lists_every_unreadable_file(capsys):
    root = image_folder("images", size=(64, 64))
    Image.open(root / "red/0.png").save(root / "red/cut.jpg")
    (root / "red/cut.jpg").write_bytes((root / "red/cut.jpg").read_bytes()[:-300])
    (root / "blue/empty.png").touch()
    (root / "blue/._0.png").write_text("left by macOS")
    with pytest.raises(SystemExit, match="1"):
        script("scripts/check_folder.py", root, "--out=bad.txt")
    *faults, total = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in faults] == [
        "Cannot read images/blue/empty.png",
        "Cannot read images/red/cut.jpg",
    ]
    assert Path("bad.txt").read_text() == "blue/empty.png\nred/cut.jpg\n"
    assert total == "2 of 14 images cannot be read."


RAMP = np.linspace(0, 1, 64).reshape(8, 8)
DEEP = {
    "float.tif": (RAMP.astype(np.float32), 1),
    "32 bits.tif": ((RAMP * 255).round().astype(np.int32), 255),
    "bytes in 16 bits.png": ((RAMP * 255).round().astype(np.uint16), 255),
    "12 bits.png": ((RAMP * 4095).round().astype(np.uint16), 4095),
    "12 bits in colour.png": ((np.dstack([RAMP, RAMP / 2, 0 * RAMP]) * 4095).round().astype(np.uint16), 4095),
    "12 bits in colour.tif": ((np.dstack([RAMP, RAMP / 2, 0 * RAMP]) * 4095).round().astype(np.uint16), 4095),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_range_is_never_guessed_and_a_stated_one_is_used(name):
    values, white = DEEP[name]
    cv2.imwrite(name, values[..., ::-1]) if values.ndim == 3 else Image.fromarray(values).save(name)
    with pytest.raises(UserError, match=f"{name} holds .*pixel_range"):
        read_image(Path(name))
    expected = np.broadcast_to(np.atleast_3d(values), (8, 8, 3)) * 255.0 / white
    np.testing.assert_allclose(ImageReader([0, white]).read(Path(name)), expected, atol=0.51)


def turned_photo(name, image, more=b""):
    """With orientation 6. `more` is a further 12-byte EXIF field."""
    fields = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + more
    image.save(
        name, exif=b"Exif\0\0MM\0*\0\0\0\x08" + struct.pack(">H", len(fields) // 12) + fields + bytes(4)
    )


@pytest.mark.parametrize(
    "field", [struct.pack(">HHI4s", 0x0128, 2, 2, b"2"), struct.pack(">HHIf", 0x0131, 11, 1, 1.5)]
)
def test_an_oddly_typed_exif_field_does_not_hide_the_orientation(field):
    turned_photo("photo.jpg", Image.new("RGB", (8, 4)), field)
    assert read_image(Path("photo.jpg")).size == (4, 8)
    assert ImageReader(upright=False).read(Path("photo.jpg")).size == (8, 4)


def test_preprocess_sees_what_the_commands_see():
    noise = np.random.default_rng(0).integers(256, size=(8, 12, 4), dtype=np.uint8)
    Image.fromarray(noise).save("transparent.png")
    Image.fromarray(noise[..., 0] * np.uint16(257)).save("16 bits.png")
    cv2.imwrite("16 bits in colour.png", noise[..., :3] * np.uint16(16))
    for name in ("turned.jpg", "turned.png", "turned.tif"):
        turned_photo(name, Image.fromarray(noise[..., :3]))
    preprocess = Preprocessing(8, 1, (0, 0, 0), (1, 1, 1), squash=True, pixel_range=[0, 4095])
    for path in Path().iterdir():
        image, opened = preprocess.reader.read(path), Image.open(path)
        assert image.size == ((8, 12) if path.stem == "turned" else (12, 8)), path
        expected = preprocess.view(image).transpose(2, 0, 1) / 255
        for given in (opened, opened, image):
            np.testing.assert_allclose(preprocess(given), expected, atol=1e-6, err_msg=str(path))


def tiff(name, values, tags):
    """An uncompressed TIFF of [H, W, bands] with exactly these further tags, which Pillow would choose itself."""
    height, width, bands = values.shape
    fields = {256: width, 257: height, 258: 8 * values.itemsize, 262: 2 if bands > 2 else 1, 273: 8}
    fields |= {277: bands, 278: height, 279: values.nbytes, **tags}
    table = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(fields.items()))
    start = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    Path(name).write_bytes(start + values.tobytes() + struct.pack("<H", len(fields)) + table + bytes(4))
    return Path(name)


@pytest.mark.parametrize(("orientation", "quarters"), [(3, 2), (6, -1), (8, 1)])
def test_an_uncompressed_tiff_is_turned_upright_as_an_image_and_as_a_mask(orientation, quarters):
    values = np.random.default_rng(0).integers(9, size=(24, 40, 1), dtype=np.uint8)
    path, upright = tiff("grey.tif", values, {274: orientation}), np.rot90(values, quarters)
    with Image.open(path) as opened:
        for image in (read_image(path), ImageReader().convert(opened)):
            np.testing.assert_array_equal(image, upright.repeat(3, 2))
    pairs = FilePairs.of([path], Path(), path, Labelling(9, 255, False), ImageReader())
    np.testing.assert_array_equal(pairs.pair(0)[1], upright[..., 0])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("tags", [{}, {338: 0}, {338: 2}], ids=["no tag", "data", "alpha"])
def test_a_tiffs_fourth_band_is_dropped_however_it_is_tagged(tags, scale):
    path = tiff("bands.tif", np.full((4, 6, 4), (20, 40, 60, 30), np.uint8) * scale, tags)
    np.testing.assert_array_equal(read_image(path), np.full((4, 6, 3), (20, 40, 60)))


@pytest.mark.parametrize("values", [np.ones((4, 6, 3), np.uint16), np.ones((4, 6, 4), np.uint8)])
def test_a_planar_tiff_that_would_be_misread_is_refused(values):
    with pytest.raises(UserError, match=r"planar\.tif stores its bands one after another"):
        read_image(tiff("planar.tif", values, {284: 2}))


def test_a_large_colour_profile_and_an_iphones_format_are_read():
    Image.new("RGB", (64, 64), ORANGE).save("profile.png", icc_profile=bytes(1_500_000))
    Image.new("RGB", (64, 64), ORANGE).save("IMG_1.HEIC")
    for name in ("profile.png", "IMG_1.HEIC"):
        np.testing.assert_allclose(read_image(Path(name)), np.full((64, 64, 3), ORANGE), atol=6)


def test_an_opencv_that_needs_libgl_is_named_with_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "localformer.data.rand_augment", raising=False)
    with pytest.raises(UserError, match="opencv-python-headless"):
        RandomView(AugmentConfig(rand_augment="rand-m9"), Preprocessing(8, 1, (0, 0, 0), (1, 1, 1)))
