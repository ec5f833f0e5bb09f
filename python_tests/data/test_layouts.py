import base64
import json
import os
import pickle
import tarfile

import numpy as np
import pytest

from mbaops.data.dataset import open_for_training
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.errors import InputError


def stems(dataset):
    return {
        split: sorted(sample.image.stem for sample in samples)
        for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{stem}.JPG", "masks/{split}/{stem}.png"),
        ("{split}/Images/{stem}.jpg", "{split}/Labels/{stem}_mask.PNG"),
        ("photos/{split}/{stem}.jpg", "masks/{split}/{stem}.png"),
        ("{split}/{stem}.jpg", "{split}annot/{stem}.png"),
        ("{split}_images/{stem}.jpg", "{split}_masks/{stem}.jpg.png"),
        ("{split}/{stem}.jpg", "{split}/{stem}_mask.png"),
        ("unzipped/img_dir/{split}/city/{stem}.tif", "unzipped/ann_dir/{split}/city/{stem}.png"),
    ],
)
def test_image_and_mask_folders(put, stripes, opened, labels_of, image, mask):
    for split, stem, value in [("training", "a é", 1), ("training", "b.1", 2), ("valid", "c", 1)]:
        photo = put(image.format(split=split, stem=stem))
        put(mask.format(split=split, stem=stem), stripes(0, value))
        put(photo.with_name("._" + photo.name), b"resource fork")
        put(photo.with_name(".DS_Store"), b"folder view")
    dataset = opened()
    assert stems(dataset) == {"train": ["a é", "b.1"], "val": ["c"]}
    assert labels_of(dataset, "b.1") == [0, 2] * 4


def test_a_drawn_split_is_seeded_and_keeps_copies_together(put, stripes, opened):
    for name in (f"{photo}.rf.{copy}" for photo in range(20) for copy in "xy"):
        put(f"images/{name}.png")
        put(f"masks/{name}.png", stripes(0, 1))
    split = stems(opened())
    assert split == stems(opened()) != stems(opened(split_seed=1))
    train, val = ({name.split(".")[0] for name in split[part]} for part in ("train", "val"))
    assert (len(train), len(val), train & val) == (17, 3, set())


def test_voc_with_sbd_and_lists_from_windows(put, stripes, opened, labels_of):
    for index, folder in enumerate(["SegmentationClass"] * 2 + ["SegmentationClassAug"]):
        put(f"VOCdevkit/VOC2012/JPEGImages/2008_00000{index}.jpg")
        put(f"VOCdevkit/VOC2012/{folder}/2008_00000{index}.png", stripes(15, 255))
    lists = "VOCdevkit/VOC2012/ImageSets/Segmentation"
    put(f"{lists}/train.txt", "\ufeff2008_000000\r\n\r\n")
    put(f"{lists}/val.txt", '"2008_000001.jpg",\r\n')
    put(f"{lists}/train_aug.txt", "\\JPEGImages\\2008_000002.jpg /x/2008_000002.png\n2008_000001")
    dataset = opened()
    assert stems(dataset) == {"train": ["2008_000000", "2008_000002"], "val": ["2008_000001"]}
    assert dataset.scheme.names[15] == "person"
    assert labels_of(dataset, "000002") == [15, IGNORED] * 4
    put(f"{lists}/val.txt", "2008_000009")
    with pytest.raises(InputError, match=r"val\.txt: lists '2008_000009'"):
        opened()


def test_cvat(put, stripes, opened, labels_of):
    put("JPEGImages/day 1/a.jpg")
    put("SegmentationClass/day 1/a.png", stripes((0, 0, 0), (250, 50, 83)))
    put("ImageSets/Segmentation/default.txt", "day 1/a\n")
    put("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:250,50,83::\n")
    dataset = opened()
    assert (dataset.scheme.names, labels_of(dataset)) == (("background", "car"), [0, 1] * 4)


