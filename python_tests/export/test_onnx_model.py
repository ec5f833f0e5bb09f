import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quant_pre_process
from torch import nn

import mbaops
from mbaops.benchmarks.runtimes import openvino_core
from mbaops.errors import InputError
from mbaops.export import export_onnx, verification
from mbaops.export.nodes import attributes_of
from mbaops.inference.onnx_file import OnnxPredictor
from mbaops.models import ModelConfig, Preprocessing, set_config
from mbaops.reference.adaptive_pool import adaptive_max_pool

pytestmark = pytest.mark.filterwarnings("error:OpenCV")
BRANCHES = ["carafe_avg", "carafe_conv", "ppt_max"]


class Toy(nn.Conv2d):
    def __init__(self, **config):
        super().__init__(3, 3, 3, padding=1)
        self.config = ModelConfig("toy", 3, **config)


@pytest.fixture
def runtimes(tmp_path, monkeypatch):
    """Loads a file wherever users take it. Each runtime maps images to logits and a prediction."""
    monkeypatch.chdir(tmp_path)  # The quantiser leaves files in the working folder if it fails.

    def load(path):
        def in_opencv(images):
            network.setInput(images)
            return network.forward([output.name for output in plain.get_outputs()])

        quant_pre_process(path, "prepared.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        plain, prepared = (
            onnxruntime.InferenceSession(p, options) for p in (path, "prepared.onnx")
        )
        network = cv2.dnn.readNetFromONNX(str(path))
        found = {
            "ONNX Runtime": lambda images: plain.run(None, {"image": images}),
            "prepared for the quantiser": lambda images: prepared.run(None, {"image": images}),
            "OpenCV": in_opencv,
        }
        if find_spec("openvino"):
            settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
            compiled = openvino_core().compile_model(path, "CPU", settings)
            found["OpenVINO"] = lambda images: compiled(images).to_tuple()
        return found

    return load


def assert_same_everywhere(runtimes, model, *batches, threshold=None):
    predictor = mbaops.Predictor(model, "cpu", threshold=threshold)
    for images in batches:
        expected = np.stack([predictor(image) for image in images])
        logits = runtimes["ONNX Runtime"](images)[0]
        for name, run in runtimes.items():
            own_logits, prediction = run(images)
            assert prediction.shape == expected.shape, name
            assert np.isclose(prediction, expected, rtol=0, atol=1e-5).mean() > 0.999, name
            assert np.linalg.norm(own_logits - logits) < 1e-4 * np.linalg.norm(logits), name


def random_images(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8).numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("espnet_dbaspp", {"p": 1, "q": 1, "rates": [1]}),
        (
            "deeplabv3plus_mba",
            {"backbone": "test_resnet", "rates": [2], "branches": BRANCHES},
        ),
    ],
)
def test_a_model_exports_with_dynamic_sizes(name, options, tmp_path, runtimes, capfd):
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

    op_types = {node.op_type for node in proto.graph.node}
    assert "PRelu" not in op_types
    if name == "deeplabv3plus_mba":
        weights = {tuple(tensor.dims) for tensor in proto.graph.initializer}
        assert (9 * 256, 256, 1, 1) in weights, "the decoder convolves before it enlarges"
        assert (256, 5 * 256, 1, 1) not in weights, "the branches are not concatenated"

    # The widest has more than the five kinds of column that a CARAFE pooling's mask has.
    batches = random_images(3, 45, 70), random_images(1, 9, 5), random_images(1, 150, 230)
    assert_same_everywhere(runtimes(report.path), model, *batches)
    assert "Shape mismatch" not in capfd.readouterr().err


def test_carafe_and_maxima_export_at_a_fixed_size(tmp_path, runtimes):
    class Upsamples(Toy):
        def forward(self, x):
            pooled = adaptive_max_pool(super().forward(x), 4, 5) - x.amax((2, 3), keepdim=True)
            masks = x[:, :1].repeat(1, 27, 1, 1) * torch.linspace(-1, 1, 27).view(-1, 1, 1)
            return mbaops.reference.carafe(pooled, masks, 3, groups=3)

    model = Upsamples()
    report = export_onnx(model, tmp_path / "model.onnx", size=(8, 10))
    assert_same_everywhere(runtimes(report.path), model, random_images(2, 8, 10))


def test_a_fixed_size_drops_padded_taps_and_may_take_winograd(tmp_path, runtimes):
    model = nn.Sequential(
        nn.Conv2d(3, 256, 1),
        nn.Conv2d(256, 256, 3, padding=(1, 3), dilation=(1, 3), bias=False),
        nn.PReLU(256, 1.5),
        nn.Conv2d(256, 256, 3, padding=1),
        nn.Conv2d(256, 4, 3, padding=27, dilation=27, groups=2),
        nn.Conv2d(4, 3, 3, padding=40, dilation=40),
    )
    report = export_onnx(model, tmp_path / "model.onnx", size=(27, 34), winograd=True)
    graph = onnx.load(report.path).graph
    assert {(4, 128, 1, 3), (3, 4, 1, 1)} <= {tuple(tensor.dims) for tensor in graph.initializer}
    groups = [attributes_of(node).get("group") for node in graph.node]
    assert groups.count(36) == 2
    assert report.path.stat().st_size < 1.1 * sum(p.nbytes for p in model.parameters())
    assert_same_everywhere(runtimes(report.path), model, random_images(2, 27, 34))


