"""Images of any bands and range, their missing pixels, and the working size."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from mbaops.data.dataset import open_for_scoring, open_for_training
from mbaops.data.geotiff import read_georeference, write_geotiff
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.data.pixels import read_pixels, to_picture
from mbaops.errors import InputError
from mbaops.inference.preprocessing import from_stored, normalize, preprocess, to_stored
from mbaops.models import ModelConfig, Preprocessing

RANDOM = np.random.default_rng(0)
LEVELS = RANDOM.integers(1, 250, (12, 16, 13))
MASK = (LEVELS[..., 0] > 100).astype(np.uint8)
HOLE = np.arange(12)[:, None].repeat(16, 1) < 3


@pytest.fixture
def put_sample(put, tmp_path):
    def write(values, name="a", folder="train", **options):
        put(f"{folder}/masks/{name}.png", MASK)
        path = put(f"{folder}/images/{name}.tif", b"")
        if values.ndim == 3:
            options = {"planarconfig": "contig"} | options
        tifffile.imwrite(path, values, **{"photometric": "minisblack", "metadata": None} | options)
        return path

    return write


def as_input(pixels, preprocessing):
    return normalize(torch.from_numpy(pixels).permute(2, 0, 1), preprocessing).numpy()


def first_of(dataset):
    return dataset.load(dataset.splits["train"][0])


@pytest.mark.parametrize(
    "values",
    [
        LEVELS[..., 0].astype(np.uint8),
        LEVELS[..., :4].astype(np.uint8),
        (LEVELS * 40).astype(np.uint16),
        (LEVELS[..., :2] * 9 - 1000).astype(np.int16),
        (LEVELS[..., :3] * [1e-5, -4e4, 0.1] + [0, 0, 270]).astype(np.float32),
    ],
)
def test_every_band_reaches_the_network_standardised(put_sample, opened, values):
    path = put_sample(values)
    put_sample(values // 2, folder="val")
    dataset = opened().for_model(Preprocessing(mean=(0.5,) * 3))
    pixels, _ = first_of(dataset)
    stored = np.atleast_3d(values).astype(float).transpose(2, 0, 1)
    expected = (stored - stored.mean((1, 2), keepdims=True)) / stored.std((1, 2), keepdims=True)
    np.testing.assert_allclose(as_input(pixels, dataset.preprocessing), expected, atol=1e-4)
    for image in (path, values):
        assert np.array_equal(read_pixels(image, dataset.preprocessing).values, pixels)
    assert np.ptp(to_picture(pixels), axis=(0, 1)).min() > 100


def test_grey_and_colour_photos_are_rgb_with_the_backbones_statistics(put_sample, opened):
    put_sample(LEVELS[..., 0].astype(np.uint8))
    put_sample(LEVELS[..., :3].astype(np.uint8), "b", photometric="rgb")
    dataset = opened().for_model(Preprocessing(mean=(0.5,) * 3))
    assert dataset.preprocessing == Preprocessing(mean=(0.5,) * 3, max_bands=3)
    assert {dataset.load(sample)[0].shape for sample in dataset.layout.samples} == {(12, 16, 3)}
    assert opened(in_channels=1).load(dataset.layout.samples[1])[0].shape == (12, 16, 1)


def test_a_band_is_dropped_only_by_hand(put_sample, opened):
    put_sample(LEVELS[..., :3].astype(np.uint8))
    path = put_sample(LEVELS[..., :5].astype(np.uint8), "b")
    with pytest.raises(InputError, match=r"a\.tif, but .*b\.tif has 5; --in-channels 3"):
        opened()
    with pytest.raises(InputError, match="--in-channels is 6"):
        opened(in_channels=6)
    dataset = opened(in_channels=3)
    assert any("after the first 3 is left out" in note for note in dataset.notes)
    assert np.array_equal(read_pixels(path, dataset.preprocessing).values, LEVELS[..., :3])


@pytest.mark.parametrize(
    ("alpha", "channels"),
    [(LEVELS[..., 3], 4), (MASK * 0 + 255, 3), (MASK * 0 + 128, 3), (np.where(HOLE, 90, 255), 3)],
)
def test_alpha_is_a_band_only_where_it_looks_like_one(put, opened, alpha, channels):
    put("images/a.png", np.dstack([LEVELS[..., :3], alpha]))
    put("masks/a.png", MASK)
    assert np.array_equal(first_of(opened())[0], LEVELS[..., :channels])


@pytest.mark.parametrize("kind", ["tag", "zero", "nan", "untagged", "alpha", "mask", "sidecar"])
def test_missing_pixels_count_for_nothing(put_sample, opened, kind):
    values, options = (LEVELS[..., :4] + 1000).astype(np.float32), {}
    marks = {"tag": 7777, "zero": 0, "nan": np.nan, "untagged": -9999}
    values[HOLE] = marks.get(kind, 5e6)
    if kind in ("tag", "zero"):
        options["extratags"] = [(42113, "s", 0, str(marks[kind]))]
    if kind == "alpha":
        values = np.dstack([values, ~HOLE * np.float32(255)])
        options["extrasamples"] = [0, 0, 0, 2]
    path = put_sample(values, **options)
    if kind == "mask":
        tifffile.imwrite(path, ~HOLE, append=True, photometric=4, subfiletype=4, metadata=None)
    if kind == "sidecar":
        tifffile.imwrite(f"{path}.msk", ~HOLE * np.uint8(255))
    dataset = opened()
    pixels, labels = first_of(dataset)
    seen = as_input(pixels, dataset.preprocessing)
    assert np.abs(seen[:, HOLE]).max() < 1e-5
    np.testing.assert_allclose(seen[:, ~HOLE].mean(1), 0, atol=1e-4)
    np.testing.assert_allclose(seen[:, ~HOLE].std(1), 1, atol=1e-4)
    assert np.array_equal(labels, np.where(HOLE, IGNORED, MASK.astype(int)))
    assert dataset.class_counts("train").tolist() == np.bincount(MASK[~HOLE]).tolist()
    assert np.array_equal(read_pixels(path, dataset.preprocessing).missing, HOLE)
    assert not any("left out" in note for note in dataset.notes)


def test_tensors_of_stored_values_are_scaled_as_files_are():
    ranges = ((-50, 200), (0, 1000))
    preprocessing = Preprocessing((0.3, 0.1), (0.2, 0.05), value_range=ranges)
    stored = LEVELS[..., :2].astype(np.float32)
    stored[0, :3, 0] = np.nan, -9999, -np.inf
    pixels = from_stored(torch.from_numpy(stored).permute(2, 0, 1)[None], preprocessing)
    expected = read_pixels(stored, preprocessing).values
    np.testing.assert_allclose(pixels[0].permute(1, 2, 0), expected, rtol=1e-6)
    torch.testing.assert_close(from_stored(to_stored(pixels, preprocessing), preprocessing), pixels)


def test_wrong_bands_are_named(put_sample, tmp_path):
    four = Preprocessing((0.5,) * 4, (0.2,) * 4)
    opaque = Image.fromarray(LEVELS[..., :3].astype(np.uint8)).convert("RGBA")
    with pytest.raises(InputError, match=r"has 3 bands \(colour\), and the model takes 4"):
        read_pixels(opaque, four)
    grey = Preprocessing((0.5,), (0.2,))
    with pytest.raises(InputError, match=r"takes 1 band \(grey\)"):
        read_pixels(opaque, grey)
    assert np.array_equal(
        read_pixels(opaque.convert("L").convert("RGB"), grey).values[..., 0], opaque.convert("L")
    )
    path = put_sample(LEVELS.astype(np.uint8))
    with pytest.raises(InputError, match=r"a\.tif: the image has 13 bands"):
        read_pixels(path, Preprocessing(max_bands=3))
    model = ModelConfig("espnet", 2, preprocessing=four)
    (problem,) = open_for_scoring(tmp_path, "all", model, DataOptions()).problems
    assert "a.tif: the image has 13 bands, and the model takes 4" in problem


def test_a_model_that_records_no_bands_reads_as_it_always_did(put, opened, tmp_path):
    put("images/a.png", np.dstack([LEVELS[..., :3], ~HOLE * 255]))
    put("masks/a.png", MASK)
    model = ModelConfig("espnet", 2, metadata={"data": {"codes": {"0": 0, "1": 1}}})
    split = {"train": ["images/a.png"], "val": ["images/a.png"]}
    resumed = open_for_training(tmp_path, DataOptions(), start=model, split=split)
    pixels, labels = first_of(resumed)
    assert np.array_equal(pixels, LEVELS[..., :3]) and np.array_equal(labels, MASK)
    assert resumed.class_counts("train").sum() == MASK.size


def test_fine_tuning_keeps_what_suits_the_images(put_sample, tmp_path):
    def tuned(start):
        model = ModelConfig("espnet", 2, preprocessing=start)
        return open_for_training(tmp_path, DataOptions(), start=model).preprocessing

    photos = Preprocessing(channel_order="bgr", size=(8, 8), max_bands=3)
    put_sample(LEVELS[..., 0].astype(np.uint8))
    assert tuned(photos) == photos
    put_sample((LEVELS[..., :4] * 16).astype(np.uint16))
    own = tuned(photos)
    assert (own.in_channels, own.value_range, own.size) == (4, (0, 4095), (8, 8))
    assert tuned(replace(own, mean=(0.1,) * 4)).mean == (0.1,) * 4


@pytest.mark.parametrize(("dtype", "bands"), [("f4", 13), ("u1", 13), ("u1", 3), ("u1", 1)])
def test_training_and_prediction_resize_alike(put_sample, opened, dtype, bands):
    put_sample(LEVELS[..., :bands].squeeze().astype(dtype))
    dataset = opened(size=(4, 32))
    pixels, labels = dataset.load_resized(dataset.splits["train"][0])
    whole = torch.from_numpy(first_of(dataset)[0]).permute(2, 0, 1)[None]
    expected = preprocess(whole, dataset.preprocessing)[0]
    one_level = 1 / (255 * min(dataset.preprocessing.std))
    tolerance = one_level if dtype == "u1" else 1e-5
    np.testing.assert_allclose(as_input(pixels, dataset.preprocessing), expected, atol=tolerance)
    assert np.array_equal(labels, Image.fromarray(MASK).resize((32, 4), Image.Resampling.NEAREST))
    assert dataset.crop_size(None) == (4, 32)


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_a_geotiff_keeps_the_georeference_and_nothing_else(put_sample, tmp_path, orientation):
    place = [
        (33550, "d", 3, (10.0, 10.0, 0.0)),
        (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
        (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633)),
        (34736, "d", 1, 298.25),
        (34737, "s", 0, " WGS 84|"),
    ]
    others = [(42113, "s", 0, "0"), (42112, "s", 0, "<GDALMetadata/>"), (274, "H", 1, orientation)]
    source = put_sample(LEVELS[..., 0].astype(np.uint8), extratags=place + others)
    upright = read_pixels(source, Preprocessing()).values[..., 0]
    for values in (upright, np.stack([upright] * 3).astype(np.float32)):
        write_geotiff(tmp_path / "out.tif", values, read_georeference(source), palette=[(1, 2, 3)])
        assert read_georeference(tmp_path / "out.tif") == read_georeference(source)
        with tifffile.TiffFile(tmp_path / "out.tif") as tiff:
            tags = tiff.pages.first.tags
            assert all(code in tags for code, *_ in place) and not (42112 in tags or 42113 in tags)
            assert (tiff.asarray() == LEVELS[..., 0]).all()
    assert read_georeference(put_sample(MASK)) is None
    assert read_georeference(tmp_path / "train/masks/a.png") is None


def test_a_white_tile_belongs_to_a_set_of_four_bands(put, opened):
    for name, values in (("a", LEVELS[..., :4]), ("b", np.full((12, 16, 4), 255))):
        put(f"images/{name}.png", values)
        put(f"masks/{name}.png", MASK)
    dataset = opened()
    assert {dataset.load(sample)[0].shape[2] for sample in dataset.layout.samples} == {4}


def test_a_band_in_other_units_is_noticed(put_sample, tmp_path):
    put_sample(LEVELS[..., :2].astype(np.float32))
    own = Preprocessing((0.5,) * 2, (0.2,) * 2, value_range=((0, 250), (0, 1)))
    model = ModelConfig("espnet", 2, preprocessing=own)
    notes = open_for_scoring(tmp_path, "all", model, DataOptions()).notes
    assert any(note.startswith("band 2 reaches far beyond") for note in notes)


@pytest.mark.parametrize(("bands", "version"), [(3, 1), (5, 2)])
def test_the_bands_are_stored_with_the_model(put_sample, opened, bands, version):
    put_sample(LEVELS[..., :bands].astype(np.uint8))
    dataset = opened(in_channels=3)
    record = {"data": dataset.record()}
    model = ModelConfig("espnet", 2, preprocessing=dataset.preprocessing, metadata=record)
    assert model.to_json()["format_version"] == version
    assert ModelConfig.from_json(model.to_json()).preprocessing.max_bands == bands
