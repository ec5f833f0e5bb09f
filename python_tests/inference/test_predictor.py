from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from mbaops.errors import InputError
from mbaops.inference import Predictor
from mbaops.inference.overlay import overlay
from mbaops.inference.preprocessing import preprocess
from mbaops.inference.tiling import blended_tiles
from mbaops.models import ModelConfig, Preprocessing, create_model, save


def test_preprocessing_orders_scales_and_resizes():
    images = torch.tensor([255, 51, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 8, 6)
    x = preprocess(images, Preprocessing((0.1, 0.2, 0.3), (1, 2, 4), "bgr", (3, 5)))
    expected = torch.tensor([-0.1, 0, 0.175]).view(1, 3, 1, 1).expand(1, 3, 3, 5)
    torch.testing.assert_close(x, expected)


def test_every_form_of_an_image_gives_the_same_mask(toy, scene, tmp_path):
    image, mask = scene()
    Image.fromarray(image).save(tmp_path / "a.png")
    forms = [
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        Image.fromarray(image).convert("RGBA"),
        np.asarray(Image.fromarray(image)),
        np.ascontiguousarray(image[..., ::-1])[..., ::-1],
        np.dstack([image, mask]),
        image.astype(np.uint16) * 257,
        image / 255,
        torch.from_numpy(image).permute(2, 0, 1),
        (torch.from_numpy(image).permute(2, 0, 1) / 255).bfloat16().requires_grad_(),
    ]
    predictor = Predictor(toy(), "cpu")
    for form in forms:
        np.testing.assert_array_equal(predictor(form), mask, strict=True)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), r"got \(3, 8, 8\)"),
        (np.full((8, 8, 3), 200.0), "from 200 to 200"),
        (np.full((8, 8, 3), 200), "got int64"),
        (np.zeros((0, 8), np.uint8), r"got \(0, 8\)"),
        (torch.zeros(8, 8, 3), r"is \(H, W\) or \(bands, H, W\).*got \(8, 8, 3\)"),
        (torch.full((3, 8, 8), -1.5), "from -1.5 to -1.5"),
        (torch.zeros(0, 3, 8, 8), "holds no image"),
        (np.zeros((2, 3, 8, 8), np.uint8), r"is \(H, W\) or \(H, W, bands\)"),
        (5, "got int"),
        ("absent.png", "absent.png"),
    ],
)
def test_an_ambiguous_image_is_refused(toy, image, message):
    with pytest.raises(InputError, match=message):
        Predictor(toy(), "cpu")(image)


def test_bad_options_are_named(toy):
    with pytest.raises(InputError, match="device 'gpu'"):
        Predictor(toy(), "gpu")
    with pytest.raises(InputError, match="tile must be at least"):
        Predictor(toy(), tile=0)
    with pytest.raises(InputError, match="got int8"):
        Predictor(toy(), dtype=torch.int8)


class Scales(nn.Conv2d):
    """Output c is the input's channel c times `factor`. It notes the type that it computed in."""

    def __init__(self, task, factor=1):
        super().__init__(3, 3, 1, bias=False)
        self.weight.data = torch.eye(3).view(3, 3, 1, 1) * factor
        self.config = ModelConfig("toy", 3, task=task)

    def forward(self, x):
        y = super().forward(x)
        type(self).computed_in = y.dtype
        return y.mean((2, 3)) if self.config.task == "classification" else y


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
@pytest.mark.parametrize("task", ["segmentation", "multilabel", "classification"])
def test_half_types_give_results_of_the_same_type(scene, task, dtype):
    image, _ = scene(40, 50)
    expected = Predictor(Scales(task), "cpu")(image)
    for tile in (None, 32):
        predictor = Predictor(Scales(task), "cpu", tile, dtype)
        np.testing.assert_allclose(predictor(image), expected, atol=0.01, strict=True)
        assert Scales.computed_in == predictor.dtype != torch.float32


