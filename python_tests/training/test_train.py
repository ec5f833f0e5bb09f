import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mbaops
from mbaops.data.dataset import Dataset, open_for_training
from mbaops.errors import InputError
from mbaops.evaluation.evaluate import evaluate
from mbaops.inference.predictor import Predictor
from mbaops.training.batches import Batches
from mbaops.training.config import TrainConfig
from mbaops.training.demo import write_shapes
from mbaops.training.module import TrainingModule
from mbaops.training.report import Report
from mbaops.training.run_folder import RunFolder
from mbaops.training.train import resume, train
from mbaops.training.trainer import adapt_to_devices
from python_tests.training.runs import TINY, logged, same_weights


def break_at(patch, step, error):
    original = TrainingModule.training_step

    def training_step(self, *arguments):
        if self.progress.step == step:
            raise error
        return original(self, *arguments)

    patch.setattr(TrainingModule, "training_step", training_step)


def test_a_run_learns_and_leaves_its_records(run, data):
    folder = run(steps=40, batch=4, optimizer="adamw", lr=0.02, val_every=20, plots=True)
    rows = logged(folder)
    assert float(rows[-1]["loss"]) < 0.7 * float(rows[0]["loss"])
    best = max(float(row["miou"]) for row in rows if row["miou"])
    assert evaluate(folder / "model", data).result.scores.miou == best
    for name in ("curves.png", "samples.jpg", "overlays/step-0000040.jpg"):
        Image.open(folder / name).load()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("val/miou")] == [20, 40]


def test_a_saved_config_repeats_the_run(run, tmp_path):
    first = run(loss="focal+dice", optimizer="sgd")
    again = train(first / "config.yaml", out=tmp_path / "again", verbose=False).folder
    assert same_weights(first / "last", again / "last")


