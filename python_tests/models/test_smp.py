"""The architectures of segmentation_models.pytorch compute what they do there."""

import json

import pytest
import safetensors.torch
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F

import mbaops
from mbaops.errors import InputError
from mbaops.models import as_network

SMALL = {"backbone": "tu-test_resnet"}
OPTIONS = {
    "DPT": {
        "backbone": "test_vit",
        "decoder_intermediate_channels": [8] * 4,
        "decoder_fusion_channels": 8,
        "dynamic_img_size": True,
    },
    **{
        name: SMALL | {"decoder_channels": [32, 16, 16, 16, 16]}
        for name in ("Unet", "UnetPlusPlus", "MAnet")
    },
    **{
        name: SMALL | {"decoder_channels": 16} for name in ("DeepLabV3", "DeepLabV3Plus", "UPerNet")
    },
}
ARCHITECTURES = [cls.__name__ for cls in smp.MODEL_ARCHITECTURES_MAPPING.values()]


def create(name, classes=3, in_channels=3, **options):
    options = OPTIONS.get(name, SMALL) | options
    return mbaops.create_model(f"smp:{name}", classes, in_channels, **options)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_equals_smps_at_any_size_and_opens_again(name, tmp_path):
    model, x = create(name, in_channels=4), torch.randn(1, 4, 128, 128)
    # In training, PAN needs a second image or one of 256 pixels a side.
    model.logits(torch.cat([x, -x]) if name == "PAN" else x).sum().backward()
    mbaops.save(model, tmp_path)
    loaded, plain = mbaops.load(tmp_path), getattr(smp, name)(**model.module.config).eval()
    plain.load_state_dict(loaded.state_dict())
    assert loaded.config == model.config and loaded.backbone_module() is loaded.module.encoder
    assert loaded.output_layer()[0] + ".weight" in plain.state_dict()
    with torch.no_grad():
        logits = F.interpolate(loaded.logits(x), 128, mode="bilinear", align_corners=True)
        torch.testing.assert_close(logits, plain(x), atol=1e-3, rtol=1e-3)
        assert loaded(x[:, :, :45, :9]).shape == (1, 3, 45, 9)


def test_the_logits_are_those_before_the_heads_upsampling_and_the_layers_are_patched():
    model = create("DeepLabV3Plus", backbone="mobilenet_v2")
    assert model.logits(torch.randn(2, 3, 32, 48)).shape == (2, 3, 8, 12) and model.align_corners
    assert not mbaops.patch(model).replaced and "PatchedConv2d" in repr(model)


def test_an_encoder_brings_its_own_statistics():
    preprocessing = create("FPN", in_channels=1, backbone="tu-test_resnet").config.preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0.5,), (0.5,))


def test_an_encoder_of_one_size_gets_resized_inputs():
    model = create("DPT", dynamic_img_size=False, img_size=64).eval()
    assert model.config.fixed_size == (64, 64)
    assert model(torch.randn(1, 3, 20, 30)).shape == (1, 3, 20, 30)


@pytest.mark.parametrize("backbone", ["mobilenet_v2", "tu-test_resnet"])
def test_a_pretrained_first_layer_is_adapted(backbone, tmp_path):
    encoder = smp.encoders.get_encoder(backbone)
    weights = getattr(encoder, "model", encoder).state_dict()
    torch.save(weights, file := tmp_path / "encoder.pth")
    model = create("Linknet", in_channels=4, backbone=backbone, pretrained_backbone=file)
    expected = next(iter(weights.values()))[:, [0, 1, 2, 0]] * 3 / 4
    torch.testing.assert_close(next(model.parameters()), expected)
    mbaops.save(model, tmp_path / "model")
    torch.save(dict(list(weights.items())[1:]), file)
    with pytest.raises(InputError, match="does not hold weights"):
        create("Linknet", backbone=backbone, pretrained_backbone=file)


def test_a_downloaded_encoder_brings_its_published_statistics(tmp_path, monkeypatch):
    weights = smp.encoders.get_encoder("mobilenet_v2").state_dict()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    published = {"input_range": [0, 255], "mean": [51, 102, 153], "std": [51] * 3}
    (tmp_path / "config.json").write_text(json.dumps(published))
    monkeypatch.setattr(
        smp.encoders, "hf_hub_download", lambda _, filename, **__: tmp_path / filename
    )
    model = create("Linknet", in_channels=1, backbone="mobilenet_v2", pretrained_backbone=True)
    assert (model.config.preprocessing.mean, model.config.preprocessing.std) == ((0.4,), (0.2,))
    summed = next(iter(weights.values())).sum(1, keepdim=True)
    torch.testing.assert_close(next(model.parameters()), summed)


def test_an_encoder_that_needs_real_tensors_to_be_built_is_saved(tmp_path):
    model = create("Segformer", backbone="mit_b0")
    mbaops.save(model, tmp_path)
    torch.testing.assert_close(mbaops.load(tmp_path).state_dict(), model.state_dict())


def test_the_users_own_smp_model_is_rebuilt_if_it_can_be(tmp_path):
    settings = {"encoder_name": "tu-test_resnet", "encoder_weights": None, "classes": 2}
    mbaops.save(smp.Linknet(**settings), tmp_path)
    assert mbaops.load(tmp_path).config.architecture == "smp:Linknet"
    mine = smp.FPN(**settings, activation="softmax2d", aux_params={"classes": 4}).eval()
    network, x = as_network(mine), torch.randn(1, 3, 64, 64)
    assert network.config.is_custom and not hasattr(mine, "mbaops_config")
    torch.testing.assert_close(network(x).softmax(1), mine(x)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "smp:from_pretrained"}, "no model 'smp:from_pretrained'"),
        ({"options": {"backbone": "tu-hf-hub:owner/name"}}, "unknown backbone"),
        ({"options": {"backbone": "tu-resnet18.a:b"}}, "unknown backbone"),
        ({"options": {"checkpoint_path": "weights.pth"}}, "no option 'checkpoint_path'"),
        ({"options": {"encoder_weights": "imagenet"}}, "no option 'encoder_weights'"),
        ({"options": {"encoder_depth": 9}}, "cannot build smp:Linknet"),
    ],
)
def test_a_folder_names_nothing_to_fetch_or_run(change, message, tmp_path):
    mbaops.save(create("Linknet"), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        mbaops.load(tmp_path)


def test_a_missing_smp_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("mbaops.extras.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"segmentation_models_pytorch.*\[smp\]"):
        mbaops.create_model("smp:Unet", 2)
