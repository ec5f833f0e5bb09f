"""Which calls are replayed, with a stand-in for CUDA graphs, and the real ones on a GPU."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import mbaops
from mbaops.inference import Predictor, cuda_graph, replay
from mbaops.inference.replay import MOST_GRAPHS, Replays

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Recorder:
    """Like a graph, a trace runs no Python, keeps the weights that it saw, and has one input."""

    budget, size, captures, replays = 100, 1, 0, 0

    def __init__(self, device):
        self.device = device

    def record(self, function, example):
        self.captures += 1
        with mbaops.use_reference():
            graph = make_fx(lambda x: function(x))(example)
        graph, static_input = copy.deepcopy(graph), example.clone()

        def run(x):
            self.replays += 1
            static_input.copy_(x)
            time.sleep(0.001)
            return graph(static_input)

        return run, self.size


@pytest.fixture
def rig(monkeypatch):
    """A model, its recorder, and `run(*widths)`, which checks each call against the model."""
    monkeypatch.setattr(replay, "Recorder", Recorder)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.LeakyReLU(0.5)).requires_grad_(False)
    replays = Replays(torch.device("cpu"))

    def forward(x):
        return model(x)

    def run(*widths):
        for width in widths:
            x = torch.randn(1, 8, width) * 10
            torch.testing.assert_close(replays.call(forward, x, model), model(x))

    return model, replays._recorder, run


def test_only_a_repeated_size_is_captured(rig):
    _, recorder, run = rig
    run(*range(1, 12), *range(1, 12))
    assert recorder.captures == 0
    run(*[20] * 7)
    assert (recorder.captures, recorder.replays) == (1, 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.mul_(2),
        lambda model: setattr(model[0].weight, "data", model[0].weight * 2),
        lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(1), False)),
        lambda model: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
        lambda model: setattr(model[1], "negative_slope", 0.1),
        lambda model: model.append(nn.Tanh()),
    ],
)
def test_a_changed_model_is_captured_again(rig, change):
    model, recorder, run = rig
    run(*[5] * 4)
    change(model)
    run(*[5] * 4)
    assert recorder.captures == 2


def test_hooks_unknown_code_and_autocast_are_never_replayed(rig):
    class Own(nn.Identity):
        pass

    model, recorder, run = rig
    run(5, 5, 5)
    with torch.autocast("cpu"):
        run(*[5] * 4)
    with model[0].register_forward_hook(lambda _, x, y: y + torch.tensor(1)):
        run(*[5] * 4)
    model.append(Own())
    run(*[5] * 4)
    assert (recorder.captures, recorder.replays) == (1, 1)


@pytest.mark.parametrize(("size", "room"), [(1, MOST_GRAPHS), (60, 2)])
def test_graphs_are_bounded_and_only_idle_ones_make_way(rig, size, room):
    _, recorder, run = rig
    recorder.size = size
    run(*[width for width in [1, 2, 3, 4, 5] for _ in range(3)][: 3 * room + 3] * 4)
    assert recorder.captures == room
    run(*[9] * 10)
    assert recorder.captures == room + 1
    replays = recorder.replays
    run(1)
    assert recorder.replays == replays


@pytest.mark.parametrize("fault", ["not permitted", "results differ", "too much memory"])
def test_a_failed_capture_is_not_tried_again(rig, fault):
    _, recorder, run = rig
    run(4, 4, 4)
    recorder.record = {
        "not permitted": MagicMock(side_effect=RuntimeError(fault)),
        "results differ": MagicMock(return_value=(torch.zeros_like, 1)),
        "too much memory": MagicMock(side_effect=lambda function, _: (function, 101)),
    }[fault]
    with pytest.warns(UserWarning, match=fault):
        run(*[5] * 9, 4)
    assert (recorder.record.call_count, recorder.replays) == (1, 1)


def test_graphs_give_up_their_memory_when_it_runs_out(monkeypatch):
    monkeypatch.setattr(replay, "Recorder", Recorder)
    replays, model, x = Replays(torch.device("cpu")), nn.Identity(), torch.ones(2)
    for _ in range(3):
        replays.call(torch.neg, x, model)
    large = MagicMock(side_effect=[torch.OutOfMemoryError, x, torch.OutOfMemoryError], __name__="")
    assert replays.call(large, x, model) is x
    with pytest.raises(torch.OutOfMemoryError):
        replays.call(large, x, model)


def test_threads_get_their_own_results(rig):
    _, recorder, run = rig
    run(5, 5, 5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [5] * 20))
    assert recorder.replays == 21


def test_a_capture_is_warmed_up_and_an_aborted_one_is_the_last(monkeypatch):
    cuda = MagicMock()
    cuda.stream.return_value.__exit__.return_value = False
    cuda.device.return_value.__exit__.return_value = False
    cuda.Stream.side_effect = [MagicMock(cuda_stream=handle) for handle in (1, 1, 2)]
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(cuda_graph, "_aborted", [])
    first, second, x = cuda_graph.Recorder("cuda"), cuda_graph.Recorder("cuda"), torch.ones(1)
    first.record(cuda.function, x)
    steps = [name.split(".")[-1] for name, *_ in cuda.mock_calls]
    steps = [name for name in steps if name.startswith(("function", "capture"))]
    assert steps == ["function", "capture_begin", "function", "capture_end"]
    cuda.CUDAGraph().capture_end.side_effect = [RuntimeError("invalidated"), None]
    with pytest.raises(RuntimeError, match="invalidated"):
        second.record(cuda.function, x)
    assert (first._stream.cuda_stream, second._stream.cuda_stream) == (1, 2)
    with pytest.raises(RuntimeError, match="earlier capture"):
        first.record(cuda.function, x)


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_predictor_replays_the_masks_that_it_would_compute(monkeypatch, scene, device, tile):
    model = mbaops.create_model("espnet_dbaspp", 5, p=1, q=1, rates=[1])
    replaying, plain = Predictor(model, device, tile), Predictor(model, device, tile)
    plain._replays = None
    if device == "cpu":
        monkeypatch.setattr(replay, "Recorder", Recorder)
        replaying._replays = Replays(replaying.device)
    for step in range(10):
        if step == 5:
            for predictor in (replaying, plain):
                predictor.model.classifier.weight.neg_()
        image, _ = scene(24, 56)
        assert (replaying(image) == plain(image)).mean() > 0.99
    assert replaying._replays._graphs
    assert (copy.deepcopy(replaying)(image) == plain(image)).mean() > 0.99


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_graphs_of_several_predictors_and_threads_stay_right(scene, dtype):
    model = mbaops.create_model("deeplabv3plus_mba", 5, backbone="resnet18")
    images = [scene(64, width)[0] for width in (64, 96) for _ in range(8)]
    kept, dropped = (Predictor(model, "cuda", dtype=dtype) for _ in range(2))
    expected = [dropped(image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kept, images))
        del dropped
        torch.cuda.empty_cache()
        masks = list(pool.map(kept, images))
    assert kept._replays._graphs
    assert np.mean([(a == b).mean() for a, b in zip(masks, expected, strict=True)]) > 0.99
