import numpy as np
import pytest
from PIL import Image

from mbaops.data.scheme import LabelScheme
from mbaops.evaluation import lettering
from mbaops.evaluation.pictures import Sheet
from mbaops.models.config import default_palette


@pytest.mark.parametrize("classes", [3, 1000])
def test_a_sheet_has_titles_captions_and_a_legend(tmp_path, monkeypatch, classes):
    written = []
    monkeypatch.setattr(lettering, "write", lambda draw, x, y, text: written.append(text))
    names = tuple(f"λ{index}" for index in range(classes))
    scheme = LabelScheme(names, default_palette(classes), {i: i for i in range(classes)}, None)
    sheet = Sheet(scheme, ("image", "labels"))
    sheet.add(["a.tif"], np.ones((2, 2, 13), np.float32), np.array([[1, 2], [2, -100]]))
    sheet.save(tmp_path / "a.png")
    assert {"image", "labels", "a.tif", "2 λ2", "not painted: ignored"} <= set(written)
    assert ("0 λ0" if classes == 3 else "and 998 other classes") in written
    assert scheme.palette[2] in {color for _, color in Image.open(tmp_path / "a.png").getcolors()}


def test_names_stay_distinct_and_within_their_space():
    assert lettering.legible("é\n\udce9\U0010fffd").startswith("é\\n\\")
    short = lettering.shortened("start" + "x" * 500 + "end.png", 150)
    assert short.startswith("start") and short.endswith("end.png")
    assert 100 < lettering.text_width(short) <= 150
