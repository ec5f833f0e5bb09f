"""Reading and writing video with PyAV, a frame at a time. Import this only when one appears."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from mbaops.atomic import atomic_write
from mbaops.data.images import MAX_PIXELS
from mbaops.data.pixels import read_pixels
from mbaops.data.rasters import naming
from mbaops.errors import InputError
from mbaops.inference.containers import is_cut_short
from mbaops.models.config import Preprocessing

_PYAV = int(av.__version__.partition(".")[0])
# A playlist under a video's name would have FFmpeg open other files or URLs.
_FORMATS = "asf,avi,flv,gif,h264,hevc,ivf,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,ogg"
# A recording of a broadcast may begin in the middle of a picture.
_BROADCAST_FORMATS = ("mpeg", "mpegts")
# Older versions refuse a file whose title is not UTF-8.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV < 19 else {}
_DEFAULT_RATE = Fraction(25)
# The limits of MPEG-4 Part 2, which every build of FFmpeg can encode.
_LARGEST_SIDE, _MOST_TICKS_A_SECOND, _LONGEST_PAUSE = 8190, 65_535, 3600


@dataclass(frozen=True)
class Frame:
    """Upright RGB pixels, a pixel's width over its height, and times in seconds."""

    pixels: np.ndarray
    aspect: Fraction
    time: Fraction
    duration: Fraction


class VideoReader:
    """The frames of a local file. After the last, `damage` says why others are missing, if any."""

    def __init__(self, path: Path, preprocessing: Preprocessing | None = None) -> None:
        self.path, self._preprocessing = path, preprocessing or Preprocessing()
        self.damage: str | None = None
        options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
        try:
            self._container = av.open(_url(path), options=options, **_ANY_METADATA)
        except av.FFmpegError as error:
            raise InputError(f"{path}: cannot be read as a video ({error.strerror})") from error
        self._stream: Any = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self._container.close()
            raise InputError(f"{path}: holds no video that can be decoded")
        self._stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        self._stream.codec_context.thread_type = "AUTO"
        self.rate = _fraction(self._stream.guessed_rate, _DEFAULT_RATE)
        self.tick = _fraction(self._stream.time_base, 1 / self.rate)
        #: For a progress bar only: some formats give none, and a trimmed MP4 gives too many.
        self.length: int | None = self._stream.frames or None
        self._frames = self._upright_frames()

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def read(self) -> Frame | None:
        """The next frame, or None after the last."""
        return next(self._frames, None)

    def _upright_frames(self) -> Iterator[Frame]:
        last = None
        for frame in self._decoded():
            stamp = None if frame.pts is None else frame.pts * self.tick
            duration = frame.duration * self.tick or 1 / self.rate
            if last is None:
                matrix, start = _display_matrix(frame), stamp or 0
                aspect = _fraction(self._stream.sample_aspect_ratio, Fraction(1))
                aspect, time = 1 / aspect if _transposes(matrix) else aspect, Fraction(0)
            elif stamp is None or not 0 < stamp - start - last.time < _LONGEST_PAUSE:
                time = last.time + last.duration
            else:
                time = stamp - start
            last = Frame(_upright(self._pixels(frame), matrix), aspect, time, duration)
            yield last

    def _decoded(self) -> Iterator[Any]:
        """Stops at a frame that is lost, since those after it would get the wrong numbers."""
        kind = self._container.format.name
        is_settling = kind in _BROADCAST_FORMATS
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt and not is_settling:
                    self.damage = "is damaged"
                    break
                with suppress(*[av.InvalidDataError] * is_settling):
                    for frame in packet.decode():
                        if frame.is_corrupt and not is_settling:
                            self.damage = "is damaged"
                        is_settling = False
                        yield frame
        except av.FFmpegError as error:
            self.damage = f"is damaged ({error.strerror})"
        if is_cut_short(self.path, kind):
            self.damage = "is cut short"

    def _pixels(self, frame: Any) -> np.ndarray:
        """Deep grey and RGB video holds measurements, which are scaled as images are."""
        bits, is_grey = frame.format.components[0].bits, len(frame.format.components) == 1
        preprocessing = self._preprocessing
        if 8 < bits <= 16 and (is_grey or frame.format.is_rgb):
            stored = frame.to_ndarray(format="gray16le" if is_grey else "rgb48le") >> (16 - bits)
            value_range = preprocessing.value_range or (0, 2**bits - 1)
            preprocessing = replace(preprocessing, value_range=value_range)
        else:
            stored = frame.to_ndarray(format="rgb24")
        with naming(self.path):
            return read_pixels(stored, preprocessing).values


class VideoWriter:
    """Encodes pictures as MPEG-4 at the size of the first, each at the time of its frame."""

    def __init__(self, container: Any, source: VideoReader) -> None:
        self._container = container
        self._stream = container.add_stream("mpeg4", source.rate.limit_denominator(1001))
        tick = source.tick if source.tick.denominator <= _MOST_TICKS_A_SECOND else None
        self._stream.codec_context.time_base = self._tick = tick or Fraction(1, 60_000)
        self._stream.codec_context.options = {"qmin": "3", "qmax": "3"}
        self._last = -1

    def write(self, picture: np.ndarray, frame: Frame) -> None:
        if self._last < 0:
            shrink = min(1, _LARGEST_SIDE / max(picture.shape))
            height, width = (max(1, int(side * shrink)) for side in picture.shape[:2])
            self._stream.codec_context.height, self._stream.codec_context.width = height, width
            self._stream.codec_context.sample_aspect_ratio = frame.aspect
        encoded = av.VideoFrame.from_ndarray(picture, format="rgb24")
        encoded.pts = self._last = max(round(frame.time / self._tick), self._last + 1)
        encoded.time_base = self._tick
        for packet in self._stream.encode(encoded):
            packet.duration = max(1, round(frame.duration / self._tick))
            self._container.mux(packet)

    def finish(self) -> None:
        self._container.mux(self._stream.encode(None))
        self._container.close()


@contextmanager
def write_video(path: Path, source: VideoReader) -> Iterator[VideoWriter]:
    """A writer whose file appears at `path` once it is complete. Failures raise OSError."""
    with atomic_write(path, durable=False) as draft:
        try:
            with ExitStack() as stack:
                container = av.open(_url(draft), "w", format="mp4")
                stack.callback(_close_quietly, container)
                writer = VideoWriter(container, source)
                yield writer
                writer.finish()
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error


def _close_quietly(container: Any) -> None:
    """After an error, closing fails too, and would hide it."""
    with suppress(av.FFmpegError):
        container.close()


def _fraction(ratio: Any, default: Fraction) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else default


def _url(path: Path) -> str:
    """With this prefix, FFmpeg takes no colon in a name for the end of a protocol."""
    return f"file:{path}"


def _display_matrix(frame: Any) -> list[int]:
    """(a, b, c, d), such that a player shows the pixel (x, y) at (ax + cy, bx + dy)."""
    found = frame.side_data.get("DISPLAYMATRIX")
    return np.frombuffer(found, np.int32)[[0, 1, 3, 4]].tolist() if found else [1, 0, 0, 1]


def _transposes(matrix: list[int]) -> bool:
    return abs(matrix[1]) > abs(matrix[0])


def _upright(pixels: np.ndarray, matrix: list[int]) -> np.ndarray:
    a, b, c, d = matrix
    pixels, right, down = (pixels.swapaxes(0, 1), c, b) if _transposes(matrix) else (pixels, a, d)
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if right < 0 else 1])
