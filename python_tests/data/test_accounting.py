"""Every file is used or reported, a doubt is a refusal, and flags read any layout."""

import json

import pytest

from mbaops.data.dataset import open_for_training
from mbaops.data.options import DataOptions
from mbaops.errors import InputError


@pytest.fixture
def put_pairs(put, stripes):
    """Pairs whose mask holds 0 and the pair's number plus one."""

    def write(image, mask, count=4):
        for n in range(count):
            put(image.format(n=n, half=n % 2, part=n // 2))
            put(mask.format(n=n, half=n % 2, part=n // 2), stripes(0, n + 1))

    return write


def pairs_of(dataset, root):
    """Each image's file with its mask's, as paths within `root`."""
    samples = [sample for split in dataset.splits.values() for sample in split]
    return {tuple(path.relative_to(root).as_posix() for path in s.files) for s in samples}


def expected(image, mask):
    return {tuple(t.format(n=n, half=n % 2, part=n // 2) for t in (image, mask)) for n in range(4)}


def notes(dataset):
    return "\n".join(dataset.notes)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("imagesTr/case{n}_0000.png", "labelsTr/case{n}.png"),
        ("Tile {half}/images/{part}.jpg", "Tile {half}/masks/{part}.png"),
        ("Train/{half}/images_png/{part}.png", "Train/{half}/masks_png/{part}.png"),
        ("images{half}/{part}.png", "masks{half}/{part}.png"),
        ("images/cat_{n}.jpg", "annotations/trimaps/cat_{n}.png"),
        ("images/day{half}/{n}.jpg", "masks/{n}.png"),
        ("stills/{n}.png", "labelsRGB/{n}_L.png"),
        ("training/image_2/{n}.png", "training/semantic/{n}.png"),
        ("segmentation/case{half}/{part}.tif", "segmentation/case{half}/{part}_mask.tif"),
        ("JPEGImages/images/{n}.jpg", "SegmentationClass/images/{n}.png"),
        ("{n}_sat.jpg", "{n}_mask.png"),
        ("{n}.jpg", "masks/{n}.png"),
        ("leftImg8bit/u{n}_leftImg8bit.png", "gtFine/u{n}_gtFine_labelIds.png"),
        (
            "leftImg8bit_trainvaltest/leftImg8bit/train/ulm/u{n}_leftImg8bit.png",
            "gtFine_trainvaltest/gtFine/train/ulm/u{n}_gtFine_labelTrainIds.png",
        ),
    ],
)
def test_layouts_are_paired(put_pairs, tmp_path, image, mask):
    put_pairs(image, mask)
    dataset = open_for_training(tmp_path, DataOptions())
    assert (dataset.task, pairs_of(dataset, tmp_path)) == ("segmentation", expected(image, mask))
    assert "left out" not in notes(dataset)


@pytest.mark.parametrize(
    ("image", "mask", "images", "masks"),
    [
        ("a/{n}.jpg", "b/{n}.png", "a", "b"),
        ("a/{half}/{part}.jpg", "a/truths/{half}/{part}.png", "a", "a/truths"),
        ("p{half}/x/{part}.jpg", "p{half}/y/{part}.png", "*/x", "*/y"),
        ("a/um_{n}.jpg", "b/um_road_{n}.png", "a/um_*", "b/um_road_*"),
        ("c{n}/scan.png", "c{n}/drawn.png", "*/scan.png", "*/drawn.png"),
        ("d/{n}.jpg", "d/{n}.png", "d/*.jpg", "d/*.png"),
        ("x/y/z/val/{n}.jpg", "u/v/w/{n}.png", "x/y/z/val", "u/v/w"),
    ],
)
def test_flags_read_what_is_not_recognised(put_pairs, tmp_path, image, mask, images, masks):
    put_pairs(image, mask)
    with pytest.raises(InputError, match="--images and --masks"):
        open_for_training(tmp_path, DataOptions())
    options = DataOptions().with_folders(tmp_path / images, tmp_path / masks)
    for data in (None, tmp_path):
        dataset = open_for_training(data, options)
        assert (dataset.problems, pairs_of(dataset, tmp_path)) == ([], expected(image, mask))
        assert [len(split) for split in dataset.splits.values()] == [3, 1]


def test_flags_keep_the_splits_lists_and_classes_beside_them(put, put_pairs, tmp_path):
    put_pairs("a/{n}.jpg", "b/{n}.png")
    put("val.txt", "0\n3")
    put("classes.txt", "v\nw\nx\ny\nz")
    dataset = open_for_training(None, DataOptions().with_folders(tmp_path / "a", tmp_path / "b"))
    assert [sample.name for sample in dataset.splits["val"]] == ["a/0.jpg", "a/3.jpg"]
    assert dataset.scheme.names == tuple("vwxyz")


def test_unused_files_are_counted(put, put_pairs, stripes, opened):
    put_pairs("images/{n}.jpg", "masks/{n}.png")
    put("masks/lonely.png", stripes(0, 1))
    for n in range(4):
        put(f"more photos/x{n}.jpg")
        put(f"SegmentationObject/{n}.png", stripes(0, 1))
        put(f"boxes/{n}.xml", "<annotation/>")
    put("README.md", "")
    report = [note for note in opened().notes if note.startswith("left out")]
    assert len(report) == 4
    for text in ("1 mask in", "4 images in", "4 masks in", "4 .xml files in", "lonely.png"):
        assert any(text in note for note in report), text


@pytest.mark.parametrize("second", ["labels/{n}.png", "masks_v2/{n}.png", "anna/{n}_gt.png"])
def test_a_second_folder_of_masks_is_a_doubt(put_pairs, opened, tmp_path, second):
    put_pairs("images/{n}.jpg", "masks/{n}.png")
    put_pairs("images/{n}.jpg", second)
    with pytest.raises(InputError, match=r"4 \w+ in .* could be the labels.* --masks"):
        opened()
    dataset = opened(masks=str(tmp_path / second.partition("/")[0]))
    assert pairs_of(dataset, tmp_path) == expected("images/{n}.jpg", second)
    assert f"4 masks in {tmp_path / 'masks'}" in notes(dataset)


def test_labels_of_other_names_or_forms_are_a_doubt(put, put_pairs, opened, tmp_path):
    put_pairs("drive/images/{n}.jpg", "drive/mask/{n}.png")
    put_pairs("drive/images/{n}.jpg", "drive/1st_manual/{n}_manual1.gif")
    put_pairs("both/images/{n}.jpg", "both/masks/{n}.png", count=1)
    put(
        "both/images/0.json",
        json.dumps({"shapes": [{"label": "a", "points": [[0, 0], [7, 0], [7, 5]]}]}),
    )
    for folder in ("drive", "both"):
        with pytest.raises(InputError, match="could be the labels"):
            opened(folder)
    assert opened("both", masks=str(tmp_path / "both/images")).layout.kind == "labelme"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("keep.txt", "0\n1"),
        ("splits.json", json.dumps({"a": ["0"], "b": ["1"]})),
        ("meta.csv", "image,fold\n0.jpg,0\n1.jpg,1\n2.jpg,0\n3.jpg,1"),
    ],
)
def test_a_file_that_could_be_the_split_is_a_doubt(put, put_pairs, opened, name, text):
    put_pairs("images/{n}.jpg", "masks/{n}.png")
    put(name, text)
    with pytest.raises(InputError, match=rf"{name} could say .*--val-list"):
        opened()
    assert name in notes(opened(lists=False))


def test_folds_are_a_doubt_that_flags_settle(put, put_pairs, opened):
    put_pairs("images/{n}.jpg", "masks/{n}.png")
    put("splits/a/train.txt", "0\n1\n2")
    put("splits/a/val.txt", "3")
    train, val = put("splits/b/train.txt", "1\n2\n3"), put("splits/b/val.txt", "0")
    with pytest.raises(InputError, match="--train-list and --val-list"):
        opened()
    dataset = opened(train_list=str(train), val_list=str(val))
    assert [sample.name for sample in dataset.splits["val"]] == ["images/0.jpg"]


@pytest.mark.parametrize(
    "lists",
    [
        {
            "train_list.txt": "a/x 0.jpg b/y 0.png\na/x 1.jpg b/y 1.png\na/x 2.jpg b/y 2.png",
            "val_list.txt": "C:\\set\\a\\x 3.jpg C:\\set\\b\\y 3.png",
        },
        {
            "meta.csv": "id;mask_path;split;image_path\n"
            + "".join(
                f"{9 - n};b/y {n}.png;{'val' if n == 3 else 'train'};a/x {n}.jpg\n"
                for n in range(4)
            )
        },
        {"pairs.tsv": "".join(f"x {n}.jpg\ty {n}.png\n" for n in range(4)), "val.txt": "x 3"},
    ],
)
def test_lists_are_followed_in_every_column(put, put_pairs, opened, tmp_path, lists):
    put_pairs("a/x {n}.jpg", "b/y {n}.png")
    for name, text in lists.items():
        put(name, text)
    dataset = opened(classes=5)
    assert pairs_of(dataset, tmp_path) == expected("a/x {n}.jpg", "b/y {n}.png")
    assert [sample.name for sample in dataset.splits["val"]] == ["a/x 3.jpg"]
    assert "left out" not in notes(dataset)


def test_an_unknown_value_in_a_column_of_splits_is_refused(put, put_pairs, opened):
    put_pairs("images/{n}.jpg", "masks/{n}.png")
    put("meta.csv", "0.jpg,train\n1.jpg,train\n2.jpg,val\n3.jpg,val.")
    with pytest.raises(InputError, match=r"3\.jpg is 'val\.'"):
        opened()


def test_a_lists_mask_outranks_one_of_the_images_name(put, put_pairs, opened, labels_of):
    put_pairs("images/{n}.jpg", "masks/{n}.png", count=2)
    put("train.txt", "images/0.jpg masks/1.png")
    put("val.txt", "images/1.jpg masks/0.png")
    assert labels_of(opened(), "0.jpg")[1] == 2
    put("val.txt", "images/1.jpg masks/7.png")
    with pytest.raises(InputError, match=r"lists the mask 'masks/7\.png'"):
        opened()


def test_voc_trains_on_the_default_subset_and_on_sbd(put, put_pairs, stripes, opened):
    put_pairs("JPEGImages/{n}.jpg", "SegmentationClass/{n}.png")
    for name, text in {"Train": "0", "Validation": "1", "default": "2"}.items():
        put(f"ImageSets/Segmentation/{name}.txt", text)
    put("ImageSets/Main/val.txt", "0")
    for name in ("1", "sbd"):
        put(f"SegmentationClassAug/{name}.png", stripes(0, 1))
    put("JPEGImages/sbd.jpg")
    dataset = opened()
    assert sorted(sample.image.stem for sample in dataset.splits["train"]) == ["0", "2", "sbd"]
    assert "as they are in no list: 1 image" in notes(dataset)


def test_splits_with_longer_names_are_kept_apart(put_pairs, opened):
    put_pairs("train_images_v2/{n}.jpg", "train_masks_v2/{n}.png")
    put_pairs("val_images_v2/{n}.jpg", "val_masks_v2/{n}.png", count=2)
    assert [len(split) for split in opened().splits.values()] == [4, 2]


def test_labelme_subfolders_are_read(put, opened):
    shapes = [{"label": "cat", "points": [[0, 0], [7, 0], [7, 5]]}]
    for name in ("a", "day 1/a", "day 2/deep/b"):
        put(f"{name}.jpg")
        put(f"{name}.json", json.dumps({"shapes": shapes}))
    assert sum(map(len, opened().splits.values())) == 3


def test_folders_are_classes_only_beyond_doubt_or_on_request(put, opened, tmp_path):
    for name in ("train_images/a.jpg", "test_images/b.jpg"):
        put(f"kaggle/{name}")
    for name in ("mask/0.jpg", "mask/1.jpg", "bare/0.jpg", "bare/1.jpg"):
        put(f"faces/{name}")
    with pytest.raises(InputError, match="--masks"):
        opened("kaggle")
    classifier = open_for_training(tmp_path / "faces", DataOptions(), classifies=True)
    assert opened("faces", class_folders=True).scheme.names == ("bare", "mask")
    assert classifier.scheme.names == ("bare", "mask")


def test_classes_follow_lists_and_loose_images_are_reported(put, opened):
    for name in ("cat/0", "cat/1", "dog/0", "dog/1", "cover"):
        put(f"{name}.jpg")
    put("val.txt", "cat/1.jpg 0\ndog/0.jpg 1")
    dataset = opened()
    assert [sample.name for sample in dataset.splits["val"]] == ["cat/1.jpg", "dog/0.jpg"]
    assert "cover.jpg" in notes(dataset)


def test_a_copy_of_a_validation_image_is_not_trained_on(put, put_pairs, opened, tmp_path):
    put_pairs("images/train/{n}.png", "masks/train/{n}.png", count=2)
    put_pairs("images/val/v{n}.png", "masks/val/v{n}.png", count=1)
    put("images/train/1.png", (tmp_path / "images/val/v0.png").read_bytes())
    assert [sample.name for sample in opened().splits["train"]] == ["images/train/0.png"]


@pytest.mark.parametrize(
    ("names", "second"), [(("anna", "bob"), (1, 1, 1, 0)), (("rater_1", "rater_2"), (0, 0, 1, 0))]
)
def test_two_versions_of_the_labels_are_not_two_classes(
    put, stripes, opened, tmp_path, names, second
):
    put("images/a.png")
    put(f"masks/{names[0]}/a.png", stripes(1, 1, 0, 0))
    put(f"masks/{names[1]}/a.png", stripes(*second))
    with pytest.raises(InputError, match=rf"--masks .*{names[0]}, or pass --multilabel"):
        opened()
    assert opened(multilabel=True).scheme.names == names
    assert opened(masks=str(tmp_path / "masks" / names[1])).task == "segmentation"
