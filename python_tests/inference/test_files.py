import csv
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mbaops.errors import InputError, readable
from mbaops.inference import Predictor, predict


@pytest.fixture
def write(scene, tmp_path):
    """Writes an image below tmp_path, and returns its right mask."""

    def write_image(name):
        image, mask = scene()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / name, format="PNG")
        return mask

    return write_image


def files_below(folder):
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def test_a_folder_gives_palette_masks_and_overlays(toy, write, tmp_path, capsys):
    masks = {"a": write("in/a.png"), "sub/é b.1": write("in/sub/é b.1.JPG")}
    (tmp_path / "in/._a.png").write_bytes(b"resource fork")
    (tmp_path / "in/notes.txt").write_text("")
    model = toy(class_names=("=1+1", "b"), palette=((1, 2, 3), (4, 5, 6)))
    out = tmp_path / "in/out"
    report = predict(model, [tmp_path / "in", tmp_path / "in/a.png"], out)

    assert (report.images, report.failures) == (2, [])
    assert capsys.readouterr().out == ""
    assert len(files_below(out)) == 5
    assert json.loads((out / "classes.json").read_bytes())[0]["name"] == "=1+1"
    for name, mask in masks.items():
        with Image.open(out / f"masks/{name}.png") as written:
            assert written.mode == "P" and written.getpalette()[:6] == [1, 2, 3, 4, 5, 6]
            np.testing.assert_array_equal(written, np.where(mask == 2, 255, mask))
        assert pixels(out / f"overlays/{name}.jpg").shape == (*mask.shape, 3)
    assert predict(model, tmp_path / "in", out, overwrite=True).images == 2


def test_unreadable_files_are_reported_and_the_rest_go_on(toy, write, tmp_path):
    for name in "abc":
        write(f"in/{name}.png")
    (tmp_path / "in/b.png").write_bytes((tmp_path / "in/b.png").read_bytes()[:80])
    (tmp_path / "in/d.mp4").write_bytes(b"no video")
    inputs = [tmp_path / "in", tmp_path / "absent.png"]
    report = predict(toy(), inputs, tmp_path / "out", overlays=False)
    assert files_below(tmp_path / "out") == ["classes.json", "masks/a.png", "masks/c.png"]
    named = [Path(failure.partition(": ")[0]).name for failure in report.failures]
    assert named == ["b.png", "absent.png", "d.mp4"]


def test_files_of_one_stem_all_get_a_result(toy, write, tmp_path):
    masks = {
        "a.jpg.png": write("day/a.jpg"),
        "a.png.png": write("day/a.png"),
        "day/b.png.png": write("day/b.png"),
        "night/B.png.png": write("night/B.png"),
    }
    predict(toy(), [tmp_path / "day", tmp_path / "night"], tmp_path / "out")
    assert files_below(tmp_path / "out/masks") == sorted(masks)
    for name, mask in masks.items():
        np.testing.assert_array_equal(pixels(tmp_path / "out/masks" / name), mask)


def test_earlier_results_and_inputs_are_kept(toy, write, tmp_path):
    first, out = write("a.png"), tmp_path / "out"
    predict(toy(), tmp_path / "a.png", out)
    second = write("a.png")
    write("b.png")
    with pytest.raises(InputError, match=r"a\.png exists.*--overwrite"):
        predict(toy(), [tmp_path / "b.png", tmp_path / "a.png"], out)
    with pytest.raises(InputError, match=r"classes\.json exists"):
        predict(toy(class_names=("x", "y", "z")), tmp_path / "b.png", out)
    with pytest.raises(InputError, match="lies among the results"):
        predict(toy(), out / "overlays/a.jpg", out, overwrite=True)
    assert files_below(out / "masks") == ["a.png"]
    np.testing.assert_array_equal(pixels(out / "masks/a.png"), first)
    predict(toy(), tmp_path / "a.png", out, overwrite=True)
    np.testing.assert_array_equal(pixels(out / "masks/a.png"), second)


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_full_disk_stops_the_run_and_keeps_every_file(
    toy, write, tmp_path, file_size_limit, task
):
    write("a.png")
    out = tmp_path / "out"
    predict(toy(task=task), tmp_path / "a.png", out)
    before = {name: (out / name).read_bytes() for name in files_below(out)}
    write("a.png")
    with file_size_limit(50), pytest.raises(InputError, match=r"cannot write.*out/.*too large"):
        predict(toy(task=task), tmp_path / "a.png", out, overwrite=True)
    assert predict(toy(task=task), tmp_path / "absent.png", out, overwrite=True).failures
    assert {name: (out / name).read_bytes() for name in files_below(out)} == before


