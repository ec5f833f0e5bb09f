import shutil
from dataclasses import replace

import pytest
import torch

import mbaops
from mbaops.data.dataset import open_for_training
from mbaops.evaluation.evaluate import evaluate
from mbaops.models import Preprocessing
from mbaops.nn.cap import CAPConcat
from mbaops.training.batches import Batches
from mbaops.training.config import TrainConfig
from mbaops.training.demo import CLASSES
from mbaops.training.initial_model import initial_model
from python_tests.training.runs import logged

OPTIONS = {"espnet": {"p": 1, "q": 1}, "mpfanet": {"backbone": "test_resnet", "width": 16}}
SIX = (*CLASSES, "square", "star")


def source_model(name, names, void=0, size=None):
    model = mbaops.create_model(name, len(names) + void, **OPTIONS[name]).eval()
    preprocessing = Preprocessing((0.3, 0.4, 0.5), (0.1, 0.2, 0.3), "bgr", size)
    model.config = replace(model.config, class_names=names, palette=(), preprocessing=preprocessing)
    return model


def start_from(source, data, tmp_path, names, **options):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "classes.txt").write_text("\n".join(names))
    config = TrainConfig(model=source.config.architecture, options=options)
    return initial_model(config, open_for_training(data, config), source, None)[0].eval()


@pytest.mark.filterwarnings("error:in fine-tuning")
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (SIX[::-1], [5, 4, 3, 2, 1, 0, 6]),
        (("Ring", "background", "star", "disc"), [3, 0, 5, 1]),
        ((*SIX, *"abcdefghi"), [0, 1, 2, 3, 4, 5]),
        (tuple("uvwxyz"), [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_shared_classes_start_with_their_own_logits(data, tmp_path, name, names, kept):
    source, x = source_model(name, SIX, void=1), torch.randn(1, 3, 32, 32)
    model = start_from(source, data, tmp_path, names)
    with torch.no_grad():
        logits, expected = model(x), source(x)
    assert model.config.num_outputs == max(len(names), len(kept))
    torch.testing.assert_close(logits[:, : len(kept)], expected[:, kept])
    assert logits.argmax(1).max() < len(kept)
    assert model.config.preprocessing.mean == source.config.preprocessing.mean


@pytest.mark.parametrize(
    ("names", "options", "named"),
    [
        (tuple("abcde"), {}, "1 of .* random weights: classifier$"),
        (tuple("abcdefghijk"), {}, "random weights: score8, norm8, up8, .*, classifier$"),
        (CLASSES, {"q": 2}, r"random weights: blocks8\.1$"),
    ],
)
def test_layers_that_start_anew_are_named(data, tmp_path, names, options, named):
    source = source_model("espnet", CLASSES)
    with pytest.warns(UserWarning, match=named):
        model = start_from(source, data, tmp_path, names, **options)
    assert torch.equal(model.stem.conv.weight, source.stem.conv.weight)


@pytest.mark.parametrize("size", [None, (16, 24)])
def test_the_best_model_is_never_worse_than_the_start(run, data, tmp_path, size):
    mbaops.save(source_model("espnet", CLASSES[::-1], void=1, size=size), tmp_path / "source")
    start = evaluate(tmp_path / "source", data).result.scores.miou
    folder = run(init_from=tmp_path / "source", model="espnet", lr=1.0)
    first = logged(folder)[0]
    assert (first["step"], float(first["miou"])) == ("0", pytest.approx(start))
    assert evaluate(folder / "model", data).result.scores.miou >= float(first["miou"])


def test_a_model_with_an_input_size_trains_at_that_size(data):
    config = TrainConfig(batch=1, scale=(1.0, 1.0), flip=False, color=0)
    dataset = open_for_training(data, config)
    (image, labels), (large, doubled) = (
        Batches(replace(dataset, preprocessing=Preprocessing(size=size)), config)[0]
        for size in (None, (32, 64))
    )
    assert large.shape == (1, 3, 32, 64)
    assert torch.equal(doubled, labels.repeat_interleave(2, -1))
    assert abs(large.float().mean() - image.float().mean()) < 1


@pytest.mark.parametrize(
    ("names", "given", "lr", "is_frozen"),
    [
        (SIX, {}, 1e-4, True),
        (CLASSES[:3], {}, 3e-4, True),
        (tuple("abcd"), {}, 1e-3, False),
        (SIX, {"lr": 0.01, "freeze_batchnorm": False}, 0.01, False),
    ],
)
def test_a_model_that_knows_the_classes_is_tuned_gently(run, tmp_path, names, given, lr, is_frozen):
    source = source_model("espnet", names)
    mbaops.save(source, tmp_path / "source")
    folder = run(init_from=tmp_path / "source", model="espnet", steps=1, **given)
    tuned = mbaops.load(folder / "last")
    assert float(logged(folder)[-1]["lr"]) == lr
    for name, statistic in source.named_buffers():
        assert torch.equal(tuned.get_buffer(name), statistic) == is_frozen
    assert not torch.equal(tuned.stem.norm.weight, source.stem.norm.weight)


def test_trained_cap_scales_are_not_reset(run, tmp_path):
    source = mbaops.create_model("deeplabv3plus", 4, backbone="test_resnet", caps=True)
    (cap,) = (layer for layer in source.modules() if isinstance(layer, CAPConcat))
    for weight in cap.parameters():
        torch.nn.init.uniform_(weight, 0.5, 2)
    mbaops.save(source, tmp_path / "source")
    rows = logged(run(init_from=tmp_path / "source", model="deeplabv3plus", options={}, steps=1))
    scales = [float(rows[-1][f"scale_{branch}"]) for branch in range(1, 6)]
    assert scales == pytest.approx(cap.scales().tolist(), abs=0.01)
