"""Lists of classes: names alone, or tables with ids and colours, as tools and people write them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mbaops.data.tables import MAX_TEXT_BYTES, read_text
from mbaops.errors import InputError
from mbaops.models.config import Color, default_palette

MAX_LINES = 100_000
MAX_BYTES = 2 * 2**20
FILE_NAMES = (
    "_classes.csv",
    "labelmap.txt",
    "class_names.txt",
    "classes.txt",
    "classes.csv",
    "classes.json",
    "class_dict.csv",
    "label_colors.txt",
    "objectinfo150.txt",
    "labels.txt",
    "codes.txt",
    "obj.names",
    "dataset.json",
)
VOID_NAMES = ("void", "ignore", "ignored", "__ignore__")
_LIST_KEYS = ("names", "classes", "labels", "categories", "id2label")
_NAME_HEADINGS = (
    "name",
    "names",
    "classname",
    "classnames",
    "labelname",
    "class",
    "classes",
    "label",
    "labels",
    "category",
)
_ID_HEADINGS = ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid")
_COLOR_HEADINGS = (("r", "g", "b"), ("red", "green", "blue"))
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]0+)?")
_HEX_COLOR = re.compile(r"#[0-9a-fA-F]{6}")
_RGB_COLOR = re.compile(r"[(\[]?(\d{1,3})[, ]+(\d{1,3})[, ]+(\d{1,3})[)\]]?")

# Lines that are no table: CVAT's label map, CamVid's colours, and a number before each name.
_LINE_FORMS = (
    re.compile(r"(?P<name>.+?):(?P<color>\d+,\d+,\d+)?:[^:]*:[^:]*"),
    re.compile(r"(?P<color>\d{1,3}\s+\d{1,3}\s+\d{1,3})\s+(?P<name>[^\t]+)"),
    re.compile(r"(?P<value>\d{1,9})(?: *[:=] *| +)(?P<name>[^\t,;| ][^\t]*)"),
)


@dataclass(frozen=True)
class ClassEntry:
    """A class, with the value and the colour that stand for it in masks, where they are given."""

    name: str
    value: int | None = None
    color: Color | None = None


def read_class_file(path: Path) -> list[ClassEntry]:
    """The classes that a text, CSV, JSON or YAML file lists, in the order of their ids."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        names = _read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, MAX_BYTES)
        keys = [key for key in _LIST_KEYS if key in names] if isinstance(names, dict) else []
        lists = [names[key] for key in keys if isinstance(names[key], list | dict)]
        return entries_from_names(lists[0] if lists else names, path)
    lines = read_text(path, MAX_BYTES).replace("\xa0", " ").splitlines()
    lines = [line for line in lines if line.strip(' \t,;"') and not line.startswith(("# ", "sep="))]
    if len(lines) > MAX_LINES:
        raise InputError(f"{path}: over the limit of {MAX_LINES:,} lines for a list of classes")
    if any("\0" in line for line in lines):
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 or CSV UTF-8")
    try:
        return _checked(_parse_lines(lines, is_csv=path.suffix.lower() == ".csv"))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from error


def read_outputs(path: Path) -> tuple[list[str], tuple[Color, ...]]:
    """The names and colours of a model's outputs. A void row with an id such as 255 is none."""
    entries = read_class_file(path)
    ids = range(len(entries))
    entries = [
        entry
        for entry in entries
        if entry.name.lower() not in VOID_NAMES or entry.value is None or entry.value in ids
    ]
    return [entry.name for entry in entries], palette_of(entries)


def palette_of(entries: Sequence[ClassEntry]) -> tuple[Color, ...]:
    """The classes' own colours, and the default ones where they have none."""
    fallback = default_palette(len(entries))
    return tuple(entry.color or fallback[index] for index, entry in enumerate(entries))