@pytest.mark.parametrize(
    ("kind", "values"), [("labelIds", (7, 26, 33, 4)), ("labelTrainIds", (0, 13, 18, 255))]
)
def test_cityscapes(put, stripes, opened, labels_of, kind, values):
    for split in ("train", "val"):
        put(f"leftImg8bit/{split}/ulm/ulm_{split}_leftImg8bit.png")
        put(f"gtFine/{split}/ulm/ulm_{split}_gtFine_{kind}.png", stripes(*values))
        put(f"gtFine/{split}/ulm/ulm_{split}_gtFine_color.png")
    dataset = opened()
    assert dataset.scheme.names[13] == "car"
    assert labels_of(dataset, "val") == [0, 13, 18, IGNORED] * 2


def test_labelme_voc_export(put, stripes, opened, labels_of):
    put("JPEGImages/a.jpg")
    put("SegmentationClass/a.png", stripes(1, 255))
    put("class_names.txt", "_background_\ncat")
    assert labels_of(opened()) == [1, IGNORED] * 4


def test_labelme_folders_are_joined_by_name(put, stripes, opened, labels_of):
    for name in ("cat", "dog"):
        put(f"{name}_json/img.png")
        put(f"{name}_json/label.png", stripes(0, 1))
        put(f"{name}_json/label_names.txt", f"_background_\n{name}\n")
    assert labels_of(opened(), "dog") == [0, 2] * 4


def test_labelme_json(put, opened, labels_of):
    shapes = [
        {"label": "wall", "shape_type": "polygon", "points": [[0, 0], [7, 0], [7, 5], [0, 5]]},
        {"label": "door", "shape_type": "rectangle", "points": [[3, 3], [0, 2]]},
    ]
    put("a.jpg")
    put("a.json", json.dumps({"shapes": shapes, "imageWidth": 8, "imageHeight": 8}))
    assert labels_of(opened()) == [2, 2, 1, 1, 2, 2, 0, 0]


def test_ultralytics_masks(put, stripes, opened, labels_of):
    for split in ("train", "val"):
        put(f"set/images/{split}/{split}.jpg")
        put(f"set/gt/{split}/{split}.png", stripes(7, 9, 3, 255))
    put(
        "set.yaml",
        "path: set\ntrain: images/train\nval: images/val\nmasks_dir: gt\nnames: {0: yes, 1: no}\n"
        "label_mapping: {7: 1, 9: 0, 3: ignore_label}",
    )
    dataset = opened("set.yaml")
    assert dataset.scheme.names == ("yes", "no")
    assert labels_of(dataset, "val") == [1, 0, IGNORED, IGNORED] * 2


def test_ultralytics_polygons(put, opened, labels_of):
    for split in ("train", "valid"):
        put(f"{split}/images/a.jpg")
        put(f"{split}/labels/a.txt", "0 0 0 .4 0 .4 .12 0 .12\n1 0 0 1 0 1 .37 0 .37\n")
    put("data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat, dog]")
    dataset = opened()
    assert dataset.scheme.names == ("cat", "dog", "background")
    assert labels_of(dataset, "valid") == [0, 0, 1, 1, 2, 2, 2, 2]
    put("valid/labels/a.txt", "0 0 .5 .25 .5\n1 0 0 1 0 1 .25 0 .25")
    assert labels_of(opened(), "valid") == [1, 1, 1, *[IGNORED] * 4, 2]
    for split in ("train", "valid"):
        put(f"{split}/labels/a.txt", "0 .5 .5 .1 .1")
    with pytest.raises(InputError, match="only boxes"):
        opened()


@pytest.fixture
def cifar_archive(put, tmp_path):
    def write(train, protocol=2):
        meta = {"fine_label_names": ["apple", "bear"]}
        with tarfile.open(tmp_path / "cifar-100-python.tar.gz", "w:gz") as archive:
            for name, content in {"meta": meta, "train": train, "test": train}.items():
                name = f"cifar-100-python/{name}"
                archive.add(put(f"unpacked/{name}", pickle.dumps(content, protocol)), name)

    return write


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("path", ["cifar-100-python.tar.gz", "unpacked"])
def test_cifar_archive(cifar_archive, opened, path, protocol):
    data = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    cifar_archive({b"data": data, b"fine_labels": [0, 1, 0, 1]}, protocol)
    dataset = opened(path)
    assert dataset.scheme.names == ("apple", "bear")
    for sample in dataset.splits["train"]:
        index = int(sample.name.split("/")[1])
        image, label = dataset.load(sample)
        assert np.array_equal(image, data[index].reshape(3, 32, 32).transpose(1, 2, 0))
        assert label.item() == index % 2


