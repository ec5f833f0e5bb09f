"""Data as tools and public sets lay it out, with the other files that users keep beside it."""

import json

import pytest

from mbaops.data import held_out
from mbaops.data.dataset import open_for_scoring, open_for_training
from mbaops.data.layouts import folders, lookup, recognise
from mbaops.data.options import DataOptions
from mbaops.errors import InputError
from mbaops.inference.results import ResultFolder
from mbaops.models import ModelConfig

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
POLYGON = "0 0 0 1 0 1 .4 0 .4\n"
RUN = ("config.yaml", "split.json", "samples.jpg")


@pytest.fixture
def put_pairs(put, stripes):
    def write(image="images/{}.jpg", mask="masks/{}.png", names="abcd", values=(0, 1)):
        for name in names:
            put(image.format(name))
            put(mask.format(name), stripes(*values))

    return write


def names_of(dataset):
    return {split: sorted(sample.name for sample in own) for split, own in dataset.splits.items()}


def coco(*names):
    square = {"category_id": 1, "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4]]}
    return json.dumps(
        {
            "images": [{"id": name, "file_name": name} for name in names],
            "annotations": [square | {"image_id": name} for name in names],
            "categories": [{"id": 1, "name": "cat"}],
        }
    )


def labelme(label):
    return json.dumps({"shapes": [{"label": label, "points": [[0, 0], [7, 0], [7, 3], [0, 3]]}]})


@pytest.mark.parametrize("written", [RUN, ("scores.json", "confusion.png")])
@pytest.mark.parametrize("below", ["", "pets/"])
def test_our_own_outputs_change_neither_classes_nor_names(put, opened, written, below):
    for name in ("cat/a", "cat/b", "dog/c", "dog/d"):
        put(f"{below}{name}.jpg")
    before = opened()
    for name in written:
        put(f"runs/first/{name}", None if name.endswith("g") else "{}")
    after = opened()
    assert (after.scheme.names, names_of(after)) == (("cat", "dog"), names_of(before))
    assert f"{len(written)} files in" in after.notes[0]


def test_predictions_are_labels_only_on_request(put_pairs, opened, tmp_path):
    put_pairs()
    put_pairs("new/{}.jpg", "out/masks/{}.png", "xy")
    ResultFolder(tmp_path / "out", ModelConfig("espnet", 2), False, False).claim([], False)
    assert len(opened().layout.samples) == 4
    dataset = opened(images=str(tmp_path / "new"), masks=str(tmp_path / "out/masks"))
    assert [sample.name for sample in dataset.layout.samples] == ["new/x.jpg", "new/y.jpg"]


def test_clutter_is_no_doubt(put, put_pairs, opened, tmp_path):
    put_pairs(names=("a", "b", "license"))
    put_pairs("images/@eaDir/{}.jpg", "panoptic/{}.png", "ab")
    put("split_data.py", "import os")
    put("config.yaml", "names: [a, b]\ntrain:\n  lr: 0.1\n")
    put("deploy.yml", "names: {{ x }}\n: - [\n")
    put("history.json", '{"val": 1}')
    (tmp_path / "targets").symlink_to("masks")
    assert len(opened().layout.samples) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [("val.json", '["a"]'), ("about.json", '{"train": ["b.jpg"], "val": ["images/a.jpg"]}')],
)
def test_a_json_file_of_splits_is_a_doubt(put, put_pairs, opened, name, text):
    put_pairs()
    put(name, text)
    with pytest.raises(InputError, match=f"{name} could say which images are held out"):
        opened()
    assert len(opened(lists=False).layout.samples) == 4


def test_masks_beside_unpaired_images_are_a_doubt(put_pairs, opened):
    put_pairs("east/images/{}.jpg", "east/masks/{}.png")
    put_pairs("west/images/{}.jpg", "west/masks/m{}.png", "xy")
    with pytest.raises(InputError, match=r"2 masks in \S+west.masks .* could be the labels"):
        opened()


