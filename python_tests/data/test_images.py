import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from mbaops.data.images import list_images, read_image, read_mask
from mbaops.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(PIXELS).save(path, exif=exif)
    assert np.array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "P"])
def test_any_mode_gives_rgb(tmp_path, mode):
    grey = PIXELS[..., 0]
    Image.fromarray(grey).convert(mode).save(tmp_path / "a.tif")
    assert np.array_equal(read_image(tmp_path / "a.tif"), np.dstack([grey] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_range_and_precision(tmp_path, channels, suffix):
    values = np.array([[0, 1, 300, 4095, 65535]], np.uint16)
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), np.dstack([values] * channels))
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}")[..., 1], values / 257, 1e-6)


def test_palette_mask_gives_ids(tmp_path):
    mask = Image.fromarray(np.array([[0, 1, 15, 255]], np.uint8))
    mask.putpalette(np.random.default_rng(0).integers(0, 256, 768, dtype=np.uint8).tobytes())
    mask.save(tmp_path / "a.png")
    assert read_mask(tmp_path / "a.png").tolist() == [[0, 1, 15, 255]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_200, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "huge.png"
    Image.new("L", (1, 1)).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match=r"huge\.png.*limit"):
        read_image(path)


def test_listing_skips_hidden_files(tmp_path):
    for name in ["b é.JPG", "a.png", "._a.png", ".DS_Store", "notes.txt"]:
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["a.png", "b é.JPG"]


def test_a_stack_is_refused_and_a_preview_page_is_not(tmp_path):
    page, path = Image.new("L", (8, 6), 7), tmp_path / "scan.tif"
    page.save(path, save_all=True, append_images=[Image.new("L", (4, 3))])
    assert np.array_equal(read_image(path), np.full((6, 8, 3), 7))
    page.save(path, save_all=True, append_images=[page])
    with pytest.raises(InputError, match=r"scan\.tif: is a stack"):
        read_image(path)


def test_listing_ends_at_a_loop_of_links_and_misses_no_photo(put, tmp_path):
    photos = [put("a/1.jfif", format="JPEG"), put("a/2.HEIC", b"")]
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path, recursive=True) == photos


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_colour_is_turned_once(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    cv2.imwrite(str(path), PIXELS[..., ::-1] * np.uint16(257))
    data = path.read_bytes()
    if suffix == "png":
        chunk = b"eXIf" + exif.tobytes()[6:]
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(data[:33] + chunk + data[33:])
    else:  # the tag takes the place of the planar configuration, which has its default value
        planar, turned = (
            struct.pack("<HHIH", t, 3, 1, v) for t, v in [(284, 1), (274, orientation)]
        )
        assert planar in data
        path.write_bytes(data.replace(planar, turned))
    assert np.array_equal(read_image(path), np.rot90(PIXELS, {3: 2, 6: -1}[orientation]))


@pytest.mark.parametrize("step", [1, 257])
def test_ids_in_three_channels_of_sixteen_bits(tmp_path, step):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([np.array([[0, 1, 7]], np.uint16) * step] * 3))
    assert np.atleast_3d(read_mask(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 1, 7]


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_not_cut_to_its_first_frame(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 6), color) for color in ("red", "blue"))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="several images"):
        read_image(tmp_path / f"a.{suffix}")


def test_a_phones_photo_with_a_second_view_is_one_image(tmp_path):
    photo = Image.new("RGB", (8, 6))
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[photo])
    assert read_image(tmp_path / "a.jpg").shape == (6, 8, 3)