def test_an_overflow_of_float16_is_refused():
    predictor = Predictor(Scales("segmentation", 6e4), "cpu", dtype="float16")
    with pytest.raises(InputError, match="too large for float16"):
        predictor(np.zeros((4, 4), np.uint8))
    assert predictor(np.full((4, 4), 120, np.uint8)).shape == (4, 4)


def test_ids_past_the_range_of_int16_survive(toy):
    model = toy()
    model.config = replace(model.config, num_outputs=40_000, class_names=(), palette=())
    model.forward = lambda x: torch.arange(40_000.0).view(1, -1, 1, 1)
    mask = Predictor(model, "cpu")(np.zeros((1, 2), np.uint8))
    np.testing.assert_array_equal(mask, np.full((1, 2), 39_999, np.uint16), strict=True)


def test_a_saved_model_predicts_any_size(scene, tmp_path):
    model = create_model("espnet_dbaspp", 5, p=1, q=1).eval()
    save(model, tmp_path)
    predictor = Predictor(tmp_path, "cpu")
    for size in [(1, 1), (20, 63), (60, 60)]:
        image, _ = scene(*size)
        x = preprocess(torch.from_numpy(image).permute(2, 0, 1)[None], model.config.preprocessing)
        assert (predictor(image) == model(x)[0].argmax(0).numpy()).mean() > 0.999


@pytest.mark.parametrize("tile", [None, 32])
def test_tasks_and_void(toy, scene, tile):
    image, mask = scene(70, 100)
    labels = Predictor(toy(task="multilabel"), "cpu", tile)(image)
    np.testing.assert_array_equal(labels, image.transpose(2, 0, 1) > 0, strict=True)
    with_void = Predictor(toy(class_names=("a", "b"), ignore_index=255), "cpu", tile)(image)
    np.testing.assert_array_equal(with_void, np.where(mask == 2, 255, mask))
    probabilities = Predictor(toy(task="classification"), "cpu", tile)(image * [0, 1, 0] / 255)
    assert probabilities.argmax() == 1 and probabilities.sum() == pytest.approx(1)


def test_a_model_with_its_own_size_answers_at_the_images(toy):
    image = np.zeros((40, 64, 3), np.uint8)
    image[:, :32, 1] = image[:, 32:, 2] = 255
    np.testing.assert_array_equal(Predictor(toy(size=(8, 8)), "cpu")(image), image.argmax(2))


@pytest.mark.parametrize(("height", "width"), [(64, 65), (30, 400), (121, 177), (289, 1)])
def test_tiles_cover_the_image_once_and_blend_to_the_whole(height, width):
    whole = torch.randn(2, height, width)
    total = torch.zeros_like(whole)

    def score(rows, columns):
        assert max(rows.stop - rows.start, columns.stop - columns.start) <= 64
        return whole[:, rows, columns].clone()

    for rows, columns, scores in blended_tiles(score, height, width, 64):
        total[:, rows, columns] += scores
    torch.testing.assert_close(total, whole)


def test_neighbouring_tiles_fade_into_each_other():
    def score(rows, columns):
        value = float(rows.start > 0) + float(columns.start > 0)
        return torch.full((1, rows.stop - rows.start, columns.stop - columns.start), value)

    blended = torch.empty(1, 120, 120)
    for rows, columns, scores in blended_tiles(score, 120, 120, 64):
        blended[:, rows, columns] = scores
    ramp = ((torch.arange(120) - 55.5) / 8).clamp(0, 1)
    torch.testing.assert_close(blended[0], ramp[:, None] + ramp)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64])
def test_an_overlay_is_half_colour_and_leaves_void_alone(dtype):
    image = np.full((1, 3, 3), 100, np.uint8)
    picture = overlay(image, np.array([[0, 1, 255]], dtype), [(0, 0, 0), (200, 100, 0)])
    assert picture.tolist() == [[[50, 50, 50], [150, 100, 50], [100, 100, 100]]]
