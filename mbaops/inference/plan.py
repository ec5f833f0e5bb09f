"""Which files `predict` reads, and the name under which each one's results are written."""

import os
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mbaops.data.geotiff import Georeference, read_georeference
from mbaops.data.images import IMAGE_SUFFIXES, absolute, list_images
from mbaops.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
    | {".3gp", ".flv", ".m2ts", ".ogv"}
)

_RESULT_FOLDERS = ("masks", "overlays", "probabilities")
# File systems allow 255 bytes, of which a result's suffix takes four.
_LONGEST_NAME = 251


@dataclass(frozen=True)
class Source:
    """An input file. `name` is the relative path of its results, without their suffix."""

    path: Path
    name: str
    georeference: Georeference | None = None

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(inputs: Sequence[str | os.PathLike[str]], out: Path) -> list[Source]:
    """Every file among `inputs`, and every image and video below the folders among them, once.

    Results are named after the file's stem, below its subfolders. Files that would share a name
    keep their suffix, and as many parent folders as tell them apart.
    """
    results = {Path(os.path.realpath(out / name)) for name in _RESULT_FOLDERS}
    found: dict[Path, Source] = {}
    for given in map(Path, inputs):
        root, paths = given.parent, [given]
        if given.is_dir():
            root, paths = given, list_images(given, True, IMAGE_SUFFIXES | VIDEO_SUFFIXES, results)
            if not paths:
                raise InputError(f"{given} holds no images or videos")
        for path in paths:
            stem = path.stem if path.stem.strip(".") else path.name
            name = path.relative_to(root).with_name(stem).as_posix()
            found.setdefault(absolute(path), Source(path, name))
    if not found:
        raise InputError("give at least one image, video or folder")
    for path in found:
        if not results.isdisjoint(Path(os.path.realpath(path)).parents):
            raise InputError(f"the input {path} lies among the results; choose another --out")
    return list(map(_georeferenced, _with_distinct_names(list(found.values()))))


def shortened(name: str) -> str:
    """A relative path whose last part can take a suffix. A checksum replaces what does not fit."""
    folder, slash, last = name.rpartition("/")
    if len(os.fsencode(last)) <= _LONGEST_NAME:
        return name
    checksum = f"~{zlib.crc32(os.fsencode(last)):08x}"
    while len(os.fsencode(last + checksum)) > _LONGEST_NAME:
        last = last[:-1]
    return folder + slash + last + checksum


def _georeferenced(source: Source) -> Source:
    """A file that cannot be read is reported when its turn comes."""
    if source.path.is_file() and not source.is_video:
        with suppress(InputError, OSError):
            return replace(source, georeference=read_georeference(source.path))
    return source


def _with_distinct_names(sources: list[Source]) -> list[Source]:
    renamed = {}
    for rivals in _name_clashes(sources):
        paths = [absolute(source.path) for source in rivals]
        common = os.path.commonpath([path.parent for path in paths])
        same_folder = all(path.parent == paths[0].parent for path in paths)
        for source, path in zip(rivals, paths, strict=True):
            name = source.name + path.suffix if same_folder else path.relative_to(common).as_posix()
            renamed[source] = Source(source.path, name)
    # A video's frames go into a folder of its name, which a folder of images may also have.
    folders = {str(folder).casefold() for source in sources for folder in Path(source.name).parents}
    for source in sources:
        if source.is_video and str(Path(source.name)).casefold() in folders:
            renamed.setdefault(source, Source(source.path, source.name + source.path.suffix))
    sources = [Source(one.path, shortened(renamed.get(one, one).name)) for one in sources]
    for first, second, *_ in _name_clashes(sources):
        raise InputError(f"{first.path} and {second.path} would share their results; rename one")
    return sources


def _name_clashes(sources: list[Source]) -> list[list[Source]]:
    """Case is ignored, as many file systems ignore it."""
    by_name = defaultdict(list)
    for source in sources:
        by_name[source.name.casefold()].append(source)
    return [rivals for rivals in by_name.values() if len(rivals) > 1]