def test_cifar_archive_runs_no_code(cifar_archive, opened, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    cifar_archive({"data": MakesAFolder()})
    with pytest.raises(InputError, match="mkdir"):
        opened("cifar-100-python.tar.gz")
    assert not (tmp_path / "made").exists()


def test_an_unknown_layout_says_what_is_expected(put, opened):
    put("photo.jpg")
    with pytest.raises(InputError, match="images/ and masks"):
        opened()
    put("set.zip", b"PK")
    with pytest.raises(InputError, match="unpack"):
        opened("set.zip")


@pytest.mark.parametrize(
    ("name", "classes", "first", "train", "val"),
    [
        ("voc2012", 21, "background", 2, 2),
        ("ade20k", 150, "wall", 2, 1),
        ("membrane", 2, "0", 5, 1),
        ("roboflow", 11, "background", 8, 4),
        ("cifar100", 10, "apple", 680, 120),
    ],
)
def test_real_sets(shared_data, name, classes, first, train, val):
    dataset = open_for_training(shared_data / name, DataOptions())
    assert dataset.problems == []
    assert (len(dataset.scheme.names), dataset.scheme.names[0]) == (classes, first)
    assert [len(dataset.splits[split]) for split in ("train", "val")] == [train, val]


@pytest.mark.parametrize(
    ("lists", "train", "left_out"),
    [
        ({"train.txt": "a\nb", "val.txt": "c"}, "ab", True),
        ({"val.txt": "c"}, "abd", False),
        ({"train.csv": "sep=;\r\nImage;Mask\r\na.png;a.png", "val.csv": "file_name\nc"}, "a", True),
    ],
)
def test_split_lists(put, stripes, opened, lists, train, left_out):
    for name in "abcd":
        put(f"images/{name}.png")
        put(f"masks/{name}.png", stripes(0, 1))
    put("other-tool.yaml", "{{ not ours")
    for name, text in lists.items():
        put(name, text)
    dataset = opened()
    stems = {split: "".join(s.image.stem for s in found) for split, found in dataset.splits.items()}
    assert stems == {"train": train, "val": "c"}
    assert any("in no list" in note for note in dataset.notes) == left_out


@pytest.mark.parametrize(
    "val",
    [
        ",image\n0,2\n1,my photo\n",
        ",0\n0,2.png\n1,my photo.png\n",
        '"","x"\n"1","2"\n"2","my photo"\n',
        "id,file\n0,2.png\n1,my photo.png\n",
        'image,mask\n2,2_mask.png\n"my photo.png",x\n',
        "2.png;day\nmy photo.png;night\n",
    ],
)
def test_a_list_may_have_row_numbers_and_spaces_in_names(put, stripes, opened, val):
    for name in ("0", "1", "2", "my", "my photo"):
        put(f"images/{name}.png")
        put(f"masks/{name}.png", stripes(0, 1))
    put("val.csv", val)
    assert stems(opened()) == {"train": ["0", "1", "my"], "val": ["2", "my photo"]}


@pytest.mark.parametrize(
    ("path", "extra"),
    [("{kind}/{split}/{split}.png", "night"), ("{split}/{kind}/{split}.png", "dev")],
)
def test_images_beside_the_splits_get_a_note(put, stripes, opened, path, extra):
    for split in ("train", "val", extra):
        put(path.format(kind="images", split=split))
        put(path.format(kind="masks", split=split), stripes(0, 1))
    assert any("left out" in note and f"{extra}.png" in note for note in opened().notes)


def test_labelme_masks_from_its_assisted_tool(put, stripes, opened, labels_of):
    painted = base64.b64encode(put(".patch.png", stripes(1, 0)[:3, :2]).read_bytes()).decode()
    shape = {"label": "cat", "shape_type": "mask", "points": [[0, 2], [1, 4]], "mask": painted}
    put("a.jpg")
    put("a.json", json.dumps({"shapes": [shape]}))
    assert labels_of(opened()) == [0, 0, 1, 0, 1, 0, 0, 0]
