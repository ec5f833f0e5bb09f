import json

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch

import mbaops
from mbaops.cli import main
from mbaops.errors import InputError
from mbaops.models.importers import import_smp

MEAN, STD = [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
NORMALIZE = {"__class_fullname__": "Normalize", "mean": MEAN, "std": STD, "max_pixel_value": 1.0}
RESIZE = {"__class_fullname__": "Resize", "p": 1.0, "height": 32, "width": 64}


def write_steps(folder, *steps):
    pipeline = {"transform": {"__class_fullname__": "Compose", "p": 1.0, "transforms": steps}}
    (folder / "albumentations_config.json").write_text(json.dumps(pipeline))


def publish(folder, **options):
    model = smp.Linknet("tu-test_resnet", encoder_weights=None, **{"classes": 3} | options)
    model.save_pretrained(folder)
    return model.eval()


def test_the_command_imports_a_model_that_predicts_as_smp_does(tmp_path, capsys):
    theirs = publish(tmp_path / "smp", aux_params={"classes": 2})
    write_steps(tmp_path / "smp", RESIZE, NORMALIZE, {"__class_fullname__": "ToTensorV2"})
    with pytest.raises(InputError, match="mbaops import smp"):
        mbaops.load(tmp_path / "smp")
    out = str(tmp_path / "model")
    assert (
        main(["import", "smp", str(tmp_path / "smp"), "--out", out, "--class-names", *"abc"]) == 0
    )
    assert "resized to 64x32" in capsys.readouterr().out
    image = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    x = torch.from_numpy((image - MEAN) / STD).float().permute(2, 0, 1)[None]
    predictor = mbaops.Predictor(out, "cpu")
    assert predictor.config.class_names == tuple("abc")
    assert (predictor(image) == theirs(x)[0][0].argmax(0).numpy()).mean() > 0.999


def test_a_hub_id_fetches_only_the_files_that_are_read(tmp_path, monkeypatch):
    publish(tmp_path / "snapshot", classes=1, in_channels=4)
    requests = []

    def download(repo, revision, allow_patterns):
        requests.append((repo, revision, {name.rpartition(".")[2] for name in allow_patterns}))
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    config = import_smp("owner/name", "model")
    assert (config.task, config.in_channels) == ("multilabel", 4)
    with pytest.raises(InputError, match="no model folder"):
        import_smp("snapshot/typo", "other")
    assert requests == [("owner/name", None, {"json", "safetensors"})]


def test_steps_are_chained_and_those_that_cannot_be_followed_are_named(tmp_path):
    publish(tmp_path)
    to_float = {"__class_fullname__": "ToFloat", "max_value": 255}
    write_steps(tmp_path, to_float, NORMALIZE | {"mean": 0.5, "std": [0.1, 0.2, 0.25]})
    found = import_smp(tmp_path, tmp_path / "a").preprocessing
    assert found.mean + found.std == pytest.approx((0.5, 0.5, 0.5, 0.1, 0.2, 0.25))
    write_steps(tmp_path, {"__class_fullname__": "LongestMaxSize", "max_size": 64}, NORMALIZE)
    with pytest.warns(UserWarning, match="no LongestMaxSize"):
        import_smp(tmp_path, tmp_path / "b")
    write_steps(tmp_path, {"__class_fullname__": "Lambda"})
    with pytest.raises(InputError, match=r"no step like its Lambda\. Give --mean"):
        import_smp(tmp_path, tmp_path / "c")
    config = import_smp(tmp_path, tmp_path / "c", mean=[0] * 3, std=[1] * 3, size=[8, 16])
    assert (config.preprocessing.std, config.preprocessing.size) == ((1, 1, 1), (8, 16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_model_class": "from_pretrained"}, "no model 'smp:from_pretrained'"),
        ({"_model_class": None}, "smp did not write it"),
        ({"checkpoint_path": "weights.pth"}, "does not pass checkpoint_path"),
        ({"classes": 4}, "does not fit smp:Linknet: size mismatch for segmentation_head"),
        ({}, "only safetensors"),
    ],
)
def test_a_faulty_folder_is_refused(change, message, tmp_path):
    publish(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    if not change:
        (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        import_smp(tmp_path, tmp_path / "model")
    assert not (tmp_path / "model").exists()