def test_one_labelme_export_does_not_hide_the_other_files(put, stripes, opened, tmp_path):
    for name in "abc":
        put(f"{name}.jpg")
        put(f"{name}.json", labelme("cat"))
    put("a_json/img.png")
    put("a_json/label.png", stripes(0, 1))
    put("a_json/label_names.txt", "_background_\ncat")
    with pytest.raises(InputError, match=r"b\.json, c\.json\) could be the labels"):
        opened()
    assert len(opened(masks=str(tmp_path / "*.json")).layout.samples) == 3


def test_masks_may_name_the_folder_of_photos_and_shapes(put, opened, tmp_path):
    put("drawn/a.jpg")
    put("drawn/a.json", labelme("dog"))
    put("converted/dataset.json", coco("a.jpg"))
    assert opened(masks=str(tmp_path / "drawn")).scheme.names == ("_background_", "dog")


def test_lists_may_leave_out_an_images_ending(put, put_pairs, opened):
    image, mask = "leftImg8bit/ulm/{}_leftImg8bit.png", "gtFine/ulm/{}_gtFine_labelIds.png"
    put_pairs(image, mask, values=(7, 8))
    put("val.txt", "ulm/c")
    assert names_of(opened())["val"] == [image.format("c")]
    put("val.txt", "bonn")
    put("train.txt", "ulm")
    with pytest.raises(InputError, match=r"lists 'ulm'.*--no-lists"):
        opened()


def test_each_part_of_a_set_has_its_own_lists(put, put_pairs, opened):
    for part in ("east", "west"):
        put_pairs(part + "/images/{}.jpg", part + "/masks/{}.png", "ab")
        put(f"{part}/train.txt", "a")
        put(f"{part}/val.txt", "b")
    assert names_of(opened()) == {
        "train": ["east/images/a.jpg", "west/images/a.jpg"],
        "val": ["east/images/b.jpg", "west/images/b.jpg"],
    }


def test_splits_within_class_folders_are_followed(put, opened):
    for name in ("cat/train/a", "cat/val/b", "dog/train/c", "dog/val/d"):
        put(f"{name}.jpg")
    assert names_of(opened(class_folders=True))["val"] == ["cat/val/b.jpg", "dog/val/d.jpg"]


def test_coco_subsets_keep_their_images_and_their_splits(put, opened):
    for subset, file in (("day", "instances_day"), ("night", "instances_night")):
        put(f"images/{subset}/frame.jpg")
        put(f"annotations/{file}.json", coco("frame.jpg"))
    assert len({sample.name for sample in opened().layout.samples}) == 2
    put("images/other.jpg")
    put("annotations/val.json", coco("other.jpg"))
    assert names_of(opened())["val"] == ["images/other.jpg"]


def test_panoptic_masks_are_not_taken_for_classes(put, put_pairs, opened):
    put_pairs("train2017/{}.jpg", "annotations/panoptic_train2017/{}.png", "ab")
    put("annotations/panoptic_train2017.json", '{"annotations": [{"file_name": "a.png"}]}')
    with pytest.raises(InputError, match="has no outlines"):
        opened()
    put("annotations/instances_train2017.json", coco("a.jpg", "b.jpg"))
    assert opened().scheme.names == ("background", "cat")


@pytest.mark.parametrize(
    "yaml",
    [
        "path: datasets/pets\nTrain: Train.txt\nValidation: images/val\n",
        "path: pets\ntrain: images/train\nval: images/val\ntest: images/test\n",
    ],
)
def test_more_yaml_files(put, opened, yaml):
    for split in ("train", "val", "test"):
        put(f"datasets/pets/images/{split}/a.jpg")
    for split in ("train", "val"):
        put(f"datasets/pets/labels/{split}/a.txt", POLYGON)
    put("datasets/pets/Train.txt", "# exported\ndata/images/train/a.jpg")
    put("data.yaml", yaml + "names: [cat]")
    layout = opened("data.yaml").layout
    assert names_of(layout) == {"train": ["images/train/a.jpg"], "val": ["images/val/a.jpg"]}
    put("data.yaml", yaml + "names: [cat]\nkpt_shape: [2, 2]")
    with pytest.raises(InputError, match="key points"):
        opened("data.yaml")


