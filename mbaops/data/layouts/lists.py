"""Lists of images: which split each is in, and which mask it has."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mbaops.data.annotations import MaskFile, Unusable
from mbaops.data.class_files import FILE_NAMES
from mbaops.data.images import IMAGE_SUFFIXES
from mbaops.data.layouts.inventory import LIST_SUFFIXES, Entry, Inventory, given_path
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.layouts.lookup import Lookup
from mbaops.data.layouts.names import (
    parse_name,
    portable,
    split_named,
    without_image_suffix,
    without_mask_ending,
)
from mbaops.data.samples import Sample
from mbaops.data.tables import read_lines
from mbaops.errors import InputError

_IMAGE_HEADINGS = {"file", "files", "filename", "filenames", "path", "paths", "name", "stem"}
_SPLIT_HEADINGS = {"split", "subset", "fold", "kfold"}
_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_END_OF_NAME = re.compile(rf'({_SUFFIX})"?(\s+|$)', re.IGNORECASE)
_MOST_TITLE_ROWS = 5


@dataclass(frozen=True)
class Row:
    """A list's entry. `split` is its cell in a column of splits; a bare row names only files."""

    sample: Sample
    is_found: bool
    has_mask: bool = False
    split: str = ""
    is_bare: bool = True

    @property
    def fault(self) -> str:
        label = self.sample.label
        return f"{label.path}: {label.reason}" if isinstance(label, Unusable) else ""


