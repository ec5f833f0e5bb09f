"""Batches, probabilities and thresholds, for modules that know nothing of mbaops."""

import csv
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from mbaops.errors import InputError
from mbaops.inference import Predictor, predict
from mbaops.inference.preprocessing import preprocess
from mbaops.models import ModelConfig, Network, Preprocessing, set_config


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


def logits_of(model, image, preprocessing=None):
    x = torch.from_numpy(image).permute(2, 0, 1)[None]
    with torch.no_grad():
        logits = model(preprocess(x, preprocessing or Preprocessing()))
    return F.interpolate(logits, image.shape[:2], mode="bilinear")[0]


class Aligned(Network):
    align_corners = True

    def __init__(self, size):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 4, 4)
        self.config = ModelConfig("toy", 4, preprocessing=Preprocessing(size=size))

    def logits(self, x):
        return self.conv(x)

    def forward(self, x):
        return F.interpolate(self.conv(x), x.shape[2:], mode="bilinear", align_corners=True)


@pytest.mark.parametrize(("tile", "stride"), [(None, 4), (32, 1)])
@pytest.mark.parametrize("outputs", [1, 5])
def test_a_bare_module_gives_its_own_probabilities(outputs, tile, stride):
    model, image = nn.Conv2d(3, outputs, stride, stride), noise(72, 100, 3)
    logits, predictor = logits_of(model, image), Predictor(model, "cpu", tile)
    expected = logits.sigmoid() if outputs == 1 else logits.softmax(0)
    np.testing.assert_allclose(predictor.probabilities(image), expected, atol=1e-5, strict=True)
    mask = logits > 0 if outputs == 1 else logits.argmax(0)
    assert (predictor(image) == mask.numpy()).mean() > 0.999
    assert model.training and not hasattr(model, "config")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [None, (16, 12)])
def test_aligned_corners_are_those_of_the_networks_input(size, dtype):
    model, image = Aligned(size), noise(32, 48, 3)
    expected = logits_of(model, image, model.config.preprocessing).softmax(0).numpy()
    predictor = Predictor(model, "cpu", dtype=dtype)
    np.testing.assert_allclose(predictor.probabilities(image), expected, atol=0.01)
    assert (predictor(image) == expected.argmax(0)).mean() > 0.98


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("task", ["segmentation", "multilabel", "classification"])
def test_a_batch_gives_what_its_images_do(toy, task, tile):
    predictor, images = Predictor(toy(task=task), "cpu", tile), noise(5, 120, 150, 3)
    tensor = torch.from_numpy(images).permute(0, 3, 1, 2)
    for run in (predictor, predictor.probabilities):
        expected = np.stack([run(image) for image in images])
        for batch in (images, tensor, list(tensor)):
            np.testing.assert_allclose(run(batch), expected, atol=1e-6, strict=True)
        mixed = [images[0], images[1, :9], tensor[2, :, :9] / 255, Image.fromarray(images[3])]
        for found, image in zip(run(mixed), mixed, strict=True):
            np.testing.assert_allclose(found, run(image), atol=1e-6, strict=True)
    assert predictor([]) == []


def test_small_images_of_one_size_run_together(toy):
    predictor, sizes = Predictor(toy(), "cpu"), []
    predictor.model.module.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    predictor([*noise(3, 8, 8, 3), *noise(2, 8, 9, 3), *noise(2, 300, 300, 3)])
    assert sizes == [3, 2, 1, 1]


def test_tiled_probabilities_take_little_beside_the_result(toy):
    predictor, image = Predictor(toy(), "cpu", 128), noise(600, 700, 3)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        result = predictor.probabilities(image)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.2 * result.nbytes
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < result.nbytes / 10


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_threshold_is_on_the_probability(outputs, tile):
    model, image = nn.Conv2d(3, outputs, 2, 2), noise(40, 70, 3)
    probability = Predictor(model, "cpu", tile).probabilities(image)[-1]
    for threshold in np.quantile(probability, [0.2, 0.9]):
        mask = Predictor(model, "cpu", tile, threshold=threshold)(image)
        assert (mask == (probability > threshold)).mean() > 0.999


def test_a_threshold_is_refused_where_it_means_nothing(toy):
    for model in (toy(), toy(task="classification")):
        with pytest.raises(InputError, match=r"binary and multi-label.*3 classes"):
            Predictor(model, threshold=0.5)
    for threshold in (0, 1, float("nan")):
        with pytest.raises(InputError, match="between 0 and 1"):
            Predictor(toy(task="multilabel"), threshold=threshold)


def test_predict_writes_probabilities(toy, tmp_path, file_size_limit):
    image, path = noise(9, 12, 3), tmp_path / "a.png"
    Image.fromarray(image).save(path)
    predict(toy(), path, tmp_path / "maps", probabilities=True)
    with file_size_limit(1000), pytest.raises(InputError, match="too large"):
        predict(toy(size=(2, 2)), path, tmp_path / "maps", probabilities=True, overwrite=True)
    stored = np.load(tmp_path / "maps/probabilities/a.npy")
    np.testing.assert_array_equal(stored, Predictor(toy()).probabilities(image), strict=True)

    classifier = toy(task="classification")
    predict(classifier, path, tmp_path / "table", probabilities=True)
    (row,) = csv.DictReader((tmp_path / "table/predictions.csv").read_text().splitlines())
    found = [float(row[f"p({name})"]) for name in "012"]
    assert found == pytest.approx(Predictor(classifier)(image), abs=1e-6)


@pytest.mark.parametrize("task", ["segmentation", "multilabel"])
def test_a_geotiffs_results_keep_its_place_and_its_gaps(task, tmp_path):
    model = nn.Conv2d(5, 2, 1)
    bands = replace(Preprocessing().with_channels(5), value_range=(0, 255))
    set_config(model, ModelConfig("custom/toy", 2, task=task, preprocessing=bands))
    image = noise(20, 30, 5).astype(np.int16)
    image[:4] = -7
    place = [(33550, 12, 3, (10.0, 10.0, 0.0)), (33922, 12, 6, (0, 0, 0, 5e5, 4e6, 0))]
    tags = [*place, (42113, 2, 0, "-7")]
    tifffile.imwrite(tmp_path / "a.tif", image, planarconfig="contig", extratags=tags)
    predict(model, tmp_path / "a.tif", tmp_path / "out", probabilities=True)

    results = [*sorted((tmp_path / "out/masks").rglob("*.*")), tmp_path / "out/probabilities/a.tif"]
    for path in results:
        with tifffile.TiffFile(path) as tiff:
            assert [tiff.pages.first.tags[tag[0]].value for tag in place] == [t[3] for t in place]
    *masks, probabilities = map(tifffile.imread, results)
    assert not probabilities[:, :4].any() and probabilities[:, 4:].all()
    if task == "multilabel":
        np.testing.assert_array_equal(masks, 255 * (probabilities > 0.5))
    else:
        expected = np.where(probabilities.any(0), probabilities.argmax(0), 255)
        np.testing.assert_array_equal(masks, [expected])
    with pytest.raises(InputError, match=r"a\.tif exists"):
        predict(model, tmp_path / "a.tif", tmp_path / "out")