@pytest.mark.parametrize("steps_done", [0, 3])
def test_resuming_ends_with_the_same_weights(run, tmp_path, monkeypatch, steps_done):
    settings = {"steps": 6, "checkpoint_seconds": 0, "log_every": 1}
    whole = run("whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        break_at(patch, steps_done, RuntimeError("power cut"))
        run("broken", **settings)
    built, original = [], Batches.__getitem__
    monkeypatch.setattr(Batches, "__getitem__", lambda b, s: built.append(s) or original(b, s))
    broken = resume(tmp_path / "broken", verbose=False).folder
    assert built == list(range(steps_done, 6))
    assert same_weights(whole / "last", broken / "last")
    assert logged(whole) == logged(broken)


def test_caps_reset_on_schedule_across_a_resume(run, monkeypatch):
    options = {"branches": ["carafe_avg"], "backbone": "test_resnet"}
    settings = {"model": "deeplabv3plus_mba", "options": options, "pretrained": False}
    settings |= {"horizon": 8, "log_every": 1, "warmup": 0, "lr": 0.01}
    whole, broken = run("whole", steps=4, **settings), run("broken", steps=2, **settings)
    monkeypatch.undo()
    resume(broken, steps=4, verbose=False)
    assert same_weights(whole / "last", broken / "last")
    Image.open(broken / "cap_scales.png").load()

    # At a learning rate near zero only a reset can move the scales.
    checkpoint = RunFolder(whole).read_checkpoint()
    for group in checkpoint["optimizer"]["param_groups"]:
        group["scale"] = 0.0
    RunFolder(whole).write_checkpoint(checkpoint)
    monkeypatch.setattr(Report, "draw", lambda self: None)
    resume(whole, steps=7, verbose=False)
    scales = [float(row["scale_1"]) for row in logged(whole)]
    assert scales[3] == scales[5] != 1
    assert scales[6] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("room", [40, 100_000])
def test_a_full_disk_leaves_every_file_as_it_was(run, file_size_limit, room):
    folder = run(horizon=4)
    kept = ("checkpoint.pt", "last/model.safetensors", "model/config.json", "split.json")
    before = [(folder / name).read_bytes() for name in kept], logged(folder)
    with file_size_limit(room), pytest.raises(InputError, match=r"too large.*--resume"):
        resume(folder, steps=4, verbose=False)
    assert ([(folder / name).read_bytes() for name in kept], logged(folder)[:1]) == before
    assert not list(folder.rglob(".partial*"))
    resume(folder, steps=4, verbose=False)
    assert same_weights(folder / "last", run("whole", steps=4) / "last")


def test_loading_processes_change_nothing(run):
    assert same_weights(run("inline") / "last", run("workers", workers=1) / "last")


def test_mixed_precision_gives_nearly_the_same_loss(run):
    full, mixed = (logged(run(name, steps=1, precision=name))[0] for name in ("32", "bf16"))
    assert float(mixed["loss"]) == pytest.approx(float(full["loss"]), rel=0.05)


def test_a_diverged_run_stops_and_keeps_its_best_model(run, tmp_path, monkeypatch):
    original = TrainingModule.training_step

    def training_step(self, *arguments):
        return original(self, *arguments) * (torch.nan if self.progress.step == 2 else 1)

    monkeypatch.setattr(TrainingModule, "training_step", training_step)
    with pytest.raises(InputError, match=r"diverged by step 3.*of step 2"):
        run(steps=6, val_every=2, checkpoint_seconds=0)
    for name in ("model", "last"):
        assert all(p.isfinite().all() for p in mbaops.load(tmp_path / "run" / name).parameters())


@pytest.mark.parametrize(("images", "batch"), [(5, 1), (1, 4)])
def test_any_batch_size_trains(run, tmp_path, images, batch):
    write_shapes(tmp_path / "few", {"train": images}, side=32)
    folder = run(data=tmp_path / "few", batch=batch, steps=5, crop=40)
    assert logged(folder)[-1]["step"] == "5"


def test_each_epoch_takes_each_image_once_on_any_number_of_processes(data, monkeypatch):
    config = TrainConfig(batch=2)
    dataset = open_for_training(data, config)
    shares = [Batches(dataset, config, rank, 2)[3][0] for rank in range(2)]
    assert torch.equal(torch.cat(shares), Batches(dataset, config)[3][0])
    names, load = [], Dataset.load
    monkeypatch.setattr(Dataset, "load", lambda d, s: names.append(s.name) or load(d, s))
    for step in range(2):
        Batches(dataset, config)[step]
    assert len(set(names)) == 4


def test_a_folder_in_use_is_left_alone(run, tmp_path):
    folder = run()
    with pytest.raises(InputError, match="holds an earlier run"):
        run()
    with RunFolder(folder).locked(), pytest.raises(InputError, match="still going"):
        resume(folder, steps=3)
    with pytest.raises(InputError, match="keeps its lr"):
        resume(folder, lr=1)
    with pytest.raises(InputError, match="not an empty folder"):
        run("run/overlays")


def test_bad_data_stops_before_anything_is_written(run, tmp_path):
    with pytest.raises(InputError, match=r"\.png: value"):
        run(classes=2)
    assert not (tmp_path / "run").exists()


def test_a_drawn_split_is_saved_and_used_by_eval(run, tmp_path):
    write_shapes(tmp_path / "set", {".": 7}, side=32)
    folder = run(data=tmp_path / "set", split_seed=3, val_fraction=0.3)
    held_out = json.loads((folder / "split.json").read_text())["val"]
    result = evaluate(folder / "model", tmp_path / "set").result
    assert sorted(sample.name for sample, _ in result.worst) == held_out
    (tmp_path / "set" / "images" / "000.png").unlink()
    with pytest.raises(InputError, match="no longer"):
        resume(folder, steps=3)


def test_multilabel_from_training_to_prediction(run, data, tmp_path):
    shutil.copytree(data / "images" / "train", tmp_path / "set" / "images")
    for path in (data / "masks" / "train").iterdir():
        for name, values in {"round": (1, 3), "solid": (1, 2)}.items():
            (tmp_path / "set" / "masks" / name).mkdir(parents=True, exist_ok=True)
            mask = Image.fromarray(np.isin(Image.open(path), values))
            mask.save(tmp_path / "set" / "masks" / name / path.name)
    model = run(data=tmp_path / "set") / "model"
    evaluation = evaluate(model, tmp_path / "set", flip=True, out=tmp_path / "report")
    assert evaluation.result.counts.sum(axis=(1, 2)).tolist() == [32 * 32] * 2
    assert mbaops.Predictor(model)(data / "images" / "val" / "000.png").shape == (2, 32, 32)


def test_classification(run, data, tmp_path):
    for name, split in [("many", "train"), ("few", "val")]:
        shutil.copytree(data / "images" / split, tmp_path / "set" / name)
    settings = {"model": "googlenet", "options": {"aggregator": "none"}, "crop": 8, "steps": 1}
    model = run(data=tmp_path / "set", **settings) / "model"
    scores = evaluate(model, tmp_path / "set", "all").to_json()
    assert (scores["class_names"], scores["support"]) == (["few", "many"], [2, 5])
    with pytest.raises(InputError, match="classification data"):
        run("mismatched", data=tmp_path / "set")


@pytest.mark.parametrize("model", ["deeplabv3plus", "mpfanet"])
def test_a_trunk_trains_on_one_image_of_one_pixel(model):
    network = mbaops.create_model(model, 2, backbone="test_resnet").train()
    network(torch.randn(1, 3, 1, 1)).sum().backward()
    assert all(layer.training for layer in network.modules())
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_resuming_takes_the_first_commands_settings_again(run, data):
    folder = run(lr=0.01)
    assert resume(folder, **TINY | {"steps": 3}, data=data, lr="1e-2", verbose=False).steps == 3


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
def test_file_names_of_any_encoding_train_and_stay_out_of_the_model(run, tmp_path):
    write_shapes(tmp_path / "set", {".": 2}, side=32)
    for path in list((tmp_path / "set").rglob("*.png")):
        path.rename(path.with_name(os.fsdecode(b"patient-Ren\xe9-") + path.name))
    data = (tmp_path / "set").rename(tmp_path / os.fsdecode(b"donn\xe9es"))
    folder = run(os.fsdecode(b"s\xe9ance"), data=data, steps=1)
    assert resume(folder, steps=2, verbose=False).steps == 2
    assert "patient" not in (folder / "model" / "config.json").read_text()
    assert evaluate(folder / "model", data).result.images == 1


def test_a_binary_model_is_scored_on_masks_of_1_or_of_255(run, data, tmp_path):
    for white in (1, 255):
        shutil.copytree(data, tmp_path / str(white), ignore=shutil.ignore_patterns("classes.txt"))
        for path in (tmp_path / str(white) / "masks").rglob("*.png"):
            Image.fromarray((np.asarray(Image.open(path)) > 0) * np.uint8(white)).save(path)
    model = run(data=tmp_path / "1") / "model"
    ones, whites = (evaluate(model, tmp_path / name).result.counts for name in ("1", "255"))
    assert np.array_equal(ones, whites)


def test_eval_numbers_the_classes_as_training_was_told_to(run, data, tmp_path):
    ade = shutil.copytree(data, tmp_path / "ade", ignore=shutil.ignore_patterns("classes.txt"))
    (ade / "objectInfo150.txt").write_text("Idx\tName\n1\tdisc\n2\ttriangle\n3\tring")
    folder = run(data=ade, classes=4, ignore=0)
    scores = evaluate(folder / "model", ade).result.scores
    assert scores.support[0] == 0
    assert scores.miou == float(logged(folder)[-1]["miou"])


def test_the_default_optimiser_learns(run):
    rows = logged(run(steps=80, batch=4, lr=0.03))
    assert float(rows[-1]["loss"]) < 0.7 * float(rows[0]["loss"])


def test_a_checkpoint_of_a_later_format_is_refused(run):
    path = run(steps=1) / "checkpoint.pt"
    torch.save(torch.load(path) | {"format_version": 2}, path)
    with pytest.raises(InputError, match="format version 2"):
        resume(path.parent, steps=2)


def test_a_checkpoint_with_a_damaged_tensor_is_refused(run):
    folder = RunFolder(run(steps=1))
    weight = mbaops.load(folder.last).score8.weight.detach().numpy().tobytes()
    folder.checkpoint.write_bytes(folder.checkpoint.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged.*CRC"):
        resume(folder.path, steps=2)


@pytest.mark.parametrize(("best_step", "ema"), [(1, 0), (2, 0), (2, 0.9)])
def test_damaged_models_are_written_again_from_the_checkpoint(run, data, best_step, ema):
    folder = RunFolder(run(ema=ema))
    weights = mbaops.load(folder.last).state_dict()
    checkpoint = folder.read_checkpoint()
    checkpoint["progress"]["best_step"] = best_step
    folder.write_checkpoint(checkpoint)
    (folder.last / "config.json").write_text("{")
    (folder.model / "model.safetensors").write_bytes(b"cut")
    result = resume(folder.path, verbose=False)
    assert (result.best_step, result.best_score) == (2, float(logged(folder.path)[0]["miou"]))
    for model in (folder.last, folder.model):
        torch.testing.assert_close(mbaops.load(model).state_dict(), weights)


def test_training_leaves_the_process_as_it_found_it(run, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        flags = torch.backends.cudnn.benchmark, torch.get_num_threads(), cv2.getNumThreads()
        return handlers, flags, dict(os.environ), torch.get_rng_state().tolist()

    autotuned, predict, step = [], Predictor.predict_pixels, TrainingModule.training_step

    def training_step(*arguments):
        """Sets what Lightning sets on a GPU."""
        torch.backends.cudnn.benchmark, os.environ["CUDA_DEVICE_ORDER"] = True, "PCI_BUS_ID"
        return step(*arguments)

    def predict_pixels(*arguments):
        autotuned.append(torch.backends.cudnn.benchmark)
        return predict(*arguments)

    monkeypatch.setattr(TrainingModule, "training_step", training_step)
    monkeypatch.setattr(Predictor, "predict_pixels", predict_pixels)
    before = state()
    run()
    assert state() == before
    assert autotuned and not any(autotuned)


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB"), InputError, "--batch.*2 GiB"),
        (RuntimeError("CUDA error: an illegal memory access"), RuntimeError, "^CUDA error"),
    ],
)
def test_only_a_lack_of_memory_is_blamed_on_the_batch(run, monkeypatch, error, raised, message):
    break_at(monkeypatch, 0, error)
    with pytest.raises(raised, match=message):
        run()


@pytest.mark.parametrize("shares", [True, False])
def test_sharing_batch_statistics_among_gpus_can_be_switched_off(shares):
    two_gpus = SimpleNamespace(
        world_size=2, strategy=SimpleNamespace(root_device=torch.device("cuda"))
    )
    model = mbaops.create_model("espnet", 2, p=1, q=1)
    model = adapt_to_devices(model, TrainConfig(sync_batchnorm=shares), two_gpus)
    assert isinstance(model.norm8, torch.nn.SyncBatchNorm) == shares


def test_named_folders_are_stored_for_resuming_and_read_by_eval(run, data, tmp_path, monkeypatch):
    shutil.copytree(data / "images" / "train", tmp_path / "store" / "x")
    shutil.copytree(data / "masks" / "train", tmp_path / "y")
    (tmp_path / "link").symlink_to(tmp_path / "store" / "x")
    monkeypatch.chdir(tmp_path)
    folder = run(data="", images="link", masks="y", steps=1)
    monkeypatch.chdir(data)
    result = resume(folder, steps=2, verbose=False)
    found = evaluate(folder / "model", images=tmp_path / "link", masks=tmp_path / "y").result
    assert (found.images, found.scores.miou) == (1, result.best_score)


def test_a_run_keeps_its_split_when_images_are_added_or_recompressed(run, tmp_path):
    write_shapes(tmp_path / "set", {".": 7}, side=32)
    folder = run(data=tmp_path / "set", val_fraction=0.3)
    split = json.loads((folder / "split.json").read_text())
    write_shapes(tmp_path / "set", {".": 12}, side=32)
    for path in (tmp_path / "set" / "images").iterdir():
        Image.open(path).copy().save(path, compress_level=0)
    resume(folder, steps=3, verbose=False)
    assert json.loads((folder / "split.json").read_text()) == split
    result = evaluate(folder / "model", tmp_path / "set").result
    assert sorted(sample.name for sample, _ in result.worst) == split["val"]


def test_a_model_of_12_bit_images_keeps_their_range(run, data, tmp_path):
    deep = shutil.copytree(data, tmp_path / "deep")
    for path in (deep / "images").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 16).save(path)
    assert mbaops.load(run(data=deep) / "model").config.preprocessing.value_range == (0, 4095)


def test_255_is_one_of_300_classes(run, data, tmp_path):
    many = shutil.copytree(data, tmp_path / "many")
    (many / "classes.txt").write_text("\n".join(f"kind {n}" for n in range(300)))
    for path in (many / "masks").rglob("*.png"):
        values = np.array([0, 7, 255, 299], np.uint16)[np.asarray(Image.open(path))]
        Image.fromarray(values).save(path)
    model = run(data=many, steps=1, options={"p": 1, "q": 1, "decoder_width": 5}) / "model"
    assert mbaops.load(model).config.ignore_index is None
    support = evaluate(model, many).result.scores.support
    assert support[255] > 0 and support.sum() == 2 * 32 * 32


def test_classes_of_a_side_are_never_mirrored(run, data, tmp_path):
    sided = shutil.copytree(data, tmp_path / "sided")
    (sided / "classes.txt").write_text("background\nleft_arm\nright_arm\nhead")
    dataset = open_for_training(sided, TrainConfig())
    asked, plain = (Batches(dataset, TrainConfig(flip=flip))[0][1] for flip in (True, False))
    assert torch.equal(asked, plain)
    with pytest.raises(InputError, match="leave out --flip"):
        evaluate(run(data=sided, steps=1) / "model", sided, flip=True)
