import pytest
import timm
import torch

from mbaops.errors import InputError
from mbaops.extras import require
from mbaops.models import MODEL_NAMES, create_model, load, save
from mbaops.models.registry import model_options


def test_the_config_records_every_option():
    config = create_model("espnet", 3, q=1).config
    assert config.options == {"p": 2, "q": 1, "decoder": "cityscapes"}
    assert (config.task, config.class_names) == ("segmentation", ("0", "1", "2"))


@pytest.mark.parametrize(
    ("name", "classes", "options", "message"),
    [
        ("espnett", 3, {}, "did you mean 'espnet'.*mpfanet"),
        ("espnet", 3, {"decodr": "camvid"}, "no option 'decodr'.*did you mean 'decoder'"),
        ("espnet", 3, {"decoder": "voc"}, "decoder must be one of 'cityscapes', 'camvid'"),
        ("espnet", 3, {"q": "8"}, "q must be int"),
        ("espnet", 0, {}, "classes, got 0"),
    ],
)
def test_a_wrong_argument_is_named(name, classes, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, classes, **options)


def test_a_missing_library_gives_the_install_command():
    with pytest.raises(ImportError, match=r"absent_library.*pip install .*\[export\]"):
        require("export", "torch", "absent_library")


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("channels", [1, 5])
def test_every_network_takes_any_number_of_bands(name, channels):
    options = {"backbone": "test_resnet"} if "backbone" in model_options(name) else {}
    with torch.device("meta"):
        model = create_model(name, 2, channels, **options).eval()
    assert model.config.in_channels == next(model.parameters()).shape[1] == channels
    assert model.config.to_json()["format_version"] == 2


def test_a_model_of_four_bands_trains_and_opens_again(tmp_path):
    model, x = create_model("espnet", 2, 4, p=1, q=1, decoder="camvid"), torch.randn(2, 4, 17, 20)
    model(x).sum().backward()
    save(model, tmp_path)
    torch.testing.assert_close(load(tmp_path)(x), model.eval()(x))
    with pytest.raises(ValueError, match="must have 4 channels"):
        model(x[:, :3])


def test_a_pretrained_first_layer_is_summed_for_grey_images(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, file := tmp_path / "trunk.pth")
    model = create_model("mpfanet", 2, 1, file, backbone="test_resnet", width=16)
    expected = weights["conv1.0.weight"].sum(1, keepdim=True)
    torch.testing.assert_close(next(model.parameters()), expected)
    # Release 0.1 took the file in the third place.
    model = create_model("mpfanet", 2, file, backbone="test_resnet", width=16)
    torch.testing.assert_close(next(model.parameters()), weights["conv1.0.weight"])


def test_what_the_first_release_can_describe_is_written_in_format_1():
    content = create_model("espnet", 3, q=1).config.to_json()
    assert content["format_version"] == 1 and "size_multiple" not in content
    assert create_model("espnet", 3, q=1, decoder_width=8).config.to_json()["format_version"] == 2
