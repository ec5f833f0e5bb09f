import csv
import json
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from mbaops.errors import InputError
from mbaops.inference import predict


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


def write_clip(path, frames=12):
    """Frame i is all of class i % 3."""
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (48, 32))
    for index in range(frames):
        video.write(np.full((32, 48, 3), np.eye(3)[2 - index % 3] * 255, np.uint8))
    video.release()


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


def test_a_failed_write_stops_the_run(toy, write, tmp_path, monkeypatch):
    write("a.png")

    def fill_up(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", fill_up)
    with pytest.raises(InputError, match=r"cannot write.*No space"):
        predict(toy(), tmp_path / "a.png", tmp_path / "out")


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


def test_a_video_gives_a_mask_a_frame_and_an_overlay_video(toy, tmp_path):
    write_clip(tmp_path / "clip.avi", frames=15)
    predict(toy(), tmp_path / "clip.avi", tmp_path / "out")
    write_clip(tmp_path / "clip.avi", frames=12)
    report = predict(toy(), tmp_path / "clip.avi", tmp_path / "out", overwrite=True)
    assert (report.frames, report.failures) == (12, [])
    masks = [pixels(path) for path in sorted((tmp_path / "out/masks/clip").iterdir())]
    assert [np.unique(mask).tolist() for mask in masks] == [[0], [1], [2]] * 4
    video = cv2.VideoCapture(str(tmp_path / "out/overlays/clip.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (12, 10)
    assert video.read()[1].mean((0, 1)).argmax() == 2  # red, in OpenCV's order


def test_a_truncated_video_is_reported(toy, tmp_path):
    clip = tmp_path / "clip.avi"
    write_clip(clip, frames=60)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    report = predict(toy(), clip, tmp_path / "out")
    assert 0 < report.frames < 60
    assert f"only {report.frames} of its 60 frames" in report.failures[0]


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
