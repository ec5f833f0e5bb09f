"""Lightning's callbacks and loggers, and the settings that do what some of them do."""

import csv
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as lightning
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mbaops
from mbaops.data.images import read_mask
from mbaops.data.pixels import read_pixels
from mbaops.errors import InputError
from mbaops.inference.preprocessing import preprocess
from mbaops.training.train import resume
from python_tests.training.runs import logged, same_weights, small_net, weights_in


class Recorder(Callback):
    """Keeps the hooks that it has seen, with Lightning's counters, as its state."""

    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def note(self, hook, trainer, *more):
        score = trainer.callback_metrics.get("val/miou", torch.tensor(-1)).item()
        self.seen.append((hook, trainer.current_epoch, trainer.global_step, score, *more))

    def on_train_epoch_start(self, trainer, module):
        self.note("epoch", trainer)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note("batch", trainer, batch_idx, outputs["loss"].item())

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert module(batch[0]).shape == (1, 4, 32, 32)
        module.log("right", (outputs["prediction"] == batch[1]).float().mean(), batch_size=1)

    def on_validation_end(self, trainer, module):
        self.note("validated", trainer, trainer.callback_metrics["right"].item())

    def on_train_epoch_end(self, trainer, module):
        self.note("epoch end", trainer)


class Interrupt(Callback):
    def __init__(self, hook, step):
        def interrupt(trainer, *_):
            if trainer.global_step == step:
                signal.raise_signal(signal.SIGTERM)

        setattr(self, hook, interrupt)


def test_callbacks_and_loggers_see_the_run(run, tmp_path):
    recorder, table = Recorder(), CSVLogger(tmp_path, "csv")
    board = TensorBoardLogger(tmp_path, "board")
    best = lightning.ModelCheckpoint(None, "{step}-{val_loss:.3f}", "val/loss")
    callbacks = [recorder, best, lightning.LearningRateMonitor("step")]
    settings = {"steps": 5, "val_every": 3, "log_every": 2, "model": small_net(), "lr": 0.01}
    rows = logged(run(callbacks=callbacks, logger=[table, board], **settings))

    hooks = [entry[:3] for entry in recorder.seen if entry[0] != "batch"]
    assert hooks == [
        *[("epoch", 0, 0), ("epoch end", 0, 2), ("epoch", 1, 2), ("validated", 1, 3)],
        *[("epoch end", 1, 4), ("epoch", 2, 4), ("validated", 2, 5), ("epoch end", 2, 5)],
    ]
    *_, score, right = recorder.seen[-2]
    assert score == float(rows[-1]["miou"])
    assert right == pytest.approx(float(rows[-1]["pixel_accuracy"]))
    assert (
        Path(best.best_model_path).name == f"step=5-val_loss={float(rows[-1]['val_loss']):.3f}.ckpt"
    )

    with Path(table.log_dir, "metrics.csv").open() as file:
        entries = list(csv.DictReader(file))
    names = {"train/loss": "loss", "val/loss": "val_loss", "val/iou/disc": "iou/disc"}
    for name, column in (names | {"val/dice": "dice"}).items():
        expected = [(row["step"], row[column]) for row in rows if row[column]]
        assert [(entry["step"], entry[name]) for entry in entries if entry[name]] == expected
    assert [e["lr-AdamW"] for e in entries if e["lr-AdamW"]] == [rows[0]["lr"], rows[2]["lr"]]
    events = EventAccumulator(board.log_dir).Reload()
    assert [event.step for event in events.Scalars("val/miou")] == [3, 5]


def test_without_a_logger_callbacks_write_into_the_run(run):
    callbacks = [lightning.LearningRateMonitor("epoch"), lightning.ModelCheckpoint()]
    folder = run(model=small_net(), steps=4, callbacks=callbacks)
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("lr-AdamW")] == [0, 2]
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["epoch=1-step=4.ckpt"]


@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_train_batch_start", 2), ("on_train_batch_start", 1), ("on_validation_batch_end", 4)],
)
def test_a_stopped_run_resumes_with_everything(run, tmp_path, hook, step):
    settings = {"steps": 6, "val_every": 2, "batch": 1, "accumulate": 2, "ema": 0.9, "crop": 16}
    settings |= {"rare_crops": 0.5, "vertical_flip": True, "quarter_turns": True, "log_every": 3}
    unbroken, resumed = Recorder(), Recorder()
    whole = run("whole", model=small_net(), callbacks=unbroken, **settings)
    with pytest.raises(SystemExit):
        run(model=small_net(), callbacks=[Recorder(), Interrupt(hook, step)], **settings)
    folder = resume(tmp_path / "run", model=small_net(), callbacks=resumed, verbose=False).folder
    assert resumed.seen == unbroken.seen
    assert logged(folder) == logged(whole)
    assert same_weights(folder / "last", whole / "last")
    assert same_weights(folder / "model", whole / "model")


