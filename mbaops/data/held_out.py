"""How a model recognises the images that its training held out, without giving them away.

It keeps a hash of each one's name, and for a few a hash of what they show, which survives
recompression and resizing. The latter tells them from images of the same names in another set.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mbaops.data.layouts.names import portable, without_image_suffix
from mbaops.data.pixels import real_bands
from mbaops.data.samples import Sample
from mbaops.errors import InputError

_LOOKS_KEPT = 8
_SIDE, _BITS = 16, 64
# Unrelated pictures differ in half of the bits, and recompressed ones in two or three.
_MOST_CHANGED_BITS = 10


def describe(samples: list[Sample]) -> dict[str, Any]:
    """The part of a model's record that `find` reads."""
    by_hash = {_hash(without_image_suffix(sample.name)): sample for sample in samples}
    hashes = sorted(by_hash)
    looks = {key: f"{_look(by_hash[key]):016x}" for key in hashes[:_LOOKS_KEPT]}
    return {"held_out": hashes, "looks": looks}


def find(record: dict[str, Any], samples: list[Sample]) -> list[Sample]:
    """Those of `samples` that were held out; none if they are another data set."""
    hashes = set(record.get("held_out", ()))
    if not hashes:
        return []
    if "looks" not in record:
        return [sample for sample in samples if _first_format(sample) in hashes]
    # The set may be named from another root than in training.
    found = {s: key for s in samples if (key := _hash(without_image_suffix(s.name))) in hashes}
    found = found or {s: key for s in samples for key in map(_hash, _tails(s)) if key in hashes}
    changes = []
    for sample, key in found.items():
        with suppress(InputError, KeyError):
            changes.append((int(record["looks"][key], 16) ^ _look(sample)).bit_count())
    return [] if changes and np.median(changes) > _MOST_CHANGED_BITS else list(found)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _tails(sample: Sample) -> list[str]:
    path = portable(sample.image.as_posix()) if isinstance(sample.image, Path) else sample.name
    parts = without_image_suffix(path).split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _first_format(sample: Sample) -> str:
    """Models without `looks` told data sets apart by the sizes of their files."""
    is_file = isinstance(sample.image, Path)
    with suppress(OSError):
        size = sample.image.stat().st_size if is_file else sample.image.nbytes  # type: ignore[union-attr]
        return _hash(f"{size}/{sample.name}")
    return ""


def _look(sample: Sample) -> int:
    """On which side of each of some fixed, arbitrary planes a grey thumbnail lies."""
    bands, gaps = real_bands(sample.read_image(), None)
    bands = bands if gaps is None else np.where(gaps, 0, bands)
    grey = bands[..., :3].mean(axis=2, dtype=np.float32)
    thumbnail = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel()
    noise = np.frombuffer(hashlib.shake_128(b"planes").digest(_BITS * _SIDE**2), np.int8)
    sides = noise.reshape(_BITS, -1) @ (thumbnail - thumbnail.mean()) > 0
    return int.from_bytes(np.packbits(sides).tobytes(), "big")
