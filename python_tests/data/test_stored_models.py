"""A model's classes and split, when it meets its data again or meets other data."""

import hashlib

import cv2
import numpy as np
import pytest
from PIL import Image

from mbaops.data.dataset import open_for_scoring, open_for_training
from mbaops.data.options import DataOptions
from mbaops.errors import InputError
from mbaops.models import ModelConfig


@pytest.fixture
def put_set(put, stripes):
    def write(folder, seed=0):
        random = np.random.default_rng(seed)
        for n in range(10):
            photo = cv2.resize(random.integers(0, 256, (8, 8, 3), np.uint8), (32, 32))
            put(f"{folder}/images/{n}.png", photo)
            put(f"{folder}/masks/{n}.png", np.tile(stripes(0, 1), (4, 4)))

    return write


def stems(samples):
    return sorted(sample.image.stem for sample in samples)


def scored(folder, model, split="val", **options):
    dataset = open_for_scoring(folder, split, model, DataOptions(**options))
    dataset.require_usable()
    return dataset


def recompress(folder, suffix):
    for path in list(folder.iterdir()):
        image = Image.open(path).copy()
        path.unlink()
        image.save(path.with_suffix(suffix), quality=60, compress_level=0)


def test_recompressed_images_keep_their_split(put_set, opened, tmp_path):
    put_set("own")
    put_set("other", seed=1)
    trained = opened("own", split_seed=3, val_fraction=0.3)
    model = ModelConfig("espnet", 2, metadata={"data": trained.record()})
    recompress(tmp_path / "own" / "images", ".jpg")
    for split in ("train", "val"):
        assert stems(scored(tmp_path / "own", model, split).splits[split]) == stems(
            trained.splits[split]
        )
    folders = {"images": str(tmp_path / "own/images"), "masks": str(tmp_path / "other/masks")}
    assert stems(scored(None, model, **folders).splits["val"]) == stems(trained.splits["val"])
    assert len(scored(tmp_path / "other", model).splits["val"]) == 10


def test_an_older_model_keeps_its_split_or_says_that_it_cannot(put, put_set, tmp_path):
    put_set(".")
    sizes = {n: (tmp_path / f"images/{n}.png").stat().st_size for n in (2, 5)}
    texts = [f"{size}/images/{n}.png".encode() for n, size in sizes.items()]
    hashes = [hashlib.sha256(text).hexdigest()[:16] for text in texts]
    model = ModelConfig("espnet", 2, metadata={"data": {"codes": {}, "held_out": hashes}})
    unfollowed = put("val_list.txt", "0\n1")
    assert stems(scored(tmp_path, model).splits["val"]) == ["2", "5"]
    unfollowed.unlink()
    recompress(tmp_path / "images", ".png")
    with pytest.raises(InputError, match="--val-list"):
        scored(tmp_path, model)


def test_a_resumed_run_keeps_its_images_whatever_is_found_now(put, put_set, opened, tmp_path):
    put_set(".")
    first = opened()
    model = ModelConfig("espnet", 2, metadata={"data": first.record()})
    names = {split: [sample.name for sample in found] for split, found in first.splits.items()}
    put("train.txt", "0")
    put("labels/0.png", (tmp_path / "masks/0.png").read_bytes())
    again = open_for_training(tmp_path, DataOptions(), start=model, split=names)
    assert {split: [s.name for s in found] for split, found in again.splits.items()} == names
    assert (again.problems, again.scheme) == ([], first.scheme)
    assert not any("in no list" in note for note in again.notes)


def test_classes_match_by_name_or_are_refused(put, stripes, labels_of, tmp_path):
    put("images/a.png")
    put("masks/a.png", stripes(0, 1, 2))
    model = ModelConfig("espnet", 3, class_names=("_background_", "cat", "wild dog"))
    put("classes.txt", "background\nWild_Dog\ncat")
    assert labels_of(scored(tmp_path, model))[:3] == [0, 2, 1]
    put("classes.txt", "background\nwild dog\nbird")
    with pytest.raises(InputError, match=r"no class 'bird' .* lacks the model's 'cat'"):
        scored(tmp_path, model)


def test_a_class_file_replaces_only_the_names_that_it_replaced(
    put, stripes, opened, labels_of, tmp_path
):
    put("set/images/a.png")
    put("set/masks/a.png", stripes(0, 1, 2))
    put("set/classes.txt", "x\ny\nz")
    trained = opened("set", class_file=str(put("better.txt", "ground\ncat\ndog")))
    names, metadata = trained.scheme.names, {"data": trained.record()}
    model = ModelConfig("espnet", 3, class_names=names, metadata=metadata)
    assert labels_of(scored(tmp_path / "set", model))[:3] == [0, 1, 2]
    put("set/classes.txt", "ground\ndog\ncat")
    assert labels_of(scored(tmp_path / "set", model))[:3] == [0, 2, 1]


def test_folders_that_are_numbers_match_by_name(put, labels_of, tmp_path):
    put("1/a.png")
    put("3/b.png")
    model = ModelConfig("googlenet", 4, task="classification", metadata={"data": {"codes": {}}})
    assert labels_of(scored(tmp_path, model), "b.png") == [3]
    put("7/c.png")
    with pytest.raises(InputError, match="no class '7'"):
        scored(tmp_path, model)


def test_colours_without_names_match_the_models(put, stripes, labels_of, tmp_path):
    palette = ((9, 9, 200), (200, 0, 0), (0, 90, 0))
    put("images/a.png", np.zeros((16, 16)))
    put("masks/a.png", np.tile(stripes(*palette), (2, 2, 1)))
    model = ModelConfig("espnet", 3, class_names=tuple("abc"), palette=palette)
    assert labels_of(scored(tmp_path, model))[:3] == [0, 1, 2]


@pytest.mark.parametrize("has_names", [False, True])
def test_255_is_a_class_among_more_than_255(put, stripes, opened, labels_of, tmp_path, has_names):
    put("images/a.png")
    put("masks/a.png", stripes(0, 255, 299))
    if has_names:
        put("classes.txt", "\n".join(f"c{n}" for n in range(300)))
    trained = opened(classes=300)
    assert (labels_of(trained)[:3], trained.scheme.ignore) == ([0, 255, 299], None)
    for metadata in ({}, {"data": trained.record()}):
        model = ModelConfig("espnet", 300, metadata=metadata)
        assert labels_of(scored(tmp_path, model))[:3] == [0, 255, 299]
        assert labels_of(scored(tmp_path, model, ignore=255))[1] < 0
