import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from mbaops.errors import InputError
from mbaops.models import ModelConfig, Preprocessing, create_model, load, save
from mbaops.patching import unpatch

FORMAT_1 = """{
  "format_version": 1,
  "architecture": "espnet",
  "num_outputs": 3,
  "options": {"p": 1, "q": 1, "decoder": "camvid"},
  "task": "segmentation",
  "class_names": ["Straße", "=1+1"],
  "palette": [[1, 2, 3], [4, 5, 6]],
  "preprocessing": {"mean": [0.1, 0.2, 0.3], "std": [7, 8, 9], "channel_order": "bgr",
                    "size": null},
  "ignore_index": 2,
  "metadata": {"note": [1, 2]}
}"""


def format_1_shapes():
    """The tensors of the model in FORMAT_1. Saved folders depend on these names."""
    shapes = {}

    def norm(name, channels):
        for tensor in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{name}.{tensor}"] = (channels,)
        shapes[f"{name}.num_batches_tracked"] = ()

    def norm_prelu(name, channels):
        norm(f"{name}.norm", channels)
        shapes[f"{name}.act.weight"] = (channels,)

    def esp(name, inputs, outputs, kernel):
        width = outputs // 5
        shapes[f"{name}.reduce.weight"] = (width, inputs, kernel, kernel)
        for arm in range(5):
            shapes[f"{name}.arms.{arm}.weight"] = (
                width if arm else outputs - 4 * width,
                width,
                3,
                3,
            )
        norm_prelu(name, outputs)

    esp("down4", 19, 64, 3)
    esp("blocks4.0", 64, 64, 1)
    esp("down8", 131, 128, 3)
    esp("blocks8.0", 128, 128, 1)
    esp("refine4", 10, 5, 1)
    widths = {
        "stem": 16,
        "fuse2": 19,
        "fuse4": 131,
        "fuse8": 256,
        "merge4": 10,
        "up4": 5,
        "refine2": 5,
    }
    for name, channels in widths.items():
        norm_prelu(name, channels)
    norm("norm8", 5)
    return shapes | {
        "stem.conv.weight": (16, 3, 3, 3),
        "score8.weight": (5, 256, 1, 1),
        "up8.weight": (5, 5, 2, 2),
        "score4.weight": (5, 131, 1, 1),
        "up4.conv.weight": (5, 5, 2, 2),
        "refine2.conv.weight": (5, 24, 3, 3),
        "classifier.weight": (5, 3, 2, 2),
    }


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(FORMAT_1, encoding="utf-8")
    weights = {
        key: torch.rand(shape) if shape else torch.tensor(5)
        for key, shape in format_1_shapes().items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_format_1_folder_opens(folder):
    random_state = torch.get_rng_state()
    model = load(folder)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model.training
    assert model.config.class_names == ("Straße", "=1+1")
    assert model.config.preprocessing == Preprocessing((0.1, 0.2, 0.3), (7, 8, 9), "bgr")
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)


def test_saving_a_loaded_model_keeps_everything(folder, tmp_path):
    model = load(folder).to(memory_format=torch.channels_last)
    save(torch.nn.DataParallel(model), tmp_path / "copy")
    assert json.loads((tmp_path / "copy/config.json").read_bytes()) == json.loads(FORMAT_1)
    torch.testing.assert_close(load(tmp_path / "copy").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("espnet_dbaspp", {"q": 1, "rates": (1, 2)}),
        ("deeplabv3plus", {"backbone": "test_resnet"}),
    ],
)
def test_a_new_model_round_trips_offline(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = create_model(name, 4, **options).eval()
    save(model, tmp_path / "new" / "model")
    loaded = load(str(tmp_path / "new" / "model"))
    x = torch.randn(1, 3, 33, 40)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded(x), model(x))


