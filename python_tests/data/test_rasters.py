"""TIFF and PNM files, and images of more than 8 bits."""

import cv2
import numpy as np
import pytest
import tifffile

from mbaops.data.dataset import open_for_scoring
from mbaops.data.images import read_image, read_mask
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.data.pixels import read_pixels
from mbaops.data.rasters import read_picture
from mbaops.errors import InputError
from mbaops.models import ModelConfig, Preprocessing

VALUES = np.random.default_rng(0).integers(1, 200, (20, 24, 13))
MASK = (VALUES[..., 0] > 100).astype(np.uint8)


def no_data(value):
    return [(42113, "s", 0, str(value))]


@pytest.fixture
def put_tiff(tmp_path):
    def write(name, values, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / name, values, **{"metadata": None} | options)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("dtype", "compression"), [("u1", "lzw"), ("u2", "zstd"), ("i2", "zlib"), (">f4", None)]
)
@pytest.mark.parametrize("bands", [2, 3, 4, 13])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_a_tiff_gives_its_bands_and_values(put_tiff, planar, bands, dtype, compression):
    values = VALUES[..., :bands].astype(dtype)
    stored = values.transpose(2, 0, 1) if planar == "separate" else values
    options = {"planarconfig": planar, "compression": compression, "tile": (16, 16)}
    path = put_tiff("a.tif", stored, photometric="minisblack", **options)
    assert np.array_equal(read_picture(path).bands, values)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (VALUES[..., :5], {"metadata": {}}, VALUES[..., :5]),
        (
            VALUES[..., :2].transpose(2, 0, 1),
            {"imagej": True, "metadata": {"axes": "CYX"}},
            VALUES[..., :2],
        ),
        (VALUES[..., 0], {"photometric": "miniswhite"}, 255 - VALUES[..., :1]),
        (np.full((16, 16, 3), (200, 90, 30)), {"compression": "jpeg"}, (200, 90, 30)),
    ],
)
def test_other_kinds_of_tiff(put_tiff, stored, options, expected):
    bands = read_picture(put_tiff("a.tif", stored.astype(np.uint8), **options)).bands
    assert np.abs(bands.astype(int) - expected).max() <= 2 * ("compression" in options)


def test_a_fourth_band_is_never_dropped_in_silence(put, put_tiff, opened):
    put("masks/a.png", MASK)
    path = put_tiff("images/a.tif", VALUES[..., :4].astype(np.uint8), extrasamples=["unassalpha"])
    assert "the model takes 4 bands" in opened().notes
    with pytest.warns(UserWarning, match="4 bands"):
        assert np.array_equal(read_image(path), VALUES[..., :3])


def test_a_rotated_tiff_fits_a_mask_that_was_drawn_as_stored(put, put_tiff, opened):
    put_tiff("images/a.tif", MASK * 255, extratags=[(274, "H", 1, 3)])
    put("masks/a.png", MASK)
    dataset = opened(exif="stored")
    image, labels = dataset.load(dataset.splits["train"][0])
    assert np.array_equal(labels, MASK[::-1, ::-1]) and np.array_equal(image[..., 0], labels * 255)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.uint16([0, 700, 2000]), (0, 2047)),
        (np.uint16([0, 4000, 65535]), (0, 4095)),
        (np.uint16([0, 4000, 60000]), (0, 65535)),
        (np.int16([-1000, 0, 3000]), (-1000, 4095)),
        (np.float32([np.nan, 0.2, 0.8]), (0, 1)),
        (np.float32([-9999, 10, 5000]), (0, 5000)),
    ],
)
def test_deep_images_are_scaled_by_their_real_range(put, put_tiff, opened, values, expected):
    path = put_tiff("images/a.tif", values[None])
    put("masks/a.png", [[0, 1, 0]])
    dataset = opened()
    image, _ = dataset.load(dataset.splits["train"][0])
    assert dataset.preprocessing.value_range == expected
    scaled = np.interp(values, expected, (0, 255))
    is_real = values > -9999
    scaled[~is_real] = scaled[is_real].mean()
    np.testing.assert_allclose(image[0, :, 0], scaled, 1e-5)
    assert np.array_equal(read_pixels(path, dataset.preprocessing).values, image)


def test_scoring_keeps_the_models_range(put, put_tiff, tmp_path):
    put_tiff("images/a.tif", np.uint16([[0, 2000]]))
    put("masks/a.png", [[0, 1]])

    def scored(options=None, **config):
        model = ModelConfig("espnet", 2, **config)
        dataset = open_for_scoring(tmp_path, "all", model, options or DataOptions())
        dataset.require_usable()
        return round(float(dataset.load(dataset.splits["all"][0])[0].max()))

    assert scored(preprocessing=Preprocessing(value_range=(0, 4095))) == 125
    assert scored(metadata={"data": {"codes": {"0": 0, "1": 1}}}) == 8
    assert scored(DataOptions(white_level=2000)) == 255
    with pytest.raises(InputError, match="--white-level"):
        scored()


def test_pnm_files_keep_their_depth_and_their_ids(put, tmp_path):
    deep = (VALUES[..., :3] * 300).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "a.ppm"), deep[..., ::-1])
    np.testing.assert_allclose(read_image(tmp_path / "a.ppm"), deep / 257, 1e-6)
    for content in (b"P5 3 1 2\n\0\1\2", b"P2 3 1 7\n0 1 2\n", b"P5 3 1 300\n\0\0\0\1\0\2"):
        assert read_mask(put("a.pgm", content)).tolist() == [[0, 1, 2]]
    assert read_image(put("a.pgm", b"P5 2 1 4095\n\0\0\x0f\xff"))[0, :, 0].tolist() == [0, 255]


def test_no_data_in_masks(put, put_tiff, stripes, opened, labels_of):
    put("images/a.png")
    mask, labels = stripes(0, 1, -9999, 1), [0, 1, IGNORED, 1] * 2
    put_tiff("masks/a.tif", mask.astype(np.int16))
    with pytest.raises(InputError, match="--ignore=-9999"):
        opened()
    assert labels_of(opened(ignore=-9999)) == labels
    put_tiff("masks/a.tif", mask.astype(np.int16), extratags=no_data(-9999))
    assert labels_of(opened()) == labels
    put_tiff("masks/a.tif", np.where(mask < 0, np.nan, mask), extratags=no_data(0))
    assert labels_of(opened()) == labels


def test_a_damaged_tiff_is_named(put_tiff):
    path = put_tiff("a.tif", MASK, compression="lzw")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"a\.tif: cannot be read"):
        read_image(path)