class Lists:
    """Reads the list files of a data set against the samples that its layout has found."""

    def __init__(self, layout: Layout, inventory: Inventory, pairs_masks: bool) -> None:
        self.layout, self.inventory, self.pairs_masks = layout, inventory, pairs_masks
        everything = layout.samples + layout.spare
        self._samples = {s.image: s for s in everything if isinstance(s.image, Path)}
        self._rows: dict[Path, list[Row]] = {}

    def follow(self, is_own: bool) -> None:
        """Moves the samples to the splits that lists give. `is_own` also finds the set's lists."""
        options = self.inventory.options
        flags = {"train": options.train_list, "val": options.val_list}
        chosen: dict[Path, str | None] = {given_path(p): split for split, p in flags.items() if p}
        if not chosen and is_own and options.lists:
            chosen = self._own_lists()
        listed: dict[str, dict[str, Sample]] = {}
        labelled: dict[str, Sample] = {}
        for path, split in chosen.items():
            if self.rows(path):
                self.layout.sources.add(path)
            elif any(flags.values()):
                raise InputError(f"{path}: lists no images")
            else:
                self.layout.reasons[path] = "they list no images"
            for row in self.rows(path):
                if row.has_mask:
                    labelled[row.sample.name] = row.sample
                if not split and row.split and not split_named(row.split):
                    raise InputError(
                        f"{path}: the split of {row.sample.name} is {row.split!r}, and not train, "
                        "val or test; correct it, or name lists with --train-list and --val-list"
                    )
                if own := split or split_named(row.split):
                    listed.setdefault(own, {})[row.sample.name] = row.sample
                elif not row.is_found:
                    raise InputError(row.fault)
        if chosen:
            self._rearrange(listed, labelled, any("aug" in path.stem.lower() for path in chosen))

    def candidates(self) -> list[Path]:
        """The files that could be lists, and not class files or the labels of one image."""
        stems = self.inventory.image_stems
        return [
            path
            for path, entry in self.inventory.files.items()
            if path.suffix.lower() in LIST_SUFFIXES
            and path.name.lower() not in FILE_NAMES
            and path not in self.layout.sources
            and (entry.stem not in stems or (_is_surely_a_list(entry) and entry.role != "mask"))
        ]

    def rows(self, path: Path) -> list[Row]:
        if path not in self._rows:
            lines = [line for line in read_lines(path) if not line.startswith(("# ", "sep="))]
            delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
            table = [self._cells(line, delimiter) for line in lines]
            top = [i for i, cells in enumerate(table[:_MOST_TITLE_ROWS]) if self._heads(cells)]
            headings = table[top[-1]] if top else []
            body = [cells for cells in table[top[-1] + 1 if top else 0 :] if cells != headings]
            at = _split_column(headings, body)
            self._rows[path] = [
                self._row(path, cells, headings, at) for cells in body if any(cells)
            ]
        return self._rows[path]

    def rows_if_list(self, path: Path) -> list[Row]:
        """No rows for a file in which most lines name no image."""
        try:
            rows = self.rows(path)
        except InputError:
            return []
        return rows if 2 * sum(row.is_found for row in rows) > len(rows) else []

    def has_folds(self, path: Path) -> bool:
        """Whether a table has a column of splits that cannot be followed, such as fold numbers."""
        heading = parse_name(read_lines(path)[0]).words
        return not _SPLIT_HEADINGS.isdisjoint(heading)

    @cached_property
    def _images(self) -> Lookup:
        files = self.inventory.files
        return Lookup(self.inventory, (files[path] for path in self._samples if path in files))

    @cached_property
    def _masks(self) -> Lookup:
        inventory = self.inventory
        entries = inventory.labels if inventory.options.masks else inventory.files.values()
        return Lookup(inventory, (entry for entry in entries if entry.is_image))

    def _own_lists(self) -> dict[Path, str | None]:
        """One list for each split, and those that say each image's mask or split themselves."""
        paths = self.candidates()
        # VOC has lists for other tasks too.
        voc = [path for path in paths if path.parent.name.lower().startswith("segmentation")]
        voc = [path for path in voc if path.parent.parent.name.lower() == "imagesets"]
        if voc:
            others = [p for p in paths if p.parent.parent.name.lower() == "imagesets"]
            self.layout.reasons |= {p: "they are for other tasks" for p in others if p not in voc}
            paths = [path for path in paths if path in voc or path not in others]
        has_sbd = any(map(_is_from_sbd, self.layout.samples))
        first: dict[str, Path] = {}
        chosen: dict[Path, str | None] = {}
        for path in sorted(
            paths, key=lambda p: (p not in voc, len(p.parts), len(p.stem), _rank(p))
        ):
            name = parse_name(path.stem)
            split = "trainval" if name.words == ("trainval",) else name.split
            if name.words in (("aug",), ("trainaug",), ("train", "aug")):
                if has_sbd:
                    chosen[path] = "train"
                    continue
                self.layout.reasons[path] = "there is no folder SegmentationClassAug"
            elif split and split not in first and self._is_split_list(path):
                first[split] = path
        if "train" in first or chosen:
            first.pop("trainval", None)
        if "val" in first:
            first.pop("dev", None)
        # A train.csv by itself is more often a table of annotations than a split.
        if first.keys() == {"train"} and not any(r.is_bare for r in self.rows(first["train"])):
            first.clear()
        renamed = {"trainval": "train", "dev": "val"}
        chosen = {path: renamed.get(split, split) for split, path in first.items()} | chosen
        if not {"train", "default"} & {*chosen.values()}:
            chosen |= {path: "default" for path in voc if not parse_name(path.stem).split}
        chosen |= self._lists_of_other_parts(paths, chosen)
        tables = [path for path in paths if path not in chosen and self._is_table(path, chosen)]
        return ({tables[0]: None} if len(tables) == 1 else {}) | chosen

    def _lists_of_other_parts(
        self, paths: list[Path], chosen: dict[Path, str | None]
    ) -> dict[Path, str | None]:
        """Lists of the chosen names for other folders of images, as VOC2007 and VOC2012 have."""

        def folders_of(path: Path) -> set[Path]:
            return {row.sample.files[0].parent for row in self.rows_if_list(path) if row.is_found}

        found = {}
        for first, split in chosen.items():
            namesakes = [path for path in paths if path.name == first.name and path != first]
            covered = set().union(*map(folders_of, chosen)) if namesakes else set()
            for path in namesakes:
                if (folders := folders_of(path)) and folders.isdisjoint(covered):
                    covered |= folders
                    found[path] = split
        return found

    def _is_split_list(self, path: Path) -> bool:
        return _is_surely_a_list(self.inventory.files[path]) or bool(self.rows_if_list(path))

    def _is_table(self, path: Path, chosen: dict[Path, str | None]) -> bool:
        """Whether a file gives the images' masks or splits, where nothing else does."""
        rows = self.rows_if_list(path)
        lacks_masks = any(isinstance(s.label, Unusable) for s in self._samples.values())
        gives_masks = (lacks_masks or not chosen) and any(row.has_mask for row in rows)
        gives_splits = not chosen and len({split_named(row.split) for row in rows} - {None}) > 1
        return gives_splits or (gives_masks and not parse_name(path.stem).split)

    def _rearrange(
        self, listed: dict[str, dict[str, Sample]], labelled: dict[str, Sample], has_aug: bool
    ) -> None:
        layout = self.layout
        before, layout.splits, layout.is_listed = layout.splits, {}, bool(listed)
        placed = {sample.name for samples in before.values() for sample in samples}
        before.setdefault(UNSPLIT, []).extend(s for s in labelled.values() if s.name not in placed)
        for split, samples in listed.items():
            layout.splits[split] = [labelled.get(name, s) for name, s in samples.items()]
        names = {name for samples in listed.values() for name in samples}
        layout.spare = [s for s in layout.spare if s.name not in names and s.name not in labelled]
        has_train = bool({"train", "default"} & listed.keys())
        for split, found in before.items():
            for sample in (labelled.get(s.name, s) for s in found if s.name not in names):
                if _is_from_sbd(sample) and has_train and not has_aug:
                    layout.add("train", sample)
                elif split in listed or (split == UNSPLIT and has_train):
                    layout.leave_out([sample], "they are in no list")
                else:
                    layout.add("train" if split == UNSPLIT and listed else split, sample)

    def _cells(self, line: str, delimiter: str) -> list[str]:
        if self._is_name(line):
            return [line.strip()]
        if delimiter in line:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                cells = [line]
        else:
            *names, rest = _END_OF_NAME.sub("\\1\n", line).split("\n")
            cells = names + rest.split()
        return [cell.strip(' "\xa0') for cell in cells]

    def _is_name(self, line: str) -> bool:
        """Whether a line with spaces or commas is the name of one image, and not several cells."""
        text = portable(line.strip().replace("\\", "/"))
        tail = without_image_suffix(text)
        return any(tail in portable(entry.path.as_posix()) for entry in self._images.find(line))

    def _heads(self, cells: list[str]) -> bool:
        """pandas and R leave the heading of the row numbers blank."""
        if len(cells) > 1 and not cells[0] and not _has_suffix(cells[1]):
            return cells[1] in ("0", "x") or not self._images.find(cells[1])
        if any(_has_suffix(cell) or "/" in cell or self._images.find(cell) for cell in cells):
            return False
        names = [parse_name(cell) for cell in cells if not re.search(r"\d", cell)]
        known = {"id", "ids", *_IMAGE_HEADINGS, *_SPLIT_HEADINGS}
        return any(name.role or not known.isdisjoint(name.words) for name in names)

    def _row(self, path: Path, cells: list[str], headings: list[str], split_at: int | None) -> Row:
        roles = [_column_role(heading) for heading in headings] + [None] * len(cells)
        split = cells[split_at] if split_at is not None and split_at < len(cells) else ""
        columns = [
            (cell, roles[at])
            for at, cell in enumerate(cells)
            if cell and roles[at] != "row" and at != split_at
        ]
        texts = [c for c, role in columns if role == "image"]
        texts = texts or [c for c, role in columns if role != "mask"] or cells
        # A number before a file's name is that of the row, even where images have such names.
        files = list(filter(_has_suffix, texts))
        texts = files if files and (headings or texts[0].isdigit()) else [texts[0], *files]
        origin = self.inventory.files.get(path)
        hint = split_named(split) or parse_name(path.stem).split
        text, found = next(
            ((t, f) for t in texts if (f := self._images.find(t, origin, hint))), (texts[0], [])
        )
        if len(found) != 1:
            fault = "fits several images" if found else "is not among the images"
            fault += "; correct the list, or pass --no-lists"
            label = Unusable(path, f"lists {text!r}, which {fault}")
            return Row(Sample(text, path, label), False, split=split)
        sample = self._samples[found[0].path]
        others = list(columns)
        if own := next((column for column in columns if column[0] == text), None):
            others.remove(own)
        is_bare = all(_has_suffix(cell) for cell, _ in others)
        mask = self._mask(path, found[0], sample, others, bool(headings))
        if mask is not None:
            sample = Sample(sample.name, sample.image, mask)
        return Row(sample, True, mask is not None, split, is_bare)

    def _mask(
        self,
        path: Path,
        image: Entry,
        sample: Sample,
        columns: list[tuple[str, str | None]],
        has_headings: bool,
    ) -> MaskFile | Unusable | None:
        """The mask that a row's other cells name; None where the image keeps the one it has."""
        is_lacking = isinstance(sample.label, Unusable)
        texts = [cell for cell, role in columns if role == "mask"]
        texts = texts or [cell for cell, _ in columns if is_lacking or not has_headings]
        texts = [text for text in texts if _has_suffix(text) or (is_lacking and not text.isdigit())]
        if not self.pairs_masks:
            return None
        found = [e for text in texts for e in self._masks.find(text, image, image.split, image)]
        found = [entry for entry in found if entry.role == "mask"] or found
        if found:
            paths = [entry.path for entry in found]
            return MaskFile(next((path for path in paths if path in sample.files), paths[0]))
        for text in filter(_has_suffix, texts):
            *folders, name = text.replace("\\", "/").split("/")
            is_moved = not self.inventory.folder_names.intersection(folders[-1:])
            is_moved |= bool(self.inventory.options.masks)
            is_own = without_mask_ending(without_image_suffix(name)) == image.stem
            if is_lacking or not (is_moved and is_own):
                return Unusable(path, f"lists the mask {text!r}, which is not there")
        return None


