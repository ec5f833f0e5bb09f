"""A module from anywhere is treated as one of our networks."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mbaops
from mbaops.errors import InputError
from mbaops.models import Network, as_network, config_of, custom_model
from mbaops.models.folder import assemble
from mbaops.patching import patched


class Toy(nn.Module):
    """Its logits are at a quarter of the input's size, and `wrap` packs them."""

    def __init__(self, num_classes=3, in_channels=3, wrap=lambda logits: logits):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(in_channels, 4, 3, 4, 1), nn.BatchNorm2d(4))
        self.head, self.wrap = nn.Conv2d(4, num_classes, 1), wrap

    def forward(self, x):
        return self.wrap(self.head(self.encoder(x)))


class UNet(nn.Module):
    """Its skip fits only at sides that divide by 8."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(6, 2, 1)

    def forward(self, x):
        return self.head(torch.cat([x, F.interpolate(F.avg_pool2d(x, 8), scale_factor=8)], 1))


@pytest.mark.parametrize(
    "wrap",
    [lambda y: y, lambda y: {"aux": None, "out": y}, lambda y: SimpleNamespace(logits=y)],
    ids=["tensor", "torchvision", "hugging_face"],
)
def test_logits_are_found_and_resized(wrap):
    module, x = Toy(5, 4, wrap).eval(), torch.randn(2, 4, 21, 30)
    network, expected = as_network(module), module.head(module.encoder(x))
    config = network.config
    assert (config.num_outputs, config.in_channels, config.size_multiple) == (5, 4, 1)
    torch.testing.assert_close(network.logits(x), expected)
    torch.testing.assert_close(network(x), F.interpolate(expected, (21, 30), mode="bilinear"))
    assert network.backbone_module() is module.encoder
    assert network.output_layer() == ("head", module.head)


def test_the_module_is_left_as_it_was():
    module = Toy()
    module.head.eval()
    names, state = set(vars(module)), {k: v.clone() for k, v in module.state_dict().items()}
    random_state = torch.get_rng_state()
    network = as_network(module)
    assert set(vars(module)) == names and torch.equal(torch.get_rng_state(), random_state)
    assert module.encoder[1].training and not module.head.training
    torch.testing.assert_close(network.state_dict(), state)
    with patched(network) as report:
        assert "module.encoder" in report.replaced
    assert type(module.encoder) is nn.Sequential


def test_an_adapter_loads_its_state_inside_another_module():
    first, second = (nn.ModuleDict({"model": as_network(Toy())}) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second["model"].module.head.weight, first["model"].module.head.weight)


def test_an_input_is_padded_to_the_multiple_that_the_module_needs():
    network, x = as_network(UNet()), torch.randn(1, 3, 13, 16)
    assert network.config.size_multiple == 8
    torch.testing.assert_close(network(x), network.module(F.pad(x, (0, 0, 0, 3)))[:, :, :13])


def test_logits_that_lose_a_row_count_as_needing_a_multiple():
    module = nn.Sequential(nn.MaxPool2d(4), nn.ConvTranspose2d(3, 2, 4, 4))
    assert as_network(module).config.size_multiple == 4


def test_a_module_of_one_size_gets_resized_inputs():
    network = as_network(nn.Sequential(nn.Conv2d(3, 2, 1, 8), nn.LayerNorm([28, 28])))
    assert network.config.fixed_size == network.config.preprocessing.size == (224, 224)
    assert network(torch.randn(1, 3, 10, 40)).shape == (1, 2, 10, 40)


def test_the_task_follows_from_the_output():
    assert as_network(Toy(1)).config.task == "multilabel"
    assert as_network(Toy(wrap=lambda y: y.mean((2, 3)))).config.task == "classification"


def test_a_subclass_of_network_gives_its_own_logits():
    class Mine(Toy, Network):
        align_corners = True

        def logits(self, x):
            return Toy.forward(self, x)

        def forward(self, x):
            return F.interpolate(self.logits(x), x.shape[2:], mode="bilinear", align_corners=True)

    module, x = Mine().eval(), torch.randn(1, 3, 20, 20)
    assert as_network(module).logits(x).shape == (1, 3, 5, 5)
    torch.testing.assert_close(as_network(module)(x), module(x))


@pytest.mark.parametrize(
    ("wrap", "needs", "message"),
    [
        (lambda y: y[:, 0], {}, r"returned shape \(2, 16, 16\).*\(N, classes, H, W\)"),
        (lambda y: y.permute(0, 2, 3, 1), {}, r"returned shape \(1, 32, 16, 3\)"),
        (lambda y: F.interpolate(y, scale_factor=8), {}, r"returned shape \(2, 3, 128, 128\)"),
        (lambda y: y.argmax(1), {}, "a tensor of torch.int64"),
        (lambda y: (y, y), {}, "returned tuple"),
        (lambda y: {"mask": y}, {}, r"keys \['mask'\]"),
        (lambda y: y, {"num_classes": 5}, "3 output channels, but there are 5 classes"),
        (lambda y: y, {"in_channels": 4}, "4 channels. Its first convolution takes 3"),
        (lambda y: y.mean((2, 3)), {"task": "segmentation"}, r"\(N, 3\), but .* \(N, 3, H, W\)"),
    ],
)
def test_a_wrong_output_is_named(wrap, needs, message):
    with pytest.raises(InputError, match=message):
        as_network(Toy(wrap=wrap), **needs)


def test_a_saved_module_is_filled_whole_and_carries_its_config(tmp_path):
    network = as_network(Toy(2, 4))
    network.config = replace(network.config, class_names=["a", "b"])
    mbaops.save(network, tmp_path)
    with pytest.raises(InputError, match=r"'Toy' is not one of mbaops's networks.*--model"):
        mbaops.load(tmp_path)
    with pytest.raises(InputError, match=r"do not fit this Toy: head.weight has shape"):
        mbaops.load(tmp_path, model=Toy(3, 4))
    mine = Toy(2, 4)
    mine.config = "its own"
    assert mbaops.load(tmp_path, model=mine) is mine and not mine.training
    torch.testing.assert_close(mine.state_dict(), network.module.state_dict())
    assert (mine.config, config_of(mine)) == ("its own", network.config)
    assert assemble(network.config, network.state_dict(), Toy(2, 4)).config is network.config


def test_one_of_our_models_with_a_changed_layer_is_saved_as_a_custom_one(tmp_path):
    def changed():
        model = mbaops.create_model("espnet", 2, p=1, q=1)
        model.norm8 = nn.GroupNorm(1, 5)
        return model

    model = changed()
    with pytest.raises(InputError, match=r"del model\.config"):
        mbaops.save(model, tmp_path)
    del model.config
    mbaops.save(model, tmp_path)
    torch.testing.assert_close(mbaops.load(tmp_path, changed()).state_dict(), model.state_dict())


@pytest.fixture
def my_code(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(
        "from torch import nn\n"
        "def build(num_classes, in_channels, side=1):\n"
        "    return nn.Conv2d(in_channels, num_classes, side, padding='same')\n"
        "def plain():\n"
        "    return nn.Conv2d(3, 2, 1)\n"
        "def nothing():\n"
        "    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_nets", None)


def test_a_function_in_the_current_directory_builds_a_model(my_code):
    network, path = custom_model("my_nets:build", 4, 2, side=3), list(sys.path)
    mbaops.save(network, "model")
    loaded = mbaops.load("model", model="my_nets:build")
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())
    assert loaded.weight.shape == (4, 2, 3, 3) and sys.path == path
    assert custom_model("my_nets:plain", 2).config.num_outputs == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_netz:build", "No module named 'my_netz'"),
        ("my_nets:built", "no attribute 'built'"),
        ("my_nets:nothing", "must return a torch.nn.Module"),
        ("my_nets.py:", "package.module:function"),
    ],
)
def test_a_wrong_function_is_named(my_code, name, message):
    with pytest.raises(InputError, match=message):
        custom_model(name, 2)


@pytest.mark.parametrize("architecture", ["my_nets:plain", "custom/my_nets:plain"])
def test_a_folder_cannot_name_code_to_import(my_code, tmp_path, architecture):
    mbaops.save(nn.Conv2d(3, 2, 1), "model")
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architecture": architecture}))
    with pytest.raises(InputError, match="runs no code that a folder names"):
        mbaops.load("model")
    assert "my_nets" not in sys.modules
