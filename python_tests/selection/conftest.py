import pytest

from python_tests.selection.process import start_afresh


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MBAOPS_TUNING_DIR", str(tmp_path / "tuning"))
    start_afresh()
    yield tmp_path / "tuning"
    start_afresh()
