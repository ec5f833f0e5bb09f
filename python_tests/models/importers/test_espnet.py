import contextlib

import numpy as np
import pytest
import torch

import mbaops
from mbaops.data.images import list_images, read_mask
from mbaops.errors import InputError
from mbaops.models.importers import import_espnet
from mbaops.models.weight_files import read_checkpoint


@pytest.fixture
def camvid_file(shared_data):
    return shared_data / "espnet/espnet_p_2_q_8_camvid.pth"


@pytest.mark.parametrize("path", [contextlib.nullcontext, mbaops.use_reference])
def test_the_camvid_weights_score_as_published(camvid_file, shared_data, tmp_path, path):
    import_espnet(camvid_file, tmp_path, preset="camvid")
    predictor = mbaops.Predictor(tmp_path, "cpu")
    matrix = np.zeros((12, 12), np.int64)
    with path():
        for image in list_images(shared_data / "camvid/val"):
            truth = read_mask(shared_data / f"camvid/valannot/{image.stem}.png")
            matrix += np.bincount((truth * 12 + predictor(image)).ravel(), minlength=144).reshape(
                12, 12
            )
    matrix = matrix[:11]
    hits = matrix.diagonal()
    iou = hits / (matrix.sum(1) + matrix.sum(0)[:11] - hits)
    assert 100 * iou.mean() == pytest.approx(69.85, abs=0.05)
    assert 100 * hits.sum() / matrix.sum() == pytest.approx(92.57, abs=0.05)


def test_the_cityscapes_weights_find_the_road(shared_data, tmp_path):
    config = import_espnet(shared_data / "espnet/espnet_p_2_q_8.pth", tmp_path, preset="cityscapes")
    image = list_images(shared_data / "camvid/val")[0]
    road = read_mask(shared_data / f"camvid/valannot/{image.stem}.png") == 3
    mask = mbaops.Predictor(tmp_path, "cpu")(image)
    assert config.class_names[np.bincount(mask[road]).argmax()] == "road"


def test_explicit_preprocessing_and_classes(camvid_file, tmp_path):
    classes = {"class_names": list("abcdefghijk"), "palette": [(7, 8, 9)] * 11}
    config = import_espnet(camvid_file, tmp_path, mean=[51, 102, 255], std=[1, 2, 3], **classes)
    assert mbaops.load(tmp_path).config == config
    assert config.preprocessing.mean == pytest.approx((0.2, 0.4, 1))
    assert (config.num_classes, config.void_id, config.palette[10]) == (11, 255, (7, 8, 9))
    with pytest.raises(InputError, match=r"exists.*--overwrite"):
        import_espnet(camvid_file, tmp_path, preset="camvid")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a preset"),
        ({"preset": "voc"}, "no preset 'voc'"),
        ({"preset": "cityscapes"}, "12 outputs, expected 20"),
        ({"preset": "camvid", "class_names": ["a"]}, "1 class names"),
    ],
)
def test_wrong_options_are_refused(camvid_file, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        import_espnet(camvid_file, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("encoder.level3.2.d8.conv.weight", None, "is missing"),
        ("encoder.b2.act.weight", torch.ones(3), r"has shape \(3,\), expected \(131,\)"),
        ("auxiliary.weight", torch.ones(3), "is not expected"),
    ],
)
def test_a_misfit_is_named_by_its_own_key(camvid_file, tmp_path, key, tensor, message):
    weights = read_checkpoint(camvid_file) | {key: tensor}
    torch.save({k: v for k, v in weights.items() if v is not None}, tmp_path / "changed.pth")
    with pytest.raises(InputError, match=f"{key} {message}"):
        import_espnet(tmp_path / "changed.pth", tmp_path / "out", preset="camvid")


def test_no_code_in_the_file_runs(tmp_path):
    marker = tmp_path / "ran"

    class LeavesMarker:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"classifier.weight": LeavesMarker()}, tmp_path / "code.pth")
    (tmp_path / "page.pth").write_text("<html>not found</html>")
    (tmp_path / "empty.pth").touch()
    for name, message in [("code", "runs no code"), ("page", "page.pth"), ("empty", "damaged")]:
        with pytest.raises(InputError, match=message):
            import_espnet(tmp_path / f"{name}.pth", tmp_path / "out", preset="camvid")
    assert not marker.exists()
