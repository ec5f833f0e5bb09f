"""Files in float16 and int8, and scoring ONNX files."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import mbaops
from mbaops.benchmarks.runtimes import openvino_core
from mbaops.cli import main
from mbaops.errors import InputError
from mbaops.inference.onnx_file import OnnxPredictor
from mbaops.models import ModelConfig, Preprocessing, set_config
from mbaops.nn.decoder import Decoder

pytestmark = pytest.mark.filterwarnings("error:OpenCV")
SIZE = (24, 32)


def wide(num_classes=3):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.PReLU(16), nn.Conv2d(16, 16, 3, padding=1)]
    layers += [nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.PReLU(16, 1.5)]
    model = nn.Sequential(*layers, nn.Conv2d(16, num_classes, 1))
    with torch.no_grad():  # So that every class is predicted.
        model[-1].bias -= model(torch.randn(4, 3, *SIZE)).mean((0, 2, 3))
    return model


def write_set(folder, model, splits=("train", "val")):
    """Random images, whose labels are the model's own masks."""
    predictor = mbaops.Predictor(model, "cpu")
    for split in splits:
        for index, image in enumerate(torch.randint(256, (4, *SIZE, 3), dtype=torch.uint8).numpy()):
            mask = predictor(image).reshape(SIZE).astype(np.uint8)
            for kind, pixels in (("images", image), ("masks", mask)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{split}{index}.png")
    return folder


def weight_types(path):
    return [
        t.data_type for t in onnx.load(path).graph.initializer if len(t.dims) == 4 and t.dims[0] > 1
    ]


def test_the_commands_take_a_network_of_ones_own_to_int8(tmp_path, capsys):
    mbaops.save(wide(), tmp_path / "model")
    data, file = write_set(tmp_path / "data", wide()), tmp_path / "model.onnx"
    own = [str(tmp_path / "model"), "--model", f"{__name__}:wide"]
    assert main(["export", own[0], "--out", str(file)]) == 1
    assert "--model" in capsys.readouterr().err
    assert main(["predict", *own, str(data / "images/val"), "--out", str(tmp_path / "out")]) == 0
    assert main(["eval", *own, "--data", str(data)]) == 0
    assert "mIoU 100.00%" in capsys.readouterr().out

    assert main(["export", *own, "--out", str(file), "--int8", "--data", str(data)]) == 0
    printed = capsys.readouterr().out
    assert onnx.TensorProto.INT8 in weight_types(file)
    assert main(["eval", str(file), "--data", str(data), "--json"]) == 0
    miou = json.loads(capsys.readouterr().out)["miou"]
    assert (
        miou > 0.95
        and "float32  mIoU 100.00%" in printed
        and f"int8     mIoU {miou:.2%}" in printed
    )


def test_a_sensitive_layer_stays_in_float32(tmp_path):
    """The second layer's result has one channel that dwarfs those that hold the image."""
    model = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(5)))
    for layer in model:
        nn.init.dirac_(layer.weight)
        nn.init.zeros_(layer.bias)
    model[1].bias.data[0], model[2].bias.data[0] = 5000, -5000
    data = write_set(tmp_path / "data", model)
    report = mbaops.export_onnx(model, tmp_path / "a.onnx", size=SIZE, int8=True, data=data)
    assert report.layers.sensitive >= 2 and report.layers.quantized >= 1
    assert report.measurements["int8"].score > 0.98


def test_half_keeps_stored_values_and_large_results_in_float32(tmp_path):
    model = wide()
    model[2].weight.data *= 1e6
    model[4].weight.data /= 1e6
    deep = Preprocessing(value_range=(1e6, 1e6 + 255), size=(12, 16))
    set_config(model, ModelConfig("custom/wide", 3, preprocessing=deep))
    report = mbaops.export_onnx(model, tmp_path / "a.onnx", size=SIZE, half=True)
    types = weight_types(report.path)
    assert types.count(onnx.TensorProto.FLOAT16) == types.count(onnx.TensorProto.FLOAT) == 2
    images = 1e6 + torch.randint(256, (2, *SIZE, 3)).float().numpy()
    logits, masks = OnnxPredictor.open(report.path).run(images)
    assert logits.dtype == np.float32 and (masks == mbaops.Predictor(model)(images)).mean() > 0.99


