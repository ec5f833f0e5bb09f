"""Matching images to masks by name, and picking them by list files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from mbaops.data.annotations import Annotation, MaskFile, Unusable
from mbaops.data.images import IMAGE_SUFFIXES, is_visible_folder, list_images
from mbaops.data.layouts.layout import split_named
from mbaops.data.samples import Sample
from mbaops.data.tables import read_text

MASK_ENDING = re.compile(r"[_.-](masks?|labels?|gt|seg|segmentation|l|p)$", re.IGNORECASE)
_HEADING = re.compile(r'(image|img|file)?[ _]?(s|name|id|path|stem)?s?("?[\t,;]|$)', re.IGNORECASE)
_BLANK_HEADING = re.compile(r'("")?[\t,;]+[^\t,;]')
_ROW_NUMBER = re.compile(r'"?\d+"?[\t,;] *"?')
# What may end the name at the start of an entry, from the surest sign to the least sure.
_ENDS_OF_NAME = ("$", '"', r"[\t,;]", r"[\s,;]")


def subfolders(folder: Path) -> dict[str, Path]:
    """The visible folders in `folder`, by their lower-case names."""
    return {path.name.lower(): path for path in sorted(folder.iterdir()) if is_visible_folder(path)}


def split_folders(folder: Path) -> dict[str, Path]:
    """The folders in `folder` that are named after splits."""
    return {s: path for name, path in subfolders(folder).items() if (s := split_named(name))}


def name_within(root: Path, path: Path) -> str:
    """A path as it identifies a sample, the same on every system."""
    relative = path.relative_to(root) if path.is_relative_to(root) else path
    # Archives from other systems unpack to names that are not UTF-8, which no text file could hold.
    text = os.fsencode(relative.as_posix()).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def without_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in IMAGE_SUFFIXES else name


class FilesByStem:
    """The images below a folder, by their relative path without its suffix."""

    def __init__(self, folder: Path, paths: Iterable[Path] | None = None) -> None:
        self.folder = folder
        self.files: dict[str, list[Path]] = defaultdict(list)
        for path in list_images(folder, recursive=True) if paths is None else paths:
            self.files[without_image_suffix(name_within(folder, path))].append(path)
        self._by_short_stem: dict[str, list[Path]] = defaultdict(list)
        for stem, files in self.files.items():
            self._by_short_stem[without_image_suffix(MASK_ENDING.sub("", stem))] += files

    def masks_for(self, stem: str) -> list[Path]:
        """The files named as the image is, or else with an ending such as `_mask`."""
        plain_stem = re.sub(r"[_-](image|img|sat)$", "", stem)
        by_ending = self._by_short_stem
        return self.files.get(stem) or by_ending.get(stem) or by_ending.get(plain_stem) or []


def annotation_for(stem: str, images: FilesByStem, masks: Sequence[FilesByStem]) -> Annotation:
    """The mask of an image, from the first of `masks` that has one."""
    first, *namesakes = images.files[stem]
    if namesakes:
        return Unusable(first, f"shares its name, and so its mask, with {namesakes[0].name}")
    found = next(filter(None, (folder.masks_for(stem) for folder in masks)), [])
    if not found:
        return Unusable(first, f"has no mask in {masks[0].folder}")
    if len(found) > 1:
        return Unusable(first, f"has two masks, {found[0].name} and {found[1].name}")
    return MaskFile(found[0])


def pair(root: Path, images: FilesByStem, masks: FilesByStem, notes: list[str]) -> list[Sample]:
    """A sample for each image. Masks that are left over go to `notes`."""
    samples = [
        Sample(name_within(root, files[0]), files[0], annotation_for(stem, images, [masks]))
        for stem, files in images.files.items()
    ]
    used = {path for stem in images.files for path in masks.masks_for(stem)}
    unused = [path for files in masks.files.values() for path in files if path not in used]
    if unused:
        notes.append(f"masks without an image are left out: {len(unused)}, such as {unused[0]}")
    return samples


def read_list(path: Path) -> list[str]:
    """The distinct entries of a list file, with forward slashes."""
    lines = [line for line in read_text(path).splitlines() if _entry(line)]
    # pandas and R write a first column of row numbers, under a blank heading.
    if lines[1:] and _BLANK_HEADING.match(lines[0]) and all(map(_ROW_NUMBER.match, lines[1:])):
        lines = [_ROW_NUMBER.sub("", line, count=1) for line in lines[1:]]
    return list(dict.fromkeys(filter(None, map(_entry, lines))))


def listed_samples(
    root: Path, lists: Sequence[Path], images: FilesByStem, masks: Sequence[FilesByStem]
) -> list[Sample]:
    """The samples that list files name by stem, by file name or by path."""
    samples: dict[str, Sample] = {}
    for path in lists:
        for row, entry in enumerate(read_list(path)):
            stem = _stem_of_entry(entry, images)
            if stem is None and row == 0 and _HEADING.match(entry):
                continue
            if stem is None:
                missing = Unusable(path, f"lists {entry!r}, which is not in {images.folder}")
                samples[entry] = Sample(entry, path, missing)
            else:
                image = images.files[stem][0]
                label = annotation_for(stem, images, masks)
                samples[stem] = Sample(name_within(root, image), image, label)
    return list(samples.values())


def _entry(line: str) -> str:
    """Empty for a blank row, a comment, and Excel's line that names the separator."""
    entry = unicodedata.normalize("NFC", line.strip(" \t\xa0,;").strip('"').replace("\\", "/"))
    return "" if entry.startswith(("# ", "sep=")) else entry


def _stem_of_entry(entry: str, images: FilesByStem) -> str | None:
    """An entry may start with folders above the images, and be followed by its mask's path.

    A number before an image's file name is that of the row, even where images have such names.
    """
    texts = [re.split(end, entry)[0] for end in _ENDS_OF_NAME]
    if number := _ROW_NUMBER.match(entry):
        second = re.split(r'["\t,;]', entry[number.end() :])[0]
        texts[1:1] = [second] if second != without_image_suffix(second) else []
    for text in texts:
        parts = PurePosixPath(text).parts
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            for stem in (tail, without_image_suffix(tail)):
                if stem in images.files:
                    return stem
    return None
