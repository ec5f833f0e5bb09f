"""Reading and writing video, a frame at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from mbaops.atomic import atomic_write
from mbaops.errors import InputError

# Some containers only estimate their length, so a slightly shorter video is not called damaged.
_LENGTH_TOLERANCE = 0.05
_DEFAULT_RATE = 25.0


class VideoReader:
    """The upright RGB frames of a video file. Use it as a context manager."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # An absolute path cannot be taken for a URL or a device.
        self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            reason = "cannot be read as a video" if path.exists() else "no such file"
            raise InputError(f"{path}: {reason}")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else _DEFAULT_RATE
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self.frames_read = 0

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def read(self) -> np.ndarray | None:
        """The next frame, or None after the last."""
        found, frame = self._capture.read()
        if not found:
            return None
        self.frames_read += 1
        return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)

    def check_complete(self) -> None:
        """Raises if reading ended well before the length that the file declares."""
        if self.frames_read < self.length * (1 - _LENGTH_TOLERANCE) - 1:
            raise InputError(
                f"{self.path}: only {self.frames_read} of its {self.length} frames could be read"
            )


class VideoWriter:
    """Encodes RGB frames as MPEG-4, at the size of the first."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate = path, rate
        self._encoder: cv2.VideoWriter | None = None

    def write(self, frame: np.ndarray) -> None:
        # The codec needs even sides, and would otherwise drop the last row or column.
        frame = cv2.copyMakeBorder(
            frame, 0, frame.shape[0] % 2, 0, frame.shape[1] % 2, cv2.BORDER_REPLICATE
        )
        if self._encoder is None:
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (frame.shape[1], frame.shape[0])
            self._encoder = cv2.VideoWriter(str(self._path.absolute()), codec, self._rate, size)
        if not self._encoder.isOpened():
            raise OSError(f"cannot write a video of {frame.shape[1]}x{frame.shape[0]} pixels")
        self._encoder.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.release()


@contextmanager
def write_video(path: Path, rate: float) -> Iterator[VideoWriter]:
    """A writer whose file appears at `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, durable=False) as draft:
        writer = VideoWriter(draft, rate)
        try:
            yield writer
        finally:
            writer.close()