def _split_column(headings: list[str], body: list[list[str]]) -> int | None:
    """The column in which most rows name a split, or else the one that is headed so."""
    named = Counter(i for cells in body if cells[1:] for i, c in enumerate(cells) if split_named(c))
    found = [index for index, count in named.items() if 2 * count > len(body)]
    found += [index for index, heading in enumerate(headings) if heading.lower() in _SPLIT_HEADINGS]
    return found[0] if found else None


def _column_role(heading: str) -> str | None:
    name = parse_name(heading)
    if not heading or heading.startswith("Unnamed"):
        return "row"
    return name.role or (None if _IMAGE_HEADINGS.isdisjoint(name.words) else "image")


def _has_suffix(text: str) -> bool:
    return text != without_image_suffix(text)


def _rank(path: Path) -> int:
    return LIST_SUFFIXES.index(path.suffix.lower())


def _is_surely_a_list(entry: Entry) -> bool:
    """A name such as val.txt or train_list.txt."""
    name = parse_name(entry.path.stem)
    is_named = name.is_plain and bool(name.split) and not (name.rest or name.role)
    return is_named and (entry.path.suffix.lower() == ".txt" or name.split == "val")


def _is_from_sbd(sample: Sample) -> bool:
    return any(path.parent.name.lower() == "segmentationclassaug" for path in sample.files[1:])
