"""Every file of a data set, and which of them may be its images and its labels."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from mbaops.data.class_files import FILE_NAMES, ClassEntry, read_class_file
from mbaops.data.images import IMAGE_SUFFIXES, absolute, is_visible_folder, list_images
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import (
    BY_PRODUCT_WORDS,
    Place,
    Role,
    bare_stem,
    name_within,
    parse_name,
    parse_place,
    portable,
    split_named,
    without_image_ending,
    without_mask_ending,
)
from mbaops.data.layouts.outputs import find_outputs
from mbaops.data.options import DataOptions
from mbaops.errors import InputError

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|citation)((\.\w+)?\.txt|\.(cff|html|pdf|rst))?|thumbs\.db|desktop\.ini"
    r"|.*(\.(md|cache|py|pyc|ipynb|sh)|zone\.identifier)",
    re.IGNORECASE,
)
_BESIDE_ITS_IMAGE = re.compile(r"[_.-](masks?|label|gt|seg)$", re.IGNORECASE)
LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv")
_LIST_FOLDERS = ("splits", "lists", "imagesets")


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """A file, with what its path says about it. Images and labels are paired by `stem`."""

    path: Path
    place: Place
    stem: str
    split: str | None
    role: Role | None

    @property
    def is_image(self) -> bool:
        """Whether it is an image file, be that a picture or a mask."""
        return self.path.suffix.lower() in IMAGE_SUFFIXES

    @property
    def ending(self) -> str:
        return self.stem.removeprefix(without_mask_ending(self.stem)).lower()

    @property
    def bare_stem(self) -> str:
        """What an image and its labels share."""
        return bare_stem(self.stem)

    @property
    def is_by_product(self) -> bool:
        return not BY_PRODUCT_WORDS.isdisjoint((*self.place.words, *self.ending.split("_")))


@dataclass
class Inventory:
    """`images` and `labels` are the files that --images and --masks name, or else all that fit.

    Samples are named from `root`, which lies below any folders that only wrap the set. The
    folders that mbaops has written are not among `files`, and `notes` names them.
    """

    root: Path
    options: DataOptions
    files: dict[Path, Entry]
    images: list[Entry]
    labels: list[Entry]
    notes: list[str] = field(default_factory=list)

    @cached_property
    def folder_names(self) -> set[str]:
        parents = {path.parent for path in self.files}
        return {part for path in parents for part in name_within(self.root, path).split("/")}

    @cached_property
    def image_stems(self) -> set[str]:
        return {entry.stem for entry in self.images}

    def labels_like(self, suffix: str) -> list[Entry]:
        return [entry for entry in self.labels if entry.path.suffix.lower() == suffix]

    def read_classes(self, layout: Layout) -> list[ClassEntry] | None:
        """The classes of --class-file, or else of the class file above the layout's samples."""
        if self.options.class_file:
            return read_class_file(given_path(self.options.class_file))
        named = [path for path in self.files if _is_class_file(path)]
        folders = {path.parent for sample in layout.samples for path in sample.files}
        above = {parent for folder in folders for parent in (folder, *folder.parents)}
        found = sorted(
            (path for path in named if path.parent in above),
            key=lambda p: (p.parent != self.root, len(p.parts), FILE_NAMES.index(p.name.lower())),
        )
        if not found:
            return None
        classes = read_class_file(found[0])
        for copy in (path for path in found if path.name == found[0].name):
            if copy != found[0] and read_class_file(copy) != classes:
                raise InputError(
                    f"{found[0]} and {copy} list different classes; pass one as --class-file"
                )
            layout.sources.add(copy)
        return classes


def given_path(text: str | os.PathLike[str]) -> Path:
    return absolute(Path(text).expanduser())


def take_inventory(data: Path | None, options: DataOptions) -> Inventory:
    """Without `data`, the set is what the options name, and the lists and class files beside it."""
    flags = {"image": options.images, "mask": options.masks}
    patterns = {role: given_path(text) for role, text in flags.items() if text}
    chosen = {role: _matches(pattern) for role, pattern in patterns.items()}
    asked = [_fixed_part(pattern) for pattern in patterns.values()]
    root, paths = (data, _files_in(data)) if data else _surroundings(asked)
    paths = list(dict.fromkeys([*paths, *(path for found in chosen.values() for path in found)]))
    written: set[Path] = set()
    notes = []
    for folder, kind in find_outputs(paths, [root, *asked]).items():
        if own := set(_files_in(folder)) - written:
            notes.append(f"left out, as they belong to {kind}: {len(own):,} files in {folder}")
            written |= own
    paths = [path for path in paths if path not in written]
    chosen = {
        role: {p: found[p] for p in found if p not in written} for role, found in chosen.items()
    }
    root = _unwrapped(data, written) if data else root

    ways = {path: _way(root, path) for path in paths}
    folders = {folder for way in ways.values() for folder in way[:-1]}
    has_splits = len({parse_name(folder).split for folder in folders} - {None}) > 1

    def entry(path: Path, way: tuple[str, ...]) -> Entry:
        real, place = (parse_place(w[:-1], has_splits) for w in (ways[path], way))
        return Entry(path, place, way[-1], real.split, place.role)

    files = {path: entry(path, way) for path, way in ways.items()}
    files |= {changed.path: changed for changed in _side_by_side(files.values())}
    if chosen.get("image", {}).keys() == chosen.get("mask", {}).keys():
        named = [files[path] for path in chosen.get("image", files)]
        images = [entry for entry in named if entry.is_image and entry.role != "mask"]
        return Inventory(root, options, files, images, list(filter(_may_label, named)), notes)

    # Where one flag names a part of what the other names, the narrower one counts.
    roles: dict[Path, str] = {}
    photos = set() if options.images else _photos_among(chosen.get("mask", {}).keys(), files)
    for role in sorted(chosen, key=lambda role: -len(chosen[role])):
        for path, way in chosen[role].items():
            if files[path].is_image if role == "image" else path not in photos:
                files[path] = replace(entry(path, way), role="mask" if role == "mask" else "image")
                roles[path] = role
    images, labels = [], []
    for path, file in files.items():
        if roles.get(path) == "image" or not (options.images or file.role == "mask"):
            images += [file] * file.is_image
        if roles.get(path) == "mask" or (not options.masks and _may_label(file)):
            labels.append(file)
    return Inventory(root, options, files, images, labels, notes)