def read_yaml(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    """YAML with every scalar left as text, so that a class `no` or `007` keeps its name."""
    try:
        return yaml.load(read_text(path, limit), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from error


def entries_from_names(names: Any, path: Path) -> list[ClassEntry]:
    """Classes from a list of names or of records, or from a mapping to or from the names."""
    try:
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return _checked([ClassEntry(name) for name in names])
        if isinstance(names, list) and all(isinstance(record, dict) for record in names):
            return _checked([_entry_of_record(record) for record in names])
        if isinstance(names, dict):
            is_to_names = all(_is_data(key) and isinstance(to, str) for key, to in names.items())
            pairs = zip(names.values(), names, strict=True) if is_to_names else names.items()
            return _checked([_entry_of_pair(name, given) for name, given in pairs])
        raise InputError("class names must be a list, or a mapping between them and ids or colours")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _entry_of_pair(name: str, given: Any) -> ClassEntry:
    """A name with its id, its colour or its record."""
    if isinstance(given, dict):
        is_id = bool(_WHOLE_NUMBER.fullmatch(name))
        return _entry_of_record({"id" if is_id else "name": name} | given)
    is_color = isinstance(given, list) or _is_color(str(given))
    return _entry_of_record({"name": name, "color" if is_color else "id": given or ""})


def _entry_of_record(record: dict[str, Any]) -> ClassEntry:
    """A `name`, with an `id` and a `color` if need be, as in the legend that `predict` writes."""
    name, value, color = (
        next((record[key] for key in keys if key in record), None)
        for keys in (("name", "title", "label"), ("id",), ("color", "colour", "rgb"))
    )
    if "title" in record:  # Supervisely's ids are those of its database
        value = None
    if not isinstance(name, str):
        raise InputError(f"the class {record!r:.80} has no name")
    if isinstance(color, list):
        color = " ".join(map(str, color))
    return _entry(name, None if value is None else str(value), str(color or ""))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_BYTES), parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error


def _parse_lines(lines: list[str], is_csv: bool) -> list[ClassEntry]:
    if not lines:
        return []
    for form in _LINE_FORMS:
        if found := _rows_of_form(form, lines):
            return [_entry(row["name"], row.get("value"), row.get("color")) for row in found]

    def split(delimiter: str) -> list[list[str]]:
        rows = csv.reader(
            (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True
        )
        return [[" ".join(cell.split()) for cell in row] for row in rows]

    rows = max(map(split, "\t;,|"), key=lambda rows: sum(len(row) > 1 for row in rows))
    if (start := _start_of_table(rows)) is not None:
        return _parse_table(rows, start)
    # Outside a CSV file, a line of two cells is as likely one name with a comma in it.
    if len(rows) == 1 and (is_csv or len(rows[0]) > 2):
        names = list(filter(None, rows[0]))
    elif is_csv:
        names = [next(filter(None, row)) for row in rows if any(row)]
    else:
        names = [line.strip(" \t,;").strip('"') for line in lines]
    headings = [row for row, name in enumerate(names[:3]) if _heading(name) in _NAME_HEADINGS]
    # Further down a plain list, "label" or "name" may well be a class.
    if headings and (is_csv or headings[0] == 0):
        names = names[headings[0] + 1 :]
    return [ClassEntry(name) for name in names]


def _rows_of_form(form: re.Pattern[str], lines: list[str]) -> list[dict[str, Any]]:
    """The lines' fields, if all have the form but for a title and headings; else none."""
    matches = [form.fullmatch(line.strip()) for line in lines]
    rows = [match.groupdict() for match in matches if match]
    above = len(lines) - len(rows)
    if above == 0:
        return rows
    if above > 2 or len(rows) < 2 or any(matches[:above]):
        return []
    # "background" above "1 euro" and "2 euro" is a class, and no heading.
    is_headed = _heading(lines[above - 1].strip().partition(" ")[0]) in _ID_HEADINGS
    return rows if is_headed or rows[0].get("value", "0") == "0" else []


def _start_of_table(rows: list[list[str]]) -> int | None:
    """The first row below any title and headings, if the classes have ids or colours."""
    for index, row in enumerate(rows):
        if sum(map(bool, row)) > 1 and any(map(_is_data, row)):
            return index
        if len(row) > 1 and set(map(_heading, row)) & {*_ID_HEADINGS, *_COLOR_HEADINGS[0]}:
            return index + 1
    return None


def _parse_table(rows: list[list[str]], start: int) -> list[ClassEntry]:
    if start == len(rows):
        return []
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    headings = [_heading(cell) for cell in rows[start - 1]] if start else []
    body = [row for row in rows[start:] if not start or row != rows[start - 1]]
    numbers = [column for column, cell in enumerate(body[0]) if _WHOLE_NUMBER.fullmatch(cell)]
    texts = [column for column, cell in enumerate(body[0]) if cell and not _is_data(cell)]

    def titled(choices: Sequence[str]) -> list[int]:
        return [headings.index(choice) for choice in choices if choice in headings]

    colors = next((found for found in map(titled, _COLOR_HEADINGS) if len(found) == 3), None)
    if colors is None:
        colors = [column for column in range(width) if _is_color(_first_cell(body, column))][:1]
    if not colors and not headings and len(numbers) in (3, 4):
        colors = numbers[-3:]
    ids = titled(_ID_HEADINGS)[:1] or [column for column in numbers if column not in colors]
    candidates = titled(_NAME_HEADINGS)
    texts = [column for column in texts if column not in titled(_ID_HEADINGS) + colors]
    names = [column for column in candidates if column in texts] or texts or candidates
    ids = [column for column in ids if column not in names[:1]]
    if not names or len(ids) > 1:
        raise InputError(
            "cannot tell its columns apart; head them id, name and, for colours, r,g,b"
        )
    return [
        _entry(
            row[names[0]],
            row[ids[0]] if ids else None,
            " ".join(row[column] for column in colors).strip(),
        )
        for row in body
    ]


def _first_cell(body: list[list[str]], column: int) -> str:
    """The first one that is filled in."""
    return next((row[column] for row in body if row[column]), "")


def _entry(name: str, value: str | None, color: str | None) -> ClassEntry:
    if not name:
        raise InputError(f"the class {value or color} has no name")
    return ClassEntry(
        name.strip(),
        None if value is None else _number(value, name),
        _color(color, name) if color else None,
    )


def _number(text: str, name: str) -> int:
    if not _WHOLE_NUMBER.fullmatch(text):
        raise InputError(f"the id of {name!r} must be a whole number, got {text!r}")
    return int(float(text.replace(",", ".")))


def _color(text: str, name: str) -> Color:
    if _HEX_COLOR.fullmatch(text):
        return int(text[1:3], 16), int(text[3:5], 16), int(text[5:], 16)
    match = _RGB_COLOR.fullmatch(" ".join(re.sub(r"\.0+\b", "", text).split()))
    if not match or max(map(int, match.groups())) > 255:
        raise InputError(f"the colour of {name!r} must be three numbers up to 255, got {text!r}")
    return int(match[1]), int(match[2]), int(match[3])


def _is_color(cell: str) -> bool:
    return bool(_HEX_COLOR.fullmatch(cell) or _RGB_COLOR.fullmatch(cell))


def _is_data(cell: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(cell)) or _is_color(cell)


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _checked(entries: list[ClassEntry]) -> list[ClassEntry]:
    if not entries:
        raise InputError("it lists no classes")
    unnumbered = [entry.name for entry in entries if entry.value is None]
    if len(unnumbered) == len(entries):
        return entries
    if unnumbered:
        raise InputError(f"{unnumbered[0]!r} has no id, and other classes have")
    entries = list(dict.fromkeys(entries))
    value, count = Counter(entry.value for entry in entries).most_common(1)[0]
    if count > 1:
        names = " and ".join(repr(entry.name) for entry in entries if entry.value == value)
        raise InputError(f"{names} share the id {value}")
    return sorted(entries, key=lambda entry: entry.value or 0)
