"""A run's folder as mbaops 0.1.0 (commit f2b575c) wrote it, with a checkpoint of format 1."""

import csv
import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import mbaops
from mbaops.evaluation.evaluate import evaluate
from mbaops.training.report import Report
from mbaops.training.train import resume
from python_tests.models.format_1 import seeded_weights

SETTINGS = """{accelerator: auto, backbone: null, backbone_bn_momentum: null,
  backbone_lr_scale: 1.0, batch: 2, cap_reset: powers_of_two, checkpoint_seconds: 30.0,
  class_file: null, class_weights: auto, classes: null, color: 0.1, crop: null, data: /moved/data,
  decay_epochs: 40, decay_factor: 0.1, devices: null, epochs: null, exif: auto, flip: true,
  horizon: null, ignore: null, init_from: null, log_every: 10, loss: cross_entropy, lr: 0.015,
  model: espnet_dbaspp, momentum: 0.9, multilabel: false, nodes: null, optimizer: muon,
  options: {p: 1, q: 1}, precision: auto, pretrained: true, scale: [0.8, 1.25], schedule: poly,
  seed: 0, shift: 0, split_seed: 0, steps: 2, val_every: 10, val_fraction: 0.15, warmup: 0.05,
  weight_decay: 0.02, workers: null}"""
SPLIT = (
    '{\n "train": [\n  "images/b.pgm",\n  "images/c.pgm"\n ],\n "val": [\n  "images/a.pgm"\n ]\n}'
)
MODEL = """{"format_version": 1, "architecture": "espnet_dbaspp", "num_outputs": 2,
  "options": {"p": 1, "q": 1, "decoder": "cityscapes", "context": "dbaspp", "context_norm": null,
    "rates": null},
  "task": "segmentation", "class_names": ["0", "1"], "palette": [[0, 0, 0], [128, 0, 0]],
  "preprocessing": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225],
    "channel_order": "rgb", "size": null},
  "ignore_index": 255,
  "metadata": {"data": {"codes": {"255": -100, "0": 0, "1": 1}, "ignore": null, "saw_255": false,
    "exif": "auto", "own_classes": false, "held_out": ["7f00f39ee4760149"]}}}"""
GROUP = """{"scale": 1.0, "lr": 0.008, "betas": [0.9, 0.999], "eps": 1e-08, "weight_decay": 0.02,
  "amsgrad": false, "maximize": false, "foreach": null, "capturable": false,
  "differentiable": false, "fused": true, "decoupled_weight_decay": true}"""
PROGRESS = """{"step": 2, "best_step": 2, "best_score": 1.5, "history": [{"step": 2, "epoch": 2,
  "loss": 0.68, "lr": 0.008, "miou": 1.5, "mpa": 0.65, "fwiou": 0.53, "pixel_accuracy": 0.67}]}"""
# So far above any gradient that a step only scales it, by 0.9.
MOMENTUM = 1e6


def optimiser_state(weight):
    momentum = torch.full_like(weight, MOMENTUM)
    if weight.dim() > 1 and min(weight.shape[:2]) > 1:
        return {"step": torch.tensor(0.0), "momentum": momentum}
    return {"step": torch.tensor(2.0), "exp_avg": momentum, "exp_avg_sq": momentum**2}


@pytest.fixture
def data(tmp_path):
    for rows, name in enumerate("abc", 1):
        mask = np.zeros((16, 16), np.uint8)
        mask[: 4 * rows] = 1
        for path, pixels in ((f"images/{name}.pgm", 200 * mask), (f"masks/{name}.png", mask)):
            (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / path)
    return tmp_path / "data"


def test_a_run_of_format_1_resumes_with_all_that_it_stored(data, tmp_path, monkeypatch):
    model = mbaops.create_model("espnet_dbaspp", 2, p=1, q=1)
    state = dict(enumerate(map(optimiser_state, model.parameters())))
    group = json.loads(GROUP) | {"params": list(range(140))}
    stored = {
        "format_version": 1,
        "config": json.loads(MODEL),
        "weights": seeded_weights(model),
        "optimizer": {"state": state, "param_groups": [group]},
        "precision": {},
        "progress": json.loads(PROGRESS),
    }
    torch.save(stored, tmp_path / "checkpoint.pt")
    (tmp_path / "config.yaml").write_text(SETTINGS)
    (tmp_path / "split.json").write_text(SPLIT)
    monkeypatch.setattr(Report, "draw", lambda self: None)

    result = resume(tmp_path, data=data, steps=3, accelerator="cpu", verbose=False)
    assert (result.steps, result.best_step, result.best_score) == (3, 2, 1.5)
    assert not any(
        map(yaml.safe_load((tmp_path / "config.yaml").read_text()).get, ("ema", "rare_crops"))
    )
    assert "loss: cross_entropy\n" in (tmp_path / "config.yaml").read_text()
    with (tmp_path / "metrics.csv").open() as file:
        first, second = csv.DictReader(file)
    assert (first["loss"], second["step"]) == ("0.68", "3")
    for name, weight in mbaops.load(tmp_path / "last").named_parameters():
        assert 0 < (weight - stored["weights"][name]).abs().max() < 0.05
    for entry in torch.load(tmp_path / "checkpoint.pt")["optimizer"]["state"].values():
        momentum = entry["momentum" if "momentum" in entry else "exp_avg"]
        assert torch.allclose(momentum, torch.tensor(0.9 * MOMENTUM))
    assert evaluate(tmp_path / "last", data, device="cpu").result.images == 1