def _photos_among(named: Set[Path], files: dict[Path, Entry]) -> set[Path]:
    """--masks may name the folder in which annotations lie beside the images."""
    elsewhere = {
        entry.stem for path, entry in files.items() if entry.is_image and path not in named
    }
    only_here = {files[path].stem for path in named if not files[path].is_image} - elsewhere
    images = (files[path] for path in named if files[path].is_image)
    return {entry.path for entry in images if entry.role == "image" or entry.stem in only_here}


def _may_label(entry: Entry) -> bool:
    return entry.role == "mask" or not entry.is_image


def _files_in(folder: Path) -> list[Path]:
    return [p for p in list_images(folder, True, suffixes=None) if not _NOT_DATA.fullmatch(p.name)]


def _is_class_file(path: Path) -> bool:
    """Other tools than nnU-Net have a dataset.json too."""
    name = path.name.lower()
    return name in FILE_NAMES and (name != "dataset.json" or (path.parent / "labelsTr").is_dir())


def _unwrapped(folder: Path, written: set[Path]) -> Path:
    """Archives unpack into a folder of their own, such as VOCdevkit/VOC2012.

    A run that was `written` beside that folder must not change the names of the samples.
    """
    holders = {parent for path in written for parent in path.parents}
    for _ in range(3):
        inner = list(filter(is_visible_folder, folder.iterdir()))
        inner = [f for f in inner if f not in holders or not written.issuperset(_files_in(f))]
        if len(inner) != 1 or split_named(inner[0].name):
            break
        if _holds_data(folder, inner[0]):
            break
        folder = inner[0]
    return folder


def _holds_data(folder: Path, inner: Path) -> bool:
    """Whether a folder's own images are data, and not pictures about the set in `inner`."""
    stems = [bare_stem(path.stem) for path in list_images(folder, suffixes=None)]
    is_set = sum(map(is_visible_folder, inner.iterdir())) > 1 and not parse_name(inner.name).role
    return len(list_images(folder)) > 1 and (len(set(stems)) < len(stems) or not is_set)


def _way(root: Path, path: Path) -> tuple[str, ...]:
    """The folders from `root` to a file, and its stem."""
    name = name_within(root, path)
    *folders, _ = [""] if name.startswith("/") or name[1:3] == ":/" else name.split("/")
    return (*folders, portable(path.stem))


def _fixed_part(pattern: Path) -> Path:
    """The folder in which the matches of a pattern lie."""
    if pattern.exists():
        return pattern if pattern.is_dir() else pattern.parent
    return next(parent for parent in pattern.parents if "*" not in str(parent))


def _matches(pattern: Path) -> dict[Path, tuple[str, ...]]:
    """The files that a flag names, each with the parts of its path that the flag leaves open."""
    if pattern.is_file():
        return {pattern: (pattern.stem,)}
    if not pattern.exists() and "*" not in str(pattern):
        raise InputError(f"{pattern} does not exist")
    text = re.escape(pattern.as_posix())
    if not pattern.exists():
        text = text.replace(r"\*\*/", "(?:(.*)/)?").replace(r"\*", "([^/]*)")
    form, base, found = re.compile(text + "(?:/(.*))?"), _fixed_part(pattern), {}
    for path in _files_in(base) if base.is_dir() else []:
        if match := form.fullmatch(path.as_posix()):
            *folders, name = portable("/".join(filter(None, match.groups()))).split("/")
            found[path] = (*folders, name.removesuffix(path.suffix))
    if not found:
        raise InputError(f"there are no files in {pattern}")
    return found


def _surroundings(folders: list[Path]) -> tuple[Path, list[Path]]:
    """The root of a set that lies in `folders`, and the lists and class files there."""
    near = [{folder, *folder.parents[:2]} for folder in folders]
    root = max(set.intersection(*near), key=lambda path: len(path.parts), default=None)
    if root is None:
        return folders[0].parent, []
    paths = [
        path
        for path in list_images(root, suffixes=None)
        if _is_class_file(path)
        or (path.suffix.lower() in LIST_SUFFIXES and not _NOT_DATA.fullmatch(path.name))
    ]
    lists = [path for path in sorted(root.iterdir()) if path.name.lower() in _LIST_FOLDERS]
    return root, paths + [path for folder in lists if folder.is_dir() for path in _files_in(folder)]


def _side_by_side(entries: Iterable[Entry]) -> Iterable[Entry]:
    """The files of the folders in which x.jpg lies beside x_mask.png, with those roles."""
    by_folder = defaultdict(list)
    for entry in entries:
        if entry.is_image:
            by_folder[entry.place.folders].append(entry)
    for files in by_folder.values():
        masks = {entry for entry in files if _BESIDE_ITS_IMAGE.search(entry.stem)}
        stems = {without_image_ending(entry.stem) for entry in files if entry not in masks}
        wanted = (without_image_ending(without_mask_ending(mask.stem)) for mask in masks)
        if not stems.isdisjoint(wanted):
            for entry in files:
                own: Role | None = "image" if entry.role else None
                yield replace(entry, role="mask" if entry in masks else own)
