import copy
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import mbaops
from mbaops import freeze
from mbaops.errors import InputError
from mbaops.models import create_model
from mbaops.models.backbone import create_backbone


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("deeplabv3plus", {}, 39_761_845),
        ("deeplabv3plus", {"aggregator": "mrb"}, 41_018_037),
        ("deeplabv3plus", {"aggregator": "overlap_cnn"}, 40_484_277),
        ("deeplabv3plus", {"aggregator": "omrb"}, 40_298_165),
        ("deeplabv3plus_wide", {}, 55_296_437),
        ("deeplabv3plus_mba", {}, 55_330_475),
        ("deeplabv3plus_mba", {"aggregator": "conv"}, 54_794_155),
        ("deeplabv3plus_mba", {"aggregator": "mrb"}, 57_033_387),
        ("deeplabv3plus_mba", {"aggregator": "overlap_cnn"}, 55_516_587),
        ("deeplabv3plus_mba", {"caps": False}, 55_330_465),
    ],
)
def test_parameter_count(name, options, parameters):
    with torch.device("meta"):
        model = create_model(name, 21, **options)
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return create_model("deeplabv3plus_mba", 5, backbone="resnet10t")


@pytest.mark.parametrize("size", [(17, 1), (37, 70)])
def test_a_single_image_of_any_size_trains(model, size):
    model.zero_grad()
    out = model.train()(torch.randn(1, 3, *size))
    assert out.shape == (1, 5, *size)
    out.square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_fused_frozen_and_reference_agree(model):
    x = torch.randn(1, 3, 65, 50)
    frozen = freeze(model.eval())
    with torch.no_grad():
        with mbaops.use_reference():
            expected = model(x)
        for found in (model(x), frozen(x)):
            assert (found - expected).norm() < 1e-4 * expected.norm()
    assert frozen.logits(x).shape == (1, 5, 17, 13)
    assert frozen(x[..., :1, :1]).shape == (1, 5, 1, 1)


def test_fused_and_reference_paths_learn_camvid_alike(shared_data):
    def read(folder, resample):
        files = sorted((shared_data / "camvid" / folder).iterdir())[::40][:8]
        return torch.tensor(np.stack([Image.open(f).resize((128, 96), resample) for f in files]))

    images = read("train", Image.BILINEAR).permute(0, 3, 1, 2) / 64 - 2
    labels = read("trainannot", Image.NEAREST).long()
    start = create_model("deeplabv3plus_mba", 12, backbone="test_resnet")
    start.pyramid.aggregator.dropout.p = 0  # the two paths would draw different masks
    curves = []
    for path in (nullcontext, mbaops.use_reference):
        model, losses = copy.deepcopy(start), []
        # At three times this rate, rounding noise in the input moves the reference's loss by 1%.
        optimiser = torch.optim.SGD(model.parameters(), 0.003, momentum=0.9)
        for step in range(8):
            batch = slice(step % 2, None, 2)
            with path():
                loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(losses)
    fused, reference = curves
    assert fused[-1] < 0.5 * fused[0]
    assert fused[:2] == pytest.approx(reference[:2], rel=1e-3)
    assert fused == pytest.approx(reference, rel=0.05)


@pytest.mark.parametrize("stride", [8, 16])
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_050"])
def test_backbone_gives_the_strides_and_widths_it_reports(name, stride):
    trunk, widths = create_backbone(name, (4, stride))
    shapes = [tuple(feature.shape[1:3]) for feature in trunk(torch.randn(2, 3, 32, 32))]
    assert shapes == [(widths[0], 8), (widths[1], 32 // stride)]


def test_local_weights_load_and_wrong_ones_are_named(tmp_path):
    source, path = timm.create_model("resnet10t"), tmp_path / "weights.safetensors"
    save_file(source.state_dict(), path)
    trunk, _ = create_backbone("resnet10t", (4, 16), str(path))
    assert torch.equal(trunk.layer4[0].conv2.weight, source.layer4[0].conv2.weight)
    for other in ("resnet18", "mobilenetv2_050"):
        with pytest.raises(InputError, match=f"does not hold weights for backbone '{other}'"):
            create_backbone(other, (4, 16), str(path))
    with pytest.raises(InputError, match="no such file"):
        create_backbone("resnet10t", (4, 16), str(tmp_path / "absent.pth"))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_a_file_of_weights_loads_whole_or_not_at_all(name, tmp_path):
    weights, path = timm.create_model(name, num_classes=7).state_dict(), tmp_path / "weights.pth"
    torch.save({"state_dict": {f"module.{key}": t for key, t in weights.items()}}, path)
    trunk, _ = create_backbone(name, (4, 16), str(path))
    assert all(torch.equal(tensor, weights[key]) for key, tensor in trunk.state_dict().items())

    last = [key for key in trunk.state_dict() if key.endswith(".weight")][-1]
    for content, complaint in [
        ({f"encoder.{key}": t for key, t in weights.items()}, r"lacks \d+ of the"),
        ({key: t for key, t in weights.items() if key != last}, f"lacks 1 of .*{last}"),
        (weights | {last.replace(".0.", ".9.", 1): weights[last]}, "layers that the backbone"),
        (weights | {last: weights[last] * torch.nan}, "holds NaN"),
        ({}, "holds no state dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=complaint):
            create_backbone(name, (4, 16), str(path))


@pytest.mark.parametrize(("name", "mean"), [("xception41", 0.5), ("resnet10t", 0.485)])
def test_images_are_normalised_as_the_backbone_was_trained(name, mean):
    with torch.device("meta"):
        model = mbaops.create_model("deeplabv3plus", 2, backbone=name)
    assert model.config.preprocessing.mean[0] == mean
    assert model.config.preprocessing.std == timm.get_pretrained_cfg(name).std


@pytest.mark.parametrize("name", ["repvgg_a0", "mobileone_s0"])
def test_a_strided_1x1_convolution_of_the_image_gets_its_gradient(name):
    """These stems have one, on which oneDNN corrupts memory if the image is NHWC."""
    stem = create_backbone(name, (4, 16))[0].stem
    image, upstream = torch.randn(2, 3, 96, 96), torch.randn(2, 48, 48, 48)
    gradients = []
    with mbaops.use_reference():
        gradients.append(torch.autograd.grad(stem(image), list(stem.parameters()), upstream))
    image = image.contiguous(memory_format=torch.channels_last)
    gradients.append(torch.autograd.grad(stem(image), list(stem.parameters()), upstream))
    expected, found = (torch.cat([g.flatten() for g in each]) for each in gradients)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route to host")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(InputError, match=r"could not download.*local weights file.*no route"):
        create_backbone("resnet10t", (4, 16), True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet5", "unknown backbone"), ("vit_tiny_patch16_224", "stride"), ("vgg11", "stride")],
)
def test_an_unsuitable_backbone_is_named(name, message):
    with pytest.raises(InputError, match=f"{message}.*Families that work"):
        create_backbone(name, (4, 16))
