import numpy as np
import pytest
from PIL import Image

from mbaops.data.dataset import open_for_training
from mbaops.data.options import DataOptions


@pytest.fixture
def put(tmp_path):
    """Writes text, bytes or an array below tmp_path; with no content, a new 8x8 photo."""
    random = np.random.default_rng(0)

    def write(name, content=None, palette=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            return path
        pixels = random.integers(0, 256, (8, 8, 3)) if content is None else np.asarray(content)
        image = Image.fromarray(pixels.astype(np.uint16 if pixels.max() > 255 else np.uint8))
        if palette:
            image.putpalette(palette)
        image.save(path, **options)
        return path

    return write


@pytest.fixture
def stripes():
    """An 8x8 mask whose rows repeat the given values or colours."""
    return lambda *values: np.stack([np.array([values[row % len(values)]] * 8) for row in range(8)])


@pytest.fixture
def opened(tmp_path):
    """Opens tmp_path, or a path below it, and insists that it has no problems."""

    def open_(below="", multilabel=False, **options):
        dataset = open_for_training(tmp_path / below, DataOptions(**options), multilabel=multilabel)
        dataset.require_usable()
        return dataset

    return open_


@pytest.fixture
def labels_of():
    """The first column of the labels of the one sample whose name holds some text."""

    def labels(dataset, text=""):
        samples = {sample for split in dataset.splits.values() for sample in split}
        (sample,) = [sample for sample in samples if text in sample.name]
        return dataset.load(sample)[1][:, 0].tolist()

    return labels
