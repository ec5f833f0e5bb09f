import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.segmentation.deeplabv3 import ASPP

import mbaops
from mbaops.cli import main
from mbaops.errors import InputError
from mbaops.models.folder import read_config
from mbaops.models.importers import import_deeplabv3plus


class Foreign(nn.Module):
    """DeepLabV3+ from torchvision's parts, under the names of VainF's checkpoints."""

    def __init__(self, output_stride):
        super().__init__()
        dilated = [False, output_stride == 8, True]
        self.backbone = torchvision.models.resnet50(replace_stride_with_dilation=dilated)
        del self.backbone.fc
        self.classifier = nn.ModuleDict(
            {
                "project": nn.Sequential(
                    nn.Conv2d(256, 48, 1, bias=False), nn.BatchNorm2d(48), nn.ReLU()
                ),
                "aspp": ASPP(2048, [rate * 16 // output_stride for rate in (6, 12, 18)]),
                "classifier": nn.Sequential(
                    nn.Conv2d(304, 256, 3, padding=1, bias=False),
                    nn.BatchNorm2d(256),
                    nn.ReLU(),
                    nn.Conv2d(256, 21, 1),
                ),
            }
        )
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.running_mean.normal_(std=0.1)
                norm.running_var.uniform_(1, 2)

    def forward(self, x):
        trunk, head = self.backbone, self.classifier
        shallow = trunk.layer1(trunk.maxpool(trunk.relu(trunk.bn1(trunk.conv1(x)))))
        context = head.aspp(trunk.layer4(trunk.layer3(trunk.layer2(shallow))))
        context = F.interpolate(context, shallow.shape[2:], mode="bilinear")
        logits = head.classifier(torch.cat([head.project(shallow), context], 1))
        return F.interpolate(logits, x.shape[2:], mode="bilinear")


def test_an_imported_checkpoint_gives_the_same_logits(tmp_path):
    foreign, file = Foreign(output_stride=8).eval(), tmp_path / "best_voc_os8.pth"
    checkpoint = {
        "model_state": foreign.state_dict(),
        "optimizer_state": torch.optim.SGD(foreign.parameters(), 0.01).state_dict(),
        "cur_itrs": 30_000,
        "best_score": np.float64(0.77),
    }
    torch.save(checkpoint, file)
    flags = ["--preset", "voc", "--out", str(tmp_path / "model")]
    assert main(["import", "deeplabv3plus", str(file), *flags]) == 0
    config = read_config(tmp_path / "model")
    assert (config.class_names[15], config.options["output_stride"]) == ("person", 8)

    x = torch.randn(1, 3, 113, 40)
    with torch.no_grad():
        expected, actual = foreign(x), mbaops.load(tmp_path / "model")(x)
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    with pytest.raises(InputError, match="19 class names for a checkpoint of 21"):
        import_deeplabv3plus(file, tmp_path / "other", preset="cityscapes")
    with pytest.raises(InputError, match="--output-stride"):
        import_deeplabv3plus(file.rename(tmp_path / "best.pth"), tmp_path / "other")


def test_another_architecture_is_refused(tmp_path):
    torch.save(
        {"model_state": {"classifier.4.weight": torch.ones(21, 256, 1, 1)}}, tmp_path / "v3.pth"
    )
    with pytest.raises(InputError, match=r"classifier\.classifier\.3\.weight is missing"):
        import_deeplabv3plus(tmp_path / "v3.pth", tmp_path / "model")


def test_a_damaged_tensor_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1000)}, tmp_path / "os8.pth")
    content = (tmp_path / "os8.pth").read_bytes()
    (tmp_path / "os8.pth").write_bytes(content.replace(b"\x80\x3f", b"\x00\x3f", 1))
    with pytest.raises(InputError, match=r"damaged.*CRC"):
        import_deeplabv3plus(tmp_path / "os8.pth", tmp_path / "model")