@pytest.mark.parametrize("precision", ["half", "int8"])
def test_the_forms_of_deeplab_take_a_lower_precision(precision, tmp_path):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid, self.decoder = mbaops.nn.ASPP(3, 8, [2], 8, caps=True), Decoder(3, 8, 3)
            self.norm = nn.LayerNorm(8)

        def forward(self, x):
            context = self.pyramid(x[:, :, ::4, ::4])
            return self.decoder(x, self.norm(context.movedim(1, 3)).movedim(3, 1))

    model = Head()
    options = {precision: True, "data": write_set(tmp_path / "data", model), "size": SIZE}
    report = mbaops.export_onnx(model, tmp_path / "a.onnx", **options)
    assert report.measurements[report.precision].score > 0.95
    if find_spec("openvino"):
        images = torch.randint(256, (2, *SIZE, 3), dtype=torch.uint8).numpy()
        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        masks = openvino_core().compile_model(report.path, "CPU", exact)(images)["mask"]
        assert (masks == mbaops.Predictor(model, "cpu")(images)).mean() > 0.95
    if layers := report.layers:  # Three branches, each with its part of the merger, and two more.
        assert layers.quantized + layers.slow + layers.sensitive == 8


def test_a_lone_output_is_scored_on_binary_masks_at_its_threshold(tmp_path):
    model = nn.Conv2d(3, 1, 1)
    data = write_set(tmp_path / "data", model, ["all"])
    assert mbaops.evaluate(model, data).result.scores.miou == 1
    strict = mbaops.evaluate(model, data, threshold=0.6).result
    file = mbaops.export_onnx(model, tmp_path / "a.onnx", threshold=0.6).path
    scored = mbaops.evaluate(file, data, out=tmp_path / "report").result
    assert strict.scores.miou < 1 and np.abs(scored.counts - strict.counts).sum() <= 2


def test_a_classifiers_file_is_quantised_and_scored(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, bias=False))
    nn.init.eye_(model[2].weight)
    for split in ("train", "val"):
        for name, color in (("0", "red"), ("1", "lime")):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            Image.new("RGB", (8, len(split)), color).save(
                tmp_path / "data" / split / name / "a.png"
            )
    report = mbaops.export_onnx(
        model, tmp_path / "a.onnx", size=(4, 4), int8=True, data=tmp_path / "data"
    )
    assert "int8     accuracy 100.00%" in str(report)


def test_what_cannot_work_is_named(tmp_path):
    model, file = nn.Conv2d(3, 3, 1), tmp_path / "a.onnx"
    for options, message in [
        ({"int8": True}, "needs --data"),
        ({"int8": True, "half": True}, "one of"),
        ({"half": True, "winograd": True, "size": SIZE}, "one of"),
        ({"winograd": True}, "needs --size"),
        ({"size": 512}, "a height and a width"),
        ({"size": (8.5, 8)}, "a height and a width"),
        ({"threshold": 0.3}, "binary and multi-label"),
        ({"data": tmp_path / "absent"}, "absent"),
    ]:
        with pytest.raises(InputError, match=message):
            mbaops.export_onnx(model, file, **options)
    with pytest.raises(InputError, match="No such file"):
        mbaops.evaluate(file, tmp_path)
    file.write_text("not a model")
    with pytest.raises(InputError, match="cannot open"):
        mbaops.evaluate(file, tmp_path)
    with pytest.raises(InputError, match="leave out --flip"):
        mbaops.evaluate(file, tmp_path, flip=True)
    value = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1])
    foreign = onnx.helper.make_graph([], "foreign", [value], [value])
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(foreign, ir_version=9, opset_imports=opsets), file)
    with pytest.raises(InputError, match="lacks the metadata"):
        mbaops.evaluate(file, tmp_path)
