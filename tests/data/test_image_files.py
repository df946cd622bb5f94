from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from localformer.data.decoding import read_image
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
    assert [line.split(":")[0] for line in faults] == ["Cannot read images/blue/empty.png", "Cannot read images/red/cut.jpg"]
    assert Path("bad.txt").read_text() == "blue/empty.png\nred/cut.jpg\n"
    assert total == "2 of 14 images cannot be read."