def test_padding_to_a_multiple_exports_at_any_size(tmp_path, runtimes):
    class Pads(Toy):
        def forward(self, x):
            padded = F.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8), value=1)
            return super().forward(x) + padded.mean((2, 3), keepdim=True)

    model = Pads()
    report = export_onnx(model, tmp_path / "model.onnx")
    assert report.size is None
    assert_same_everywhere(runtimes(report.path), model, random_images(2, 16, 23))


def test_gates_and_partial_windows_export_at_any_size(tmp_path, runtimes):
    class Pools(Toy):
        def forward(self, x):
            y = x * F.hardsigmoid(super().forward(x).mean((2, 3), keepdim=True))
            mean = F.avg_pool2d(y, 7, ceil_mode=True, count_include_pad=False)
            peak = F.max_pool2d(y, 3, 2, 1, ceil_mode=True)
            return y + sum(F.interpolate(z, x.shape[2:], mode="bilinear") for z in (mean, peak))

    model = Pools()
    report = export_onnx(model, tmp_path / "model.onnx")
    batches = random_images(1, 4, 5), random_images(2, 14, 23)
    assert_same_everywhere(runtimes(report.path), model, *batches)


@pytest.mark.parametrize(
    ("value_range", "white_level", "images"),
    [
        ((100, 4095), None, lambda levels: (levels * 5000).astype(np.uint16)),
        ((-1, 1), None, lambda levels: np.where(levels < 0.1, np.nan, levels * 3 - 1.5)),
        (None, 65535, lambda levels: (levels * 4095).astype(np.uint16)),
    ],
)
def test_deep_images_go_in_as_they_are_stored(value_range, white_level, images, tmp_path, runtimes):
    model = Toy(preprocessing=Preprocessing(value_range=value_range))
    report = export_onnx(model, tmp_path / "model.onnx", size=(9, 12), white_level=white_level)
    assert "float32 as stored" in str(report)
    converting = {
        name: lambda stored, run=run: run(stored.astype(np.float32))
        for name, run in runtimes(report.path).items()
    }
    assert_same_everywhere(converting, model, images(torch.rand(2, 9, 12, 3).numpy()))


def test_resizing_and_labels_are_inside_the_file(tmp_path, runtimes):
    model = Toy(task="multilabel", preprocessing=Preprocessing(channel_order="bgr", size=(16, 24)))
    report = export_onnx(model, tmp_path / "model.onnx")
    assert report.size is None
    batches = random_images(1, 50, 40), random_images(2, 7, 90)
    assert_same_everywhere(runtimes(report.path), model, *batches)
    with pytest.raises(InputError, match="exists"):
        export_onnx(model, report.path)


def test_bands_gaps_a_working_size_and_a_threshold_are_inside_the_file(tmp_path, runtimes):
    model = nn.Conv2d(5, 2, 4, 4)
    ranges = tuple((0, 1000 * band) for band in range(1, 6))
    bands = replace(Preprocessing().with_channels(5), value_range=ranges, size=(16, 24))
    set_config(model, ModelConfig("custom/toy", 2, preprocessing=bands))
    images = 5000 * torch.rand(2, 40, 30, 5).numpy()
    images[0, :5], images[1, :, :3], images[1, 9:, :, 2] = np.nan, -9999, np.nan
    threshold = float(mbaops.Predictor(model).probabilities(images)[:, 1, 5:, 3:].mean())
    report = export_onnx(model, tmp_path / "model.onnx", threshold=threshold)
    assert_same_everywhere(runtimes(report.path), model, images, threshold=threshold)
    assert (OnnxPredictor.open(report.path).run(images)[1][0, :5] == 255).all()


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


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "import numpy, os, pickle; os.write(1, pickle.dumps([numpy.zeros((1, 3, 4, 4))]))",
            "gets wrong results",
        ),
        ("import os; os._exit(139)", "cannot run"),
    ],
)
def test_a_file_that_opencv_fails_on_is_named(tmp_path, monkeypatch, script, message):
    monkeypatch.setattr(verification, "_OPENCV_SCRIPT", script)
    with pytest.warns(UserWarning, match=f"OpenCV's DNN module {message}"):
        assert export_onnx(Toy(), tmp_path / "model.onnx", size=(4, 4)).path.exists()


def test_torchs_adaptive_pooling_exports_at_any_size(tmp_path, runtimes):
    class Grids(Toy):
        def forward(self, x):
            y = super().forward(x)
            grids = F.adaptive_avg_pool2d(y, 3), F.adaptive_max_pool2d(y, (3, 3))
            return sum(grids) + F.interpolate(y, (3, 3), mode="area")

    model = Grids()
    report = export_onnx(model, tmp_path / "model.onnx")
    assert report.size is None
    assert_same_everywhere(runtimes(report.path), model, random_images(2, 14, 23))


def test_a_network_with_a_smallest_size_stays_dynamic(tmp_path):
    model = Toy()
    model.padding = (0, 0)
    assert export_onnx(model, tmp_path / "model.onnx").size is None


def test_a_link_is_followed_and_a_full_disk_keeps_the_old_file(tmp_path, file_size_limit):
    name = os.fsdecode(b"caf\xe9")
    link, target = tmp_path / f"{name}:%d.onnx", tmp_path / "target"
    link.symlink_to(target)
    export_onnx(Toy(class_names=(name, "b", "c")), link, size=(4, 4))
    content = target.read_bytes()
    with file_size_limit(100), pytest.raises(InputError, match=r"cannot write.*too large"):
        export_onnx(Toy(), link, size=(4, 4), overwrite=True)
    assert link.read_bytes() == content and set(tmp_path.iterdir()) == {link, target}


@pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    script = "import mbaops.extras as e; e.import_without_telemetry('openvino').Core()"
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {script}"
    subprocess.run([sys.executable, "-c", script], check=True)