def test_each_label_gets_a_mask_in_its_own_folder(toy, write, tmp_path):
    mask = write("a.png")
    model = toy(task="multilabel", class_names=("red", "../green", "blue"))
    predict(model, tmp_path / "a.png", tmp_path / "out")
    for index, folder in enumerate(["red", "_._green", "blue"]):
        written = pixels(tmp_path / f"out/masks/{folder}/a.png")
        np.testing.assert_array_equal(written, (mask == index) * 255)


def test_a_classifier_writes_a_table_whose_text_stays_text(toy, tmp_path):
    Image.new("RGB", (9, 9), "lime").save(tmp_path / "a.png")
    model = toy(task="classification", class_names=("a", "=1+1", "c"))
    predict(model, tmp_path / "a.png", tmp_path / "out")
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert (row["class_id"], row["class"]) == ("1", "'=1+1")


@pytest.mark.parametrize("stem", [os.fsdecode(b"caf\xe9"), "a:%d", "é" * 125, ".."])
def test_any_name_gets_its_results(toy, write, tmp_path, stem):
    masks = [write(f"{stem}.{suffix}") for suffix in ("jpg", "png")]
    inputs, out = [tmp_path / f"{stem}.jpg", tmp_path / f"{stem}.png"], tmp_path / "link"
    out.symlink_to(f"{stem}.out")
    assert predict(toy(), inputs, out).images == 2
    written = [pixels(path).tobytes() for path in (out / "masks").iterdir()]
    assert sorted(written) == sorted(mask.tobytes() for mask in masks)
    predict(toy(task="multilabel", class_names=(stem * 2, "b", "c")), inputs, out / "labels")
    assert len(files_below(out / "labels/masks")) == 6
    predict(toy(task="classification", class_names=(stem,) * 3), inputs, out / "table")
    row, _ = csv.DictReader((out / "table/predictions.csv").read_text("utf-8").splitlines())
    assert (row["file"], row["class"]) == (readable(str(inputs[0])), readable(stem))
    assert json.loads((out / "table/classes.json").read_bytes())[0]["name"] == readable(stem)


def test_deep_files_are_scaled_by_the_models_range(toy, tmp_path):
    levels = np.array([[2000, 2100]], np.uint16)
    Image.fromarray(levels).save(tmp_path / "a.png")
    model = toy(task="multilabel", value_range=(0, 4095))
    predict(model, tmp_path / "a.png", tmp_path / "out")
    assert pixels(tmp_path / "out/masks/0/a.png").tolist() == [[0, 255]]
    for image in (tmp_path / "a.png", levels, levels.astype(np.int16), levels.astype(np.float32)):
        assert Predictor(model)(image)[0].tolist() == [[False, True]]


def test_twenty_megapixels_are_predicted_a_tile_at_a_time(toy, tmp_path, monkeypatch):
    height, width, sides, forward = 3648, 5472, [], toy.forward
    monkeypatch.setattr(toy, "forward", lambda self, x: sides.extend(x.shape) or forward(self, x))
    Image.new("RGB", (width, height), "blue").save(tmp_path / "large.jpg")
    tracemalloc.start()
    predict(toy(), tmp_path / "large.jpg", tmp_path / "out", device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sides) <= 1024 and peak < 12 * height * width
    with Image.open(tmp_path / "out" / "masks" / "large.png") as mask:
        assert (mask.size, mask.getextrema()) == ((width, height), (2, 2))
