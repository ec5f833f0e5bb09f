from pathlib import Path


def test_the_docs_tables_are_those_of_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import report

    for page in report.PAGES:
        assert report.filled(page) == page.read_text(), "run python bench/report.py"