def test_the_averaged_weights_are_scored_and_saved(run, data):
    class Mean(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            weights.append(module.model.state_dict()["0.weight"].clone())

    weights, model = [], small_net()
    callbacks = [lightning.WeightAveraging(), Mean()]
    folder = run(model=model, steps=4, lr=0.1, ema=0.5, callbacks=callbacks)
    for found in (weights_in(folder / "model"), weights_in(folder / "last"), model.state_dict()):
        torch.testing.assert_close(found["0.weight"], torch.stack(weights).mean(0))
    assert mbaops.evaluate(model, data).result.scores.miou == float(logged(folder)[-1]["miou"])


def test_ema_lies_between_the_weights_of_the_steps(run):
    settings = {"lr": 0.1, "horizon": 2, "warmup": 0}
    first, second, averaged = (
        weights_in(run(str(index), model=small_net(), **settings, **own) / "last")["0.weight"]
        for index, own in enumerate([{"steps": 1}, {}, {"ema": 0.1}])
    )
    torch.testing.assert_close(averaged, 0.1 * first + 0.9 * second)


def test_ema_takes_its_statistics_from_whole_images_and_leaves_training_alone(run, data):
    settings = {"steps": 3, "val_every": 1, "crop": 16}
    folder, plain = run(**settings), run("plain", ema=0, **settings)
    trained = torch.load(folder / "checkpoint.pt")["weights"]
    assert all(
        torch.equal(trained[key], value) for key, value in weights_in(plain / "last").items()
    )

    model, saved = mbaops.load(folder / "last"), weights_in(folder / "last")
    preprocessing = model.config.preprocessing
    images = [read_pixels(path, preprocessing).values for path in (data / "images/train").iterdir()]
    batch = preprocess(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), preprocessing)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
    with torch.no_grad(), mbaops.use_reference():
        model(batch)
    for key, value in model.state_dict().items():
        if "running" in key:
            torch.testing.assert_close(saved[key], value, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("by_callback", [False, True])
def test_patience_is_counted_across_a_resume(run, by_callback):
    def stopping():
        callback = lightning.EarlyStopping("val/miou", mode="max", patience=3)
        given = {"callbacks": [callback]} if by_callback else {"patience": 3}
        return given | {"model": small_net(norm=False)}

    folder = run(steps=3, horizon=50, val_every=1, lr=1e-12, **stopping())
    assert resume(folder, steps=50, verbose=False, **stopping()).steps == 4
    if not by_callback:
        assert resume(folder, verbose=False, **stopping()).steps == 4
        assert resume(folder, verbose=False, **stopping() | {"patience": 5}).steps == 6


def test_a_callback_that_stops_within_a_step_leaves_it_whole_and_scored(run):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 1 or trainer.should_stop

    class StopWithin(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    settings = {"batch": 1, "accumulate": 2, "steps": 9}
    after = run("after", model=small_net(), callbacks=Stop(), **settings)
    within = run("within", model=small_net(), callbacks=StopWithin(), **settings)
    assert [(row["step"], bool(row["miou"])) for row in logged(within)] == [("1", True)]
    assert same_weights(after / "last", within / "model")


def test_accumulating_batches_equals_one_large_batch(run):
    settings = {"steps": 3, "optimizer": "sgd", "lr": 0.5, "class_weights": "none", "scale": (1, 1)}
    large = run("large", model=small_net(norm=False), batch=4, **settings)
    parts = run("parts", model=small_net(norm=False), batch=2, accumulate=2, **settings)
    torch.testing.assert_close(weights_in(parts / "last"), weights_in(large / "last"))
    assert float(logged(parts)[0]["loss"]) == pytest.approx(float(logged(large)[0]["loss"]))


@pytest.mark.parametrize("size", [None, (16, 24)])
def test_the_validation_loss_is_the_training_loss_on_whole_images(run, data, size):
    model = small_net()
    folder = run(model=model, class_weights="none", label_smoothing=0.2, size=size)
    assert model.config.preprocessing.size == size
    losses = []
    for path in (data / "images" / "val").iterdir():
        pixels = torch.from_numpy(read_pixels(path, model.config.preprocessing).values.copy())
        logits = model(preprocess(pixels.permute(2, 0, 1)[None], model.config.preprocessing))
        target = torch.tensor(read_mask(data / "masks" / "val" / path.name))[None].long()
        resized = F.interpolate(logits, 32, mode="bilinear")
        losses.append(F.cross_entropy(resized, target, label_smoothing=0.2).item())
    assert float(logged(folder)[-1]["val_loss"]) == pytest.approx(sum(losses) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"callbacks": [lightning.EarlyStopping]}, "instances of lightning.pytorch's Callback"),
        ({"callbacks": [lightning.StochasticWeightAveraging(0.1)]}, "use WeightAveraging"),
        ({"logger": "tensorboard"}, "Logger, got 'tensorboard'"),
    ],
)
def test_what_cannot_run_is_refused(run, given, cause):
    with pytest.raises(InputError, match=cause):
        run(**given)
