import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import mbaops
from mbaops.errors import InputError
from mbaops.export import export_onnx
from mbaops.models import ModelConfig, Preprocessing


class Toy(nn.Conv2d):
    def __init__(self, **config):
        super().__init__(3, 3, 3, padding=1)
        self.config = ModelConfig("toy", 3, **config)

    def logits(self, x):
        return self(x)


def run(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"image": images})


def random_images(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8).numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("espnet_dbaspp", {"p": 1, "q": 1, "rates": [1]}),
        (
            "deeplabv3plus_mba",
            {"backbone": "test_resnet", "rates": [2], "branches": ["carafe_conv", "ppt_max"]},
        ),
    ],
)
def test_a_model_exports_with_dynamic_sizes(name, options, tmp_path):
    model = mbaops.create_model(name, 4, **options)
    model.config = replace(model.config, class_names=("Straße", "b", "c"), palette=())
    mbaops.save(model, tmp_path / "model")
    report = export_onnx(tmp_path / "model", tmp_path / "model.onnx")
    assert report.size is None and "dynamic" in str(report)

    content = report.path.read_bytes()
    proto = onnx.load_from_string(content)
    assert {node.domain for node in proto.graph.node} == {""}
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["class_names"]) == ["Straße", "b", "c"]
    assert b"site-packages" not in content

    images = random_images(3, 45, 70)
    predictor = mbaops.Predictor(model, "cpu")
    expected = np.stack([predictor(image) for image in images])
    assert (run(report.path, images)[1] == expected).mean() > 0.999


def test_resizing_and_labels_are_inside_the_file(tmp_path):
    model = Toy(task="multilabel", preprocessing=Preprocessing(channel_order="bgr", size=(16, 24)))
    report = export_onnx(model, tmp_path / "model.onnx")
    assert report.size is None
    images = random_images(1, 50, 40)
    assert (run(report.path, images)[1][0] == mbaops.Predictor(model)(images[0])).mean() > 0.999
    with pytest.raises(InputError, match="exists"):
        export_onnx(model, report.path)


def test_a_size_that_cannot_be_dynamic_is_fixed_and_reported(tmp_path):
    class ScalesByWidth(Toy):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[3] > 300 else 1)

    report = export_onnx(ScalesByWidth(), tmp_path / "model.onnx")
    assert "fixed at height 512 and width 512" in str(report)
    assert onnxruntime.InferenceSession(report.path).get_inputs()[0].shape[1:] == [512, 512, 3]


def test_a_file_that_fails_the_check_is_not_written(tmp_path):
    class ExportsWrongly(Toy):
        def forward(self, x):
            return super().forward(x) + float(torch.compiler.is_exporting())

    with pytest.raises(InputError, match="differs from PyTorch"):
        export_onnx(ExportsWrongly(), tmp_path / "model.onnx", size=(8, 8))
    assert not list(tmp_path.iterdir())
