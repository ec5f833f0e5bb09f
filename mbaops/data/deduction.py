"""Working out a label scheme from a class list, the user's options and what the masks hold."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise

from mbaops.data import codes, mask_faults
from mbaops.data.class_files import VOID_NAMES, ClassEntry, palette_of
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.options import MAX_CLASSES, DataOptions
from mbaops.data.samples import Sample
from mbaops.data.scheme import LabelScheme
from mbaops.data.survey import Survey

USUAL_IGNORE = 255
VOID_NAMES_AT_THE_END = ("unlabeled", "unlabelled")
# Values this far apart are grey levels chosen to be visible, not class ids.
_LEVEL_GAP = 32
# The limits below apply where no class list says what the masks hold.
# A colour is a class if it covers this many pixels of some mask.
_LEAST_AREA = 32
# More different values than this are class ids only if the user says so.
_MOST_IDS = 64
# An id that lies this far past the others is a stray value.
_MOST_SKIPPED_IDS = 100


@dataclass
class Deduction:
    """Deduces a scheme; doubts go to `notes`, and what makes the data unusable to `problems`."""

    layout: Layout
    options: DataOptions
    survey: Survey
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    dropped_names: bool = False

    def scheme(self, fixed: LabelScheme | None = None) -> LabelScheme:
        """`fixed` is the scheme that a model was trained with, where that must be kept."""
        entries = self.layout.classes or []
        if self.layout.task != "segmentation":
            return self._one_id_each(entries)

        known = fixed.classes if fixed else {codes.color_code(e.color) for e in entries if e.color}
        colors = set(filter(codes.is_color, self.survey.holders))
        greys_are_values = all(map(codes.is_grey, colors)) and not colors <= set(known)
        seen = {c & 255 if greys_are_values and c in colors else c for c in self.survey.holders}
        seen.discard(codes.NO_DATA)
        if self.options.binary and not fixed:
            return self._binary(entries)
        scheme = fixed or self._from_entries(entries, seen) or self._from_masks(seen)
        if greys_are_values:
            scheme = scheme.with_grey_colors()
        if codes.NO_DATA in self.survey.holders:
            scheme = replace(scheme, classes=scheme.classes | {codes.NO_DATA: IGNORED})
        self._report_strays(scheme)
        if not fixed:
            self._report_mixed_binary_masks(scheme, seen)
            self._report_speckled_binary_masks(scheme, seen)
        return scheme

    def _one_id_each(self, entries: list[ClassEntry]) -> LabelScheme:
        if self.options.classes not in (None, len(entries)):
            self.problems.append(
                f"{self.layout.root}: has {len(entries)} classes, not {self.options.classes}"
            )
        return _scheme(entries, {index: index for index in range(len(entries))}, None)

    def _binary(self, entries: list[ClassEntry]) -> LabelScheme:
        names = [entry.name for entry in entries] if len(entries) in (1, 2) else ["foreground"]
        ignore = self.options.ignore
        ignored = [codes.NO_DATA, *([] if ignore is None else codes.spellings(ignore))]
        classes = {
            code: IGNORED if code in ignored else int(code not in codes.spellings(0))
            for code in self.survey.holders
        }
        names = ["background", *names][-2:]
        return _scheme([ClassEntry(name) for name in names], {0: 0, 1: 1} | classes, ignore)

    def _from_entries(self, entries: list[ClassEntry], seen: set[int]) -> LabelScheme | None:
        if not entries:
            return None
        scheme = self._remapped(entries) if self.layout.remap else self._listed(entries, seen)
        if self.options.classes in (None, len(scheme.names)):
            return scheme
        self.dropped_names = True
        self.notes.append(
            f"the data names {len(scheme.names)} classes, not {self.options.classes}, "
            "so those names are not used"
        )
        return None

    def _remapped(self, entries: list[ClassEntry]) -> LabelScheme:
        classes = dict(self.layout.remap or {})
        if self.options.ignore is not None:
            classes[self.options.ignore] = IGNORED
        return _scheme(entries, classes, self.options.ignore)

    def _listed(self, entries: list[ClassEntry], seen: set[int]) -> LabelScheme:
        entries, ignore = self._numbered(entries, seen), self.options.ignore

        def is_void(entry: ClassEntry) -> bool:
            name = entry.name.lower()
            is_last = entry is entries[-1] and name in VOID_NAMES_AT_THE_END
            return entry.value == ignore or name in VOID_NAMES or is_last

        # An ignored id amid the others keeps its place, so that predictions use the masks' ids.
        last = max((index for index, e in enumerate(entries) if not is_void(e)), default=0)
        if self.options.classes == len(entries):
            last = len(entries)
        kept = [e for i, e in enumerate(entries) if not is_void(e) or (i < last and e.value == i)]
        indices = {entry: index for index, entry in enumerate(kept) if not is_void(entry)}
        uses = Counter(entry.color for entry in entries)
        classes = {USUAL_IGNORE if ignore is None else ignore: IGNORED}
        for entry in entries:
            classes[entry.value or 0] = indices.get(entry, IGNORED)
            if entry.color and uses[entry.color] == 1:
                classes[codes.color_code(entry.color)] = indices.get(entry, IGNORED)
        if ignore is None:
            ignore = next((e.value for e in entries if is_void(e) and (e.value or 0) >= 0), None)
        return _scheme(kept, classes, ignore)

    def _numbered(self, entries: list[ClassEntry], seen: set[int]) -> list[ClassEntry]:
        """The entries with the value that each has in these masks."""
        if entries[0].name == "__ignore__" and entries[0].value is None:
            entries = entries[1:]
        if len(entries) == 1:
            entries = [
                ClassEntry("background", 0),
                replace(entries[0], value=entries[0].value or 1),
            ]
        if any(entry.value not in (None, index) for index, entry in enumerate(entries)):
            return entries
        levels = self._levels(seen, len(entries))
        values = levels or range(len(entries))
        return [replace(entry, value=value) for entry, value in zip(entries, values, strict=True)]

    def _levels(self, seen: set[int], count: int | None) -> list[int]:
        """The masks' values, if they are `count` grey levels such as 0 and 255."""
        levels = sorted(seen - {self.options.ignore})
        levels = [level for level in levels if level >= 0]
        if len(levels) < 2 or count not in (None, len(levels)) or any(map(codes.is_color, levels)):
            return []
        if any(high - low < _LEVEL_GAP for low, high in pairwise(sorted({0, *levels}))):
            return []
        self.notes.append(
            f"the grey levels {', '.join(map(str, levels))} are the classes 0 to {len(levels) - 1}"
        )
        return levels

    def _from_masks(self, seen: set[int]) -> LabelScheme:
        ignore = self.options.ignore
        ignored = USUAL_IGNORE if ignore is None else ignore
        if self.options.classes is None:
            self._report_what_are_no_classes(seen - {ignored})
        if any(map(codes.is_color, seen)):
            return self._from_colors(list(filter(codes.is_color, seen)))
        values = self._levels(seen, self.options.classes)
        values = values or list(range(self.options.classes or _count_ids(seen - {ignored})))
        classes = {ignored: IGNORED} | {v: index for index, v in enumerate(values) if v != ignore}
        return _scheme([ClassEntry(str(value)) for value in values], classes, ignore)

    def _report_what_are_no_classes(self, values: set[int]) -> None:
        ids = sorted(value for value in values if value >= 0 and not codes.is_color(value))
        problem = mask_faults.numbered_objects(self.survey, ids, self.options.exif)
        if not problem and len(ids) > _MOST_IDS:
            # Ids that run up to 254 without a gap go on to 255.
            goes_on = ids[-1] == USUAL_IGNORE - 1 and self.survey.holders_of(USUAL_IGNORE)
            problem = (
                f"{self.layout.root}: its masks hold {len(ids)} different values. If they are "
                f"class ids, pass --classes {ids[-1] + 1}{' (256 if 255 is one)' * bool(goes_on)}; "
                "if they number the objects, pass --binary; if the masks were smoothed or "
                "compressed, export them again"
            )
        if not problem and len(values) <= _MOST_IDS:
            problem = mask_faults.smoothed(self.survey, self.options.exif)
        self.problems += [problem] if problem else []

    def _from_colors(self, colors: list[int]) -> LabelScheme:
        areas, ignore = self.survey.largest_area, self.options.ignore
        ignored = {} if ignore is None else dict.fromkeys(codes.spellings(ignore), IGNORED)
        colors = [code for code in colors if code not in ignored]
        least = min(_LEAST_AREA, max(areas.values()) / 4)
        by_area = sorted(colors, key=lambda code: (-areas[code], code))
        count = self.options.classes or sum(areas[code] >= least for code in colors)
        if count > MAX_CLASSES:
            self.problems.append(
                f"{self.layout.root}: its masks hold {count:,} colours, over the limit of "
                f"{MAX_CLASSES:,} classes; paint each class, not each object, in one colour"
            )
        kept = sorted(by_area[:count])
        self.notes.append("each colour of the masks is a class; a class file can name them")
        entries = [ClassEntry(codes.to_text(code), color=codes.color_of(code)) for code in kept]
        return _scheme(entries, ignored | {code: index for index, code in enumerate(kept)}, None)

    def _report_strays(self, scheme: LabelScheme) -> None:
        strays: dict[Sample, list[int]] = defaultdict(list)
        for code in sorted(self.survey.holders.keys() - scheme.classes.keys()):
            for sample in self.survey.holders[code]:
                strays[sample].append(code)
        for sample, found in strays.items():
            shown = ", ".join(map(codes.describe, list(dict.fromkeys(found))[:5]))
            more = f" and {len(found) - 5} more" if len(found) > 5 else ""
            remedy = "list it in a class file" if _any_color(found) else "see --classes, --ignore"
            if found[0] < 0:
                remedy = f"pass --ignore={found[0]} if it marks unlabelled pixels"
            self.problems.append(
                f"{sample.label_source}: {shown}{more}: not among the {len(scheme.names)} classes "
                f"({remedy})"
            )

    def _report_mixed_binary_masks(self, scheme: LabelScheme, seen: set[int]) -> None:
        """Some masks of 0 and 1 beside others of 0 and 255 would silently lose the latter."""
        is_ambiguous = seen == {0, 1, USUAL_IGNORE} and len(scheme.names) == 2
        if not is_ambiguous or self.options.ignore is not None:
            return
        ones, whites = map(self.survey.holders_of, (1, USUAL_IGNORE))
        if ones and whites and set(ones).isdisjoint(whites):
            self.problems.append(
                f"{whites[0].label_source}: holds 0 and 255, where {ones[0].label_source} holds 0 "
                "and 1; save all masks one way, or pass --ignore 255 if 255 means unlabelled"
            )

    def _report_speckled_binary_masks(self, scheme: LabelScheme, seen: set[int]) -> None:
        """A few stray pixels in masks of 0 and 255 would pass for the classes, and 255 for void."""
        specks = {value for value in seen if value > 0} - {USUAL_IGNORE}
        is_assumed = self.options.ignore is None and scheme.classes.get(USUAL_IGNORE) == IGNORED
        if not is_assumed or not specks or _any_color(seen):
            return

        def area(value: int) -> int:
            return max(self.survey.largest_area[code] for code in codes.spellings(value))

        if max(map(area, specks)) < _LEAST_AREA and area(USUAL_IGNORE) >= _LEAST_AREA**2:
            self.problems.append(
                f"{self.survey.holders_of(min(specks))[0].label_source}: a few pixels hold "
                f"{min(specks)}, where the masks are otherwise 0 and 255; save them with those "
                "two values only, or pass --ignore 255 if 255 means unlabelled"
            )


def _count_ids(ids: set[int]) -> int:
    ordered = sorted(value for value in ids if value >= 0)
    dense = [value for rank, value in enumerate(ordered) if value - rank <= _MOST_SKIPPED_IDS]
    return max(dense, default=0) + 1


def _any_color(found: Collection[int]) -> bool:
    return any(codes.is_color(code) for code in found)


def _scheme(entries: list[ClassEntry], classes: dict[int, int], ignore: int | None) -> LabelScheme:
    if ignore is None and len(entries) <= USUAL_IGNORE:
        ignore = USUAL_IGNORE if classes.get(USUAL_IGNORE, IGNORED) == IGNORED else None
    return LabelScheme(tuple(entry.name for entry in entries), palette_of(entries), classes, ignore)
