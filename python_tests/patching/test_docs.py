import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "patch.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize("index", range(4))
def test_the_example_runs_and_its_assertions_hold(index):
    assert len(EXAMPLES) == 4 and "assert" in EXAMPLES[index]
    exec(EXAMPLES[index], {"__name__": "example"})
