import csv
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import nn

from mbaops.errors import InputError
from mbaops.evaluation.ensemble import ViewEnsemble
from mbaops.evaluation.evaluate import evaluate
from mbaops.models import ModelConfig, Preprocessing

NAMES = ("=1+1", "[red]<b>", r"$\frac$")


class BrightestChannel(nn.Module):
    def __init__(self, names=NAMES):
        super().__init__()
        plain = Preprocessing((0, 0, 0), (1, 1, 1))
        self.config = ModelConfig("test", 3, class_names=names, preprocessing=plain)

    def forward(self, x):
        return x

    logits = forward


def write_set(folder, sizes, names=NAMES):
    """Returns the confusion matrix that BrightestChannel must get."""
    random, expected = np.random.default_rng(0), np.zeros((3, 4), int)
    for index, size in enumerate(sizes):
        truth, shown = random.integers(0, 3, (2, *size), dtype=np.uint8)
        np.add.at(expected, (truth, shown), 1)
        for kind, pixels in [("images", np.eye(3, dtype=np.uint8)[shown] * 255), ("masks", truth)]:
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{index}.png", compress_level=0)
    (folder / "classes.txt").write_text("\n".join(names))
    return expected


@pytest.mark.parametrize("views", [{}, {"flip": True}, {"tile": 32}])
def test_one_matrix_at_the_resolution_of_the_labels(tmp_path, views):
    expected = write_set(tmp_path, [(1, 1), (20, 63), (70, 9)])
    assert np.array_equal(evaluate(BrightestChannel(), tmp_path, **views).result.counts, expected)


def test_classes_are_matched_by_name(tmp_path):
    expected = write_set(tmp_path, [(9, 9)], names=NAMES[::-1])
    assert np.array_equal(evaluate(BrightestChannel(), tmp_path).result.counts, expected[::-1])
    write_set(tmp_path, [(9, 9)], names=(*NAMES, "bird"))
    with pytest.raises(InputError, match="'bird'"):
        evaluate(BrightestChannel(), tmp_path)


@pytest.mark.parametrize("colors", [("", "", ""), ("\t#000000", "\t#800000", "\t#008000")])
def test_masks_are_read_as_in_training(tmp_path, colors):
    write_set(tmp_path, [(2, 2)], names=map(str.__add__, NAMES, colors))
    Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8)).save(tmp_path / "masks" / "0.png")
    model = BrightestChannel()
    record = {"codes": {"0": 0, "128": 1, "255": 2}}
    model.config = replace(model.config, metadata={"data": record})
    assert evaluate(model, tmp_path).result.scores.support.tolist() == [2, 0, 2]


def test_the_report_keeps_names_as_text_and_is_not_overwritten(tmp_path):
    write_set(tmp_path / "data", [(9, 9)] * 2)
    out = tmp_path / "report"
    evaluate(BrightestChannel(), tmp_path / "data", out=out)
    with (out / "classes.csv").open(encoding="utf-8-sig") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["'=1+1", *NAMES[1:]]
    assert Image.open(out / "confusion.png").width > 100
    assert Image.open(out / "worst.jpg").height > 2 * 9
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(BrightestChannel(), tmp_path / "data", out=out)


def test_views_average_probabilities():
    model, x = nn.Conv2d(3, 4, 3, padding=1), torch.randn(1, 3, 8, 10)
    views = []
    for size in [(8, 10), (16, 20)]:
        view = F.interpolate(x, size, mode="bilinear")
        for logits in (model(view), model(view.flip(3)).flip(3)):
            views.append(F.interpolate(logits, (8, 10), mode="bilinear").softmax(1))
    with torch.no_grad():
        averaged = ViewEnsemble(model, "segmentation", [1, 2], flip=True)(x).exp()
    torch.testing.assert_close(averaged, sum(views) / 4)


def test_memory_does_not_grow_with_the_set(tmp_path):
    write_set(tmp_path / "small", [(160, 160)] * 12)
    shutil.copytree(tmp_path / "small", tmp_path / "large")
    for kind in ("images", "masks"):
        for index in range(12, 120):
            folder = tmp_path / "large" / kind
            shutil.copy(folder / "0.png", folder / f"{index}.png")
    peaks = []
    for name in ("small", "large"):
        tracemalloc.start()
        evaluate(BrightestChannel(), tmp_path / name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 108 * 160 * 160


def score_as_one_of_two(rank, folder):
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    for name in ("one", "three"):
        counts = evaluate(BrightestChannel(), folder / name, device="cpu").result.counts
        np.save(folder / f"{name}-{rank}.npy", counts)
    dist.destroy_process_group()


def test_two_processes_count_each_image_once(tmp_path):
    expected = {"one": write_set(tmp_path / "one", [(5, 5)])}
    expected["three"] = write_set(tmp_path / "three", [(5, 5), (3, 8), (9, 2)])
    torch.multiprocessing.start_processes(score_as_one_of_two, (tmp_path,), 2, start_method="fork")
    for name, counts in expected.items():
        for rank in range(2):
            assert np.array_equal(np.load(tmp_path / f"{name}-{rank}.npy"), counts)


def test_a_full_disk_keeps_the_whole_of_an_earlier_report(tmp_path, file_size_limit):
    write_set(tmp_path / "data", [(9, 9)])
    out = tmp_path / "report"
    evaluate(BrightestChannel(), tmp_path / "data", out=out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    write_set(tmp_path / "data", [(8, 8)])
    with file_size_limit(2000), pytest.raises(OSError, match="too large"):
        evaluate(BrightestChannel(), tmp_path / "data", out=out, overwrite=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("own", ["my shapes, v2", {"codes": ["a"], "ignore": 1, "exif": 5}])
def test_a_users_own_metadata_changes_no_score(tmp_path, own):
    expected, model = write_set(tmp_path, [(9, 9)]), BrightestChannel()
    model.config = replace(model.config, metadata={"data": own})
    assert np.array_equal(evaluate(model, tmp_path).result.counts, expected)


def test_a_class_is_never_scored_against_one_of_another_name(tmp_path):
    write_set(tmp_path, [(9, 9)], names=("background", "dog", "cat"))
    with pytest.raises(InputError, match=r"'dog'.*'bird'"):
        evaluate(BrightestChannel(("background", "cat", "bird")), tmp_path)