def test_a_config_saved_on_windows_opens(folder):
    (folder / "config.json").write_text(FORMAT_1, encoding="utf-8-sig", newline="\r\n")
    assert load(folder).config.class_names[0] == "Straße"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 3', "format 3.*upgrade mbaops"),
        ('"format_version": 1,', "", "no valid format_version"),
        ('"task"', '"tusk"', "missing keys: task"),
        ('"segmentation"', '"detection"', "task must be one of"),
        ('"espnet"', '"unet"', "no model 'unet'"),
        ('"q": 1', '"q": 2', r"blocks8\.1\.reduce\.weight is missing"),
        ('"q": 1', '"pretrained_backbone": true', "no option .pretrained_backbone"),
        ('"num_outputs": 3', '"num_outputs": 4', r"classifier\.weight has shape"),
        ("[7, 8, 9]", "[7, 8, 0]", "std positive"),
        (", [4, 5, 6]", "", "1 palette colours for 2 classes"),
        ("}\n}", "", "cannot read .*config.json"),
    ],
)
def test_a_faulty_config_is_refused(folder, old, new, message):
    (folder / "config.json").write_text(FORMAT_1.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load(folder)


def test_truncated_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        load(folder)


def test_a_run_folder_points_to_its_model(folder):
    with pytest.raises(InputError, match=r"did you mean .*model"):
        load(folder.parent)


def test_a_full_disk_keeps_the_old_model(folder, monkeypatch):
    model, before = load(folder), contents(folder)
    model.config = replace(model.config, ignore_index=255)

    def fill_up(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        save(model, folder)
    assert contents(folder) == before


def test_what_could_not_be_loaded_is_not_saved(folder):
    model, before = load(folder), contents(folder)
    model.classifier = torch.nn.ConvTranspose2d(5, 9, 2, bias=False)
    with pytest.raises(InputError, match=r"classifier\.weight has shape"):
        save(model, folder)
    with pytest.raises(InputError, match="Linear fails on images of 3 channels"):
        save(torch.nn.Linear(3, 3), folder)
    assert contents(folder) == before


def test_another_librarys_folder_is_not_overwritten(folder, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="not overwriting"):
        save(load(folder), tmp_path)


def test_weights_without_a_config_are_replaced_only_by_their_own_model(folder):
    model = load(folder)
    (folder / "config.json").unlink()
    save(model, folder)
    (folder / "config.json").unlink()
    safetensors.torch.save_file({"head.weight": torch.ones(3)}, folder / "model.safetensors")
    before = contents(folder)
    with pytest.raises(InputError, match=r"not overwriting .*model\.safetensors"):
        save(model, folder)
    assert contents(folder) == before


def test_only_a_hub_id_reaches_the_hub(folder, monkeypatch):
    requests = []

    def download(repo, revision, allow_patterns):
        requests.append((repo, revision))
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(folder.parent)
    for hub_id in ("hf://someone/roads", "someone/roads@v2", "hf://model/roads@v3"):
        assert load(hub_id).config.architecture == "espnet"
    for mistyped in ("run/model", "model/best", "./someone/roads", Path("someone/roads"), "roads"):
        with pytest.raises(InputError, match="there is no model folder"):
            load(mistyped)
    with pytest.raises(InputError, match="write hf://someone/roads"):
        load("someone/roads")
    assert requests == [("someone/roads", None), ("someone/roads", "v2"), ("model/roads", "v3")]


def test_a_flipped_bit_is_noticed(folder):
    save(load(folder), folder)
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-1000] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="do not match their checksum"):
        load(folder)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(folder, value):
    model, before = load(folder), contents(folder)
    model.norm8.running_var[2] = value
    with pytest.raises(InputError, match=r"norm8\.running_var holds NaN"):
        save(model, folder)
    assert contents(folder) == before
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    with pytest.raises(InputError, match=r"norm8\.running_var holds NaN"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda trunk: setattr(trunk, "act1", nn.GELU()), "act1 is GELU, expected ReLU"),
        (lambda trunk: setattr(trunk, "maxpool", nn.MaxPool2d(2)), "maxpool has kernel_size 2"),
        (lambda trunk: setattr(trunk.bn1, "eps", 0.1), "bn1 has eps 0.1"),
        (lambda trunk: trunk.layer1.append(nn.Tanh()), r"layer1\.1 is not expected"),
        (lambda trunk: delattr(trunk, "act1"), "act1 is missing"),
    ],
)
def test_a_change_that_the_weights_do_not_show_is_not_saved(tmp_path, change, complaint):
    model = create_model("mpfanet", 2, backbone="test_resnet", width=16)
    change(model.backbone)
    with pytest.raises(InputError, match=complaint):
        save(model, tmp_path)


def test_changes_that_keep_the_function_are_saved(tmp_path):
    model = create_model("mpfanet", 2, backbone="test_efficientnet", width=16)
    model.backbone.bn1.momentum, model.classifier = 0.01, nn.Conv2d(16, 2, 1)
    save(convert_sync_batchnorm(unpatch(model)), tmp_path)
    assert torch.equal(load(tmp_path).classifier.weight, model.classifier.weight)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
def test_any_path_and_any_class_name_round_trip(folder, tmp_path):
    model, name = load(folder), os.fsdecode(b"Ren\xe9")
    ranged = replace(model.config.preprocessing, value_range=(0, 4095))
    model.config = replace(model.config, class_names=(name, "b"), preprocessing=ranged)
    save(model, tmp_path / name)
    assert load(tmp_path / name).config == model.config


@pytest.mark.parametrize("own", ["v2", None, ["a"], {"ignore": "x"}, {"codes": {"road": "R"}}])
def test_a_users_metadata_is_no_record_of_training(own):
    assert ModelConfig("espnet", 2, metadata={"data": own}).data_record == {}
    record = {"codes": {"255": -100, "#0a0b0c": 1}}
    assert ModelConfig("espnet", 2, metadata={"data": record}).data_record == record
