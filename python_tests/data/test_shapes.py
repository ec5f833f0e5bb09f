"""COCO and YOLO sets, as the tools export them."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco

from mbaops.data.dataset import open_for_training
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
POLYGON = "0 0 0 1 0 1 .37 0 .37\n"


def rows(first, last):
    mask = np.zeros((8, 8), np.uint8, order="F")
    mask[first:last] = 1
    return mask


def coco_file(name, categories=({"id": 7, "name": "cat"}, {"id": 90, "name": "dog"}), **changed):
    """The first column holds cat, dog, cat, cat, dog, cat, a mere box and background."""
    packed = coco.encode(rows(1, 2))
    shapes = [
        (90, {"size": [8, 8], "counts": packed["counts"].decode()}),
        (7, [[0, 0, 8, 0], [0, 0, 8, 0, 8, 4, 0, 4], [0, 5, 8, 5, 8, 6, 0, 6]]),
        (90, {"size": [8, 8], "counts": [4, 1, 59]}),
        (7, []),
    ]
    annotations = [
        {"image_id": 5, "category_id": c, "segmentation": s, "iscrowd": 1, "bbox": [0, 5, 8, 2]}
        | changed
        for c, s in shapes
    ]
    images = [{"id": 5, "file_name": name, "width": 8, "height": 8}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


COCO_LABELS = [1, 2, 1, 1, 2, 1, IGNORED, 0]


@pytest.mark.parametrize(
    ("file", "image", "name"),
    [
        ("annotations/instances_{0}2017.json", "{0}2017/a.jpg", "a.jpg"),
        ("{0}/_annotations.coco.json", "{0}/a.jpg", "a.jpg"),
        ("annotations/instances_{0}.json", "images/{0}/day/a.jpg", "day/a.jpg"),
        ("{0}/annotations.json", "{0}/JPEGImages/a.jpg", "JPEGImages\\a.jpg"),
    ],
)
def test_coco_exports(put, opened, labels_of, file, image, name):
    for split in ("train", "val"):
        put(file.format(split), coco_file(name))
        put(image.format(split))
    put("annotations/person_keypoints_val2017.json" if "2017" in file else ".x", coco_file(name))
    dataset = opened()
    assert dataset.scheme.names == ("background", "cat", "dog")
    assert [sample.name for sample in dataset.splits["val"]] == [image.format("val")]
    assert labels_of(dataset, "val") == COCO_LABELS


@pytest.mark.parametrize(
    "extra", [{"name": "pets", "supercategory": "none"}, {"name": "_background_"}]
)
def test_coco_categories_that_are_no_class(put, opened, labels_of, extra):
    pets = [{"id": i, "name": n, "supercategory": "pets"} for i, n in ((90, "dog"), (7, "cat"))]
    put("a.jpg")
    put("coco.json", coco_file("a.jpg", [extra | {"id": 0}, *pets]))
    assert labels_of(opened()) == COCO_LABELS


def test_two_coco_files_for_one_image_are_a_doubt(put, opened, labels_of, tmp_path):
    put("photos/a.jpg")
    put("photos/unlisted.jpg")
    put("first.json", coco_file("a.jpg", category_id=90))
    second = put("second.json", coco_file("a.jpg"))
    with pytest.raises(InputError, match=r"second\.json\) could be the labels"):
        opened()
    dataset = open_for_training(None, DataOptions().with_folders(tmp_path / "photos", second))
    assert labels_of(dataset) == COCO_LABELS
    assert any("no COCO file lists them: 1 image" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"segmentation": []}, "boxes cannot train"),
        ({"category_id": 3}, "category 3 is not listed"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "within the image"),
        ({"segmentation": {"size": [4, 16], "counts": [64]}}, "of the size"),
        ({"segmentation": {"size": [8, 8], "counts": [4, 1]}}, "do not add up"),
        ({"segmentation": {"size": [8, 8], "counts": "oo0oo0"}}, "a.jpg"),
    ],
)
def test_faults_of_a_coco_file(put, opened, changed, complaint):
    put("a.jpg")
    put("coco.json", coco_file("a.jpg", **changed))
    with pytest.raises(InputError, match=complaint):
        opened()


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_a_missing_library_yields_its_install_command(put, opened, monkeypatch, name):
    put(name)
    put("coco.json", coco_file(name))
    missing = "pycocotools" if name == "a.jpg" else "tifffile"
    monkeypatch.setattr("mbaops.extras.find_spec", lambda module: module != missing or None)
    with pytest.raises(InputError, match=rf"^not installed: {missing}.*pip install"):
        opened()


@pytest.mark.parametrize(
    "yaml",
    [
        "train: ../images/train\nval: ../images/val\ntest: ../test/images\nnames: [a]",
        "train: set-1/images/train\nvalidation: set-1/images/val\nnc: 1",
        "path: /elsewhere\ntrain: [images/train]\nval: images/val\ntest:\nnames:\nnc: '1'",
        "path: .\ntrain: Train.txt\nval: Val.txt\nnames: {0: a}",
    ],
)
def test_yaml_files_that_ultralytics_accepts(put, opened, labels_of, yaml):
    for split in ("train", "val"):
        put(f"images/{split}/{split}.jpg")
        put(f"labels/{split}/{split}.txt", POLYGON)
    put("Train.txt", "data/images/train/train.jpg\n")
    put("Val.txt", "./images/val/val.jpg\n")
    file = put("data.yaml", yaml)
    for dataset in (opened(), opened(file.name)):
        assert [sample.name for sample in dataset.splits["val"]] == ["images/val/val.jpg"]
        assert labels_of(dataset, "val") == [1] * 4 + [0] * 4


def test_polygons_without_a_yaml_file(put, opened, labels_of):
    put("classes.txt", "leaf\nstem\n")
    for name in "ab":
        put(f"images/{name}.jpg")
    put("labels/a.txt", POLYGON)
    put("labels/lonely.txt", POLYGON)
    put("val.txt", "b")
    dataset = opened()
    assert dataset.scheme.names == ("leaf", "stem", "background")
    assert (labels_of(dataset, "a.jpg"), labels_of(dataset, "b.jpg")) == (
        [0] * 4 + [2] * 4,
        [2] * 8,
    )
    assert any("lonely.txt" in note for note in dataset.notes)


def test_polygon_corners_are_rounded(put, opened, labels_of):
    put("yolo/images/a.jpg")
    put("yolo/labels/a.txt", "0 0 .249999 1 .249999 1 .499999 0 .499999")
    put("labelme/a.jpg")
    corners = [[0, 1.999], [8, 1.999], [8, 3.999], [0, 3.999]]
    put("labelme/a.json", json.dumps({"shapes": [{"label": "x", "points": corners}]}))
    assert labels_of(opened("yolo")) == labels_of(opened("labelme")) == [0, 0, 1, 1, 1, 0, 0, 0]
