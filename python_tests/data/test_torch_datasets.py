import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from mbaops.data.dataset import open_for_training
from mbaops.data.layouts.layout import IGNORED
from mbaops.data.options import DataOptions
from mbaops.data.torch_datasets import TorchDatasets
from mbaops.errors import InputError

IMAGE = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
MASK = np.repeat([0, 1, 2, 255], 24).reshape(8, 12).astype(np.uint8)
LABELS = np.where(MASK == 255, np.int16(IGNORED), MASK)
TENSOR = torch.from_numpy(IMAGE).permute(2, 0, 1)
MEAN, STD = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.25, 0.3]])[..., None, None]


def opened(data, normalized=None):
    dataset = open_for_training(TorchDatasets(data, normalized), DataOptions())
    dataset.require_usable()
    return dataset


def loaded(item, normalized=None):
    dataset = opened([item], normalized)
    return dataset.load(dataset.splits["train"][0])


@pytest.mark.parametrize(
    ("item", "normalized"),
    [
        ((IMAGE, MASK), None),
        ((Image.fromarray(IMAGE), Image.fromarray(MASK).convert("P")), None),
        ((TENSOR, torch.from_numpy(LABELS).long(), "a name"), None),
        ((TENSOR / 255, torch.from_numpy(MASK).float()[None]), None),
        ({"image": TENSOR.numpy(), "label": MASK[..., None]}, None),
        ((torch.from_numpy(IMAGE), MASK.astype(np.int64)), None),
        (((TENSOR / 255 - MEAN) / STD, MASK), (MEAN, STD)),
    ],
)
def test_every_form_of_an_item_reads_the_same(item, normalized):
    image, labels = loaded(item, normalized)
    assert image.dtype == np.uint8 and np.array_equal(image, IMAGE)
    assert np.array_equal(labels, LABELS)


def test_raw_bands_keep_their_range_and_their_gaps():
    bands = torch.linspace(-8, 8, 5 * 96).reshape(8, 12, 5).permute(2, 0, 1).clone()
    bands[:, 0, 1] = torch.nan
    dataset = opened([(bands, MASK)], normalized=False)
    assert (dataset.preprocessing.in_channels, dataset.preprocessing.value_range) == (5, (-8, 8))
    assert dataset.load(dataset.splits["train"][0])[1][0, :3].tolist() == [0, IGNORED, 0]


def test_the_labels_settle_the_task():
    planes = np.stack([MASK == 1, MASK < 2])
    assert np.array_equal(loaded((IMAGE, torch.from_numpy(planes)))[1], planes.transpose(1, 2, 0))
    dataset = opened([(IMAGE + index, torch.tensor(index % 3)) for index in range(9)])
    assert (dataset.task, dataset.class_counts("val").tolist()) == ("classification", [1, 1, 1])


def test_splits_come_as_a_pair_or_a_mapping_or_are_drawn():
    items = [(IMAGE + index, MASK) for index in range(7)]
    for data in [(items[:6], items[6:]), {"train": items[:6], "validation": items[6:]}, items]:
        assert {name: len(s) for name, s in opened(data).splits.items()} == {"train": 6, "val": 1}
    assert len(opened(items[:2]).splits["train"]) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DataLoader([(IMAGE, MASK)]), "pass its dataset"),
        ({"train": []}, "is empty"),
        ({"first": [(IMAGE, MASK)]}, "train, val and test, got 'first'"),
        ([{"pixels": IMAGE}], r"an item is \(image, mask\).*pixels"),
        ([(IMAGE, MASK / 255)], "ToTensor divides by 255"),
        ([(IMAGE, MASK), (IMAGE, MASK.T)], r"item 1 .* is \(8, 12\), but its mask is \(12, 8\)"),
        ([(IMAGE, MASK), (IMAGE, 1)], "item 1 .* labels for classification"),
        ([(IMAGE, IMAGE)], "0 or 1 for each class"),
    ],
)
def test_a_fault_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        opened(data)