def test_a_class_file_among_yolo_labels_is_read(put, opened):
    put("images/a.jpg")
    put("labels/a.txt", POLYGON)
    put("labels/classes.txt", "cat")
    assert opened().scheme.names == ("background", "cat")


def test_a_labelme_model_keeps_its_classes_when_other_files_have_more(
    put, opened, labels_of, tmp_path
):
    for name in "ab":
        put(f"{name}.jpg")
        put(f"{name}.json", labelme("cat"))
    first = opened()
    model = ModelConfig(
        "espnet", 2, class_names=first.scheme.names, metadata={"data": first.record()}
    )
    put("more/c.jpg")
    put("more/c.json", labelme("ant"))
    resumed = open_for_training(tmp_path, DataOptions(), start=model, split=names_of(first))
    for dataset in (resumed, open_for_scoring(tmp_path, "val", model, DataOptions())):
        assert (dataset.problems, dataset.scheme.names) == ([], model.class_names)
        assert labels_of(dataset, first.splits["val"][0].name) == [1] * 4 + [0] * 4
    with pytest.raises(InputError, match="no class 'ant'"):
        open_for_scoring(tmp_path, "all", model, DataOptions())


def test_work_grows_no_faster_than_the_folders(put, monkeypatch, tmp_path):
    count, images_met, paths_compared = 40, [], []
    for n in range(count):
        put(f"one/images/{n}.jpg", b"")
        put(f"one/masks/of{n}/cell.png", b"")
        put(f"two/case{n}/images/0.jpg", b"")
        put(f"two/case{n}/masks/0.png", b"")
    put("two/train.txt", "\n".join(f"case{n}/images/0.jpg" for n in range(count)))
    pair, shared = folders.pair, lookup._shared
    monkeypatch.setattr(folders, "pair", lambda a, b, **k: images_met.extend(a) or pair(a, b, **k))
    monkeypatch.setattr(lookup, "_shared", lambda a, b: paths_compared.append(a) or shared(a, b))
    with pytest.raises(InputError, match="--masks"):
        recognise(tmp_path / "one", DataOptions())
    assert len(recognise(tmp_path / "two", DataOptions()).splits["train"]) == count
    assert max(len(images_met), len(paths_compared)) < 10 * count


def test_a_class_may_be_named_as_folders_of_masks_are(put_pairs, opened):
    for at, name in enumerate(("bottle", "cap", "color", "label")):
        values = [255 * (row == at) for row in range(4)]
        put_pairs(mask=f"masks/{name}/{{}}.png", values=values)
    assert opened().scheme.names == ("bottle", "cap", "color", "label")


def test_pictures_beside_a_wrapping_folder_are_no_data(put, put_pairs, opened):
    put_pairs("set/images/{}.jpg", "set/masks/{}.png")
    before = names_of(opened())
    put("logo.png")
    put("example.jpg")
    assert names_of(opened()) == before


def test_a_val_folder_that_training_pooled_is_not_scored(put_pairs, opened, tmp_path):
    put_pairs("images/val/{}.jpg", "masks/val/{}.png")
    put_pairs("images/train/{}.jpg", "masks/train/{}.png", "xy")
    dataset = opened()
    record = dataset.record() | held_out.describe(dataset.splits["val"][:1])
    model = ModelConfig("espnet", 2, metadata={"data": record})
    scored = open_for_scoring(tmp_path, "val", model, DataOptions())
    assert names_of(scored) == {"val": ["images/val/a.jpg"]}
