import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mbaops.errors import InputError
from mbaops.inference import predict
from mbaops.inference.video import VideoReader
from mbaops.models import Preprocessing

FORMATS = {
    "mp4": ("mpeg4", {"movflags": "faststart"}),
    "fragments.mp4": ("mpeg4", {"movflags": "frag_keyframe+empty_moov"}),
    "avi": ("mjpeg", {}),
    "mkv": ("mpeg4", {}),
    "live.mkv": ("mpeg4", {"live": "1"}),
    "wmv": ("wmv2", {}),
    "flv": ("flv", {}),
    "ogv": ("libvpx", {}),
    "m2ts": ("mpeg2video", {}),
}


def picture(index):
    """All of class index % 3, with noise that gives each frame some bytes."""
    noise = np.random.default_rng(index).integers(0, 60, (32, 48, 3))
    return (noise + np.eye(3)[index % 3] * 190).astype(np.uint8)


def write_clip(path, ticks=range(12), rate=10, kind="mp4", sound=0, prepare=None):
    """Frame i is shown at ticks[i] / rate. `sound` is in seconds."""
    codec, options = FORMATS[kind]
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, Fraction(rate), width=48, height=32, gop_size=6)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        if prepare:
            prepare(stream)
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(picture(index), format="rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            silence = np.zeros((1, 8000 * sound), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate = 8000
            container.mux(audio.encode(samples) + audio.encode(None))
    return path


def read_clip(path, **options):
    with VideoReader(path, **options) as video:
        return list(iter(video.read, None)), video.damage


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_pyav_is_imported_only_for_a_video():
    script = "import sys, mbaops.inference; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["clip", os.fsdecode(b"caf\xe9"), "pipe:%03d", "v" * 251])
def test_a_video_gives_a_mask_a_frame_and_an_overlay(toy, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    predict(toy(), write_clip(f"{name}.avi", range(15), kind="avi"), name)
    report = predict(toy(), write_clip(f"{name}.avi", kind="avi"), name, overwrite=True)
    assert (report.frames, report.failures) == (12, [])
    paths = sorted((tmp_path / name / "masks" / name).iterdir())
    assert [np.unique(Image.open(path)).tolist() for path in paths] == [[0], [1], [2]] * 4
    frames, _ = read_clip(tmp_path / name / "overlays" / f"{name}.mp4")
    assert [frame.time * 10 for frame in frames] == list(range(12))
    assert frames[0].pixels.mean((0, 1)).argmax() == 0


@pytest.mark.parametrize(
    ("kind", "ticks", "rate", "sound"),
    [
        ("mp4", range(-5, 7), 10, 0),  # trimmed: the file holds five frames that it does not show
        ("mp4", [0, 1, 2, 30, 31, 90], 30, 0),
        ("mkv", [0, 1, 2, 30, 31, 90], 30, 0),
        ("avi", [0, 1, 2, 30, 31, 90], 30, 0),
        ("mkv", range(12), 10, 5),
        ("avi", range(12), "119.873", 0),
    ],
)
def test_a_whole_video_passes_and_keeps_its_times(toy, tmp_path, kind, ticks, rate, sound):
    report = predict(toy(), write_clip(tmp_path / f"a.{kind}", ticks, rate, kind, sound), tmp_path)
    times = [float(tick / Fraction(rate)) for tick in ticks if tick >= 0]
    assert (report.frames, report.failures) == (len(times), [])
    frames, _ = read_clip(tmp_path / "overlays/a.mp4")
    assert [float(frame.time) for frame in frames] == pytest.approx(times, abs=1e-3)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_anywhere_is_noticed(tmp_path, kind):
    clip = write_clip(tmp_path / f"a.{kind}", range(40), kind=kind)
    frames, damage = read_clip(clip)
    assert (len(frames), damage) == (40, None)
    with av.open(clip) as container:
        last = [packet.pos for packet in container.demux() if packet.size][-1]
    whole = clip.read_bytes()
    for size in (len(whole) * 2 // 3, last + 30):
        clip.write_bytes(whole[:size])
        assert read_clip(clip)[1], size


def test_a_cut_video_keeps_its_first_frames_but_replaces_nothing(toy, tmp_path):
    clip, old, new = write_clip(tmp_path / "a.mp4", range(40)), tmp_path / "old", tmp_path / "new"
    predict(toy(), clip, old)
    before = contents(old)
    with av.open(clip) as container:
        end = [packet.pos for packet in container.demux()][39]
    clip.write_bytes(clip.read_bytes()[:end])
    assert "cut short; only 39 frames" in predict(toy(), clip, new).failures[0]
    assert len(read_clip(new / "overlays/a.mp4")[0]) == len(contents(new / "masks/a")) == 39
    assert "earlier results stay" in predict(toy(), clip, old, overwrite=True).failures[0]
    assert contents(old) == before


def test_a_full_disk_keeps_the_old_video_and_masks(toy, tmp_path, file_size_limit):
    clip, out = write_clip(tmp_path / "a.mp4", range(30)), tmp_path / "out"
    predict(toy(), clip, out)
    before, size = contents(out), (out / "overlays/a.mp4").stat().st_size
    for limit in (100, size // 2, size - 1):
        for folder in (out, tmp_path / f"new{limit}"):
            with file_size_limit(limit), pytest.raises(InputError, match="too large"):
                predict(toy(), clip, folder, overwrite=True)
        assert contents(out) == before
        assert not [*folder.glob("masks/*"), *folder.glob("overlays/*")]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_frames_are_turned_as_a_player_turns_them(tmp_path, degrees, mirrored):
    stored = read_clip(write_clip(tmp_path / "a.mp4", [0, 1]))[0][1].pixels
    turn = lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)  # noqa: E731
    shown = read_clip(write_clip(tmp_path / "b.mp4", [0, 1], prepare=turn))[0][1].pixels
    expected = np.rot90(stored, degrees // 90)
    np.testing.assert_array_equal(shown, expected[:, ::-1] if mirrored else expected)


def write_frame(path, frame, codec, **settings):
    with av.open(path, "w") as container:
        size = {"width": frame.width, "height": frame.height, "pix_fmt": frame.format.name}
        stream = container.add_stream(codec, **size, **settings)
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def test_deep_video_keeps_its_levels(tmp_path):
    levels = np.array([[0, 1, 2000, 4095]] * 4, np.uint16)
    frame = av.VideoFrame.from_ndarray(levels, format="gray12le")
    (frame,), _ = read_clip(
        write_frame(tmp_path / "a.mkv", frame, "ffv1"),
        preprocessing=Preprocessing(value_range=(0, 4095)),
    )
    np.testing.assert_allclose(frame.pixels[..., 0] / 255 * 4095, levels, atol=0.01)


def test_colours_follow_the_files_own_matrix(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), (30, 200, 60), np.uint8), "rgb24")
    frame = frame.reformat(format="yuv444p", dst_colorspace="ITU709")
    (frame,), _ = read_clip(write_frame(tmp_path / "a.mkv", frame, "ffv1", colorspace=1))
    np.testing.assert_allclose(frame.pixels[0, 0], (30, 200, 60), atol=2)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (21, 33), (2, 9000)])
def test_an_overlay_has_any_size(toy, tmp_path, height, width):
    frame = av.VideoFrame.from_ndarray(np.zeros((height, width, 3), np.uint8), "rgb24")
    assert not predict(toy(), write_frame(tmp_path / "a.avi", frame, "png"), tmp_path).failures
    assert Image.open(tmp_path / "masks/a/000000.png").size == (width, height)
    (frame,), _ = read_clip(tmp_path / "overlays/a.mp4")
    assert frame.pixels.shape[1] == min(width, 8190)


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    clip = write_clip(tmp_path / "a.avi", kind="avi")
    clip.write_bytes(clip.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert len(read_clip(clip)[0]) == 12


def test_a_playlist_opens_no_other_file(tmp_path):
    write_clip(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="cannot be read as a video"):
        VideoReader(tmp_path / "a.mp4")
