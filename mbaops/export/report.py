"""What an export wrote, and how the file compares with float32."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Measurement:
    """A file's mIoU (a classifier's accuracy), its time for one image, and its size in bytes."""

    score: float
    seconds: float
    size: int


@dataclass(frozen=True)
class Int8Layers:
    """How many layers are in int8, and how many stay in float32 for speed and for accuracy."""

    quantized: int
    slow: int
    sensitive: int

    def __str__(self) -> str:
        return (
            f"{self.quantized} layers are in int8. In float32 stay {self.slow} that would gain no "
            f"time, and {self.sensitive} that would cost too much accuracy."
        )


@dataclass(frozen=True)
class ExportReport:
    """`size` is None where height and width are dynamic; `reason` says why it had to be fixed.

    `error` is that of the float32 model. With data, `measurements` has an entry for "float32",
    and one for "float16" or "int8" if the file is that, taken on the images that `scored` names.
    """

    path: Path
    outputs: tuple[str, str]
    size: tuple[int, int] | None
    error: float
    reason: str | None = None
    value_range: tuple[Any, ...] | None = None
    in_channels: int = 3
    precision: str = "float32"
    layers: Int8Layers | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    scored: str = ""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        height, width = self.size or ("height", "width")
        sizes = "Height and width are dynamic."
        if self.size is not None:
            sizes = f"The size is fixed at height {height} and width {width}."
        if self.reason is not None:
            sizes += f" Choose another with --size. No dynamic size was possible: {self.reason}"
        values = "RGB " * (self.in_channels == 3) + "uint8"
        if self.value_range is not None:
            ranges = ", ".join(f"{a:g} to {b:g}" for a, b in np.reshape(self.value_range, (-1, 2)))
            values = values.replace("uint8", f"float32 as stored, from {ranges}")
        is_plain = self.precision == "float32"
        lines = [
            f"Wrote {self.path}" + f" in {self.precision}" * (not is_plain),
            f"Input: image, {values} (batch, {height}, {width}, {self.in_channels}). "
            f"Outputs: {' and '.join(self.outputs)}.",
            sizes,
            "In float32, " * (not is_plain)
            + f"ONNX Runtime agrees with PyTorch to a relative error of {self.error:.1e}.",
        ]
        lines += [str(self.layers)] if self.layers else []
        if self.measurements:
            lines += self._comparison()
        elif not is_plain:
            lines.append("Pass --data to see the score and the time before and after.")
        return "\n".join(lines)

    def _comparison(self) -> list[str]:
        score = "accuracy" if "probabilities" in self.outputs else "mIoU"
        lines = [f"On {self.scored}, in ONNX Runtime on this machine's CPU:"]
        lines += [
            f"  {name:<7}  {score} {found.score:.2%}  {found.seconds * 1e3:7.1f} ms an image  "
            f"{found.size / 1e6:6.2f} MB"
            for name, found in self.measurements.items()
        ]
        if self.measurements[self.precision].seconds > self.measurements["float32"].seconds:
            lines.append(f"Here {self.precision} is slower than float32.")
        return lines
