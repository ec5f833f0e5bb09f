import pytest

from mbaops.training.demo import write_shapes
from mbaops.training.report import Report
from mbaops.training.train import train
from python_tests.training.runs import TINY


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, {"train": 5, "val": 2}, side=32)
    return folder


@pytest.fixture
def run(data, tmp_path, monkeypatch):
    """Trains a tiny model, without the plots, which would take most of the time."""

    def start(name="run", plots=False, **settings):
        if not plots:
            monkeypatch.setattr(Report, "draw", lambda self: None)
        base = TINY if isinstance(settings.get("model", ""), str) else {"batch": 2, "steps": 2}
        settings = base | {"data": data, "accelerator": "cpu"} | settings
        return train(out=tmp_path / name, verbose=False, **settings).folder

    return start
