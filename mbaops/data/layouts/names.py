"""What the names of folders and files say: images or masks, and which split."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from mbaops.data.images import IMAGE_SUFFIXES
from mbaops.errors import readable

Role = Literal["image", "mask"]

# CVAT calls a subset without a name "default". "dev" is val in a set that has no other.
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainaug"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("dev", "eval", "evaluation", "holdout", "heldout"), "dev"),
    "default": "default",
}
# Where two folders have the same role, the one whose word comes first here is read.
IMAGE_WORDS = (
    *("images", "image", "imgs", "img", "stills", "photos", "pictures", "frames", "rgb", "inputs"),
)
MASK_WORDS = (
    *("segmentationclass", "gtfine", "masks", "mask", "annotations", "annotation", "annot", "ann"),
    *("labels", "label", "gt", "gts", "groundtruth", "truth", "targets", "trimaps", "labeled"),
    *("segmentations", "segmentation", "segs", "seg", "semantic"),
)
# These also name whole data sets, so a folder below them may say otherwise.
_WEAK_WORDS = {"segmentations", "segmentation", "segs", "seg", "semantic", "labeled"}
# Files with these words are made from the labels or come with them, but are not the labels.
BY_PRODUCT_WORDS = {
    *("object", "objects", "instance", "instances", "instanceids", "color", "colour", "rgb"),
    *("vis", "viz", "visualization", "visualisation", "overlay", "overlays", "preview"),
    *("depth", "disparity", "edge", "edges", "boundary", "boundaries", "panoptic", "colormaps"),
}
_FILLERS = (
    *("set", "sets", "data", "dir", "png", "jpg", "jpeg", "tif", "aug", "left", "bit", "fine"),
    *("raw", "full", "approved", "ground", "list", "lists", "split", "files", "names", "ids"),
    *("trainval", "trainvaltest"),
)
_WORD = "|".join(sorted((*_SPLITS, *IMAGE_WORDS, *MASK_WORDS, *_FILLERS), key=len, reverse=True))
_KNOWN_WORD = re.compile(rf"{_WORD}|\d+")
_ANY_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")

_IMAGE_ENDING = re.compile(r"[_-](image|img|sat|leftImg8bit|0000)$")
_MASK_ENDING = re.compile(
    r"([_.-](masks?|labels?|gt|seg|segmentation|gtFine|gtCoarse|label(Train)?Ids|instanceIds"
    r"|colou?r)){1,3}$|[_.-][lp]$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Name:
    """The words of a folder's or a list's name. It `is_plain` if they are all known ones."""

    words: tuple[str, ...]
    is_plain: bool

    @property
    def split(self) -> str | None:
        splits = {_SPLITS[word] for word in self.words if word in _SPLITS}
        return splits.pop() if len(splits) == 1 else None

    @property
    def role(self) -> Role | None:
        if any(word in MASK_WORDS for word in self.words):
            return "mask"
        return "image" if any(word in IMAGE_WORDS for word in self.words) else None

    @property
    def rest(self) -> str:
        """The words that tell apart two folders of one role and split."""
        return " ".join(w for w in self.words if w.isdigit() or not _KNOWN_WORD.fullmatch(w))


@dataclass(frozen=True)
class Place:
    """What the folders on the way to a file say about it.

    `source` is the way as far as the folder that gives the `role`, and `words` are that folder's.
    An image and its mask have equal `keys`, which go from the most exact to the least.
    """

    folders: tuple[str, ...]
    split: str | None
    role: Role | None
    source: tuple[str, ...]
    words: tuple[str, ...]
    keys: tuple[tuple[str, ...], ...]


@lru_cache(maxsize=4096)
def parse_name(text: str) -> Name:
    # nnU-Net's imagesTr and labelsTs.
    text = re.sub(r"(?<=s)T([rs])$", lambda end: "_train" if end[1] == "r" else "_test", text)
    letters = re.sub(r"[\W_]", "", text.lower())
    known = _KNOWN_WORD.findall(letters)
    if "".join(known) == letters:
        return Name(tuple(known), True)
    return Name(tuple(word.lower() for word in _ANY_WORD.findall(text)), False)


@lru_cache(maxsize=4096)
def parse_place(folders: tuple[str, ...], has_splits: bool) -> Place:
    """A name such as train_extra is a split only in a set that `has_splits` besides it."""
    names = [parse_name(folder) for folder in folders]
    at_split = next(
        (i for i, name in enumerate(names) if name.split and (name.is_plain or has_splits)), None
    )
    roles = [i for i, name in enumerate(names) if name.role]
    sure = [i for i in roles if names[i].is_plain and _has_strong_word(names[i])]
    first = (sure or roles[::-1] or [-1])[0]
    role, end = names[first].role if roles else None, first + 1
    while role and end < len(names) and _continues(names[end], role):
        end += 1

    said = {at_split, *range(first, end), *(i for i in roles if i < first)}
    exact = tuple(filter(None, (names[i].rest if i in said else f for i, f in enumerate(folders))))
    loose = tuple(folder for i, folder in enumerate(folders) if i not in said)
    words = tuple(word for name in (names[first:end] if role else names) for word in name.words)
    split = None if at_split is None else names[at_split].split
    return Place(folders, split, role, folders[:end], words, (exact, loose, ()))


def split_named(text: str) -> str | None:
    """train, val or test for any of their usual spellings."""
    split = _SPLITS.get(re.sub(r"_?set$", "", text.lower()))
    return {"dev": "val", "default": None}.get(split or "", split)


def portable(text: str) -> str:
    """A file's name as every system spells it, and as a text file can hold it."""
    return unicodedata.normalize("NFC", readable(text))


def name_within(root: Path, path: Path) -> str:
    """A path as it identifies a sample."""
    return portable(path.as_posix().removeprefix(root.as_posix().rstrip("/") + "/"))


def without_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in IMAGE_SUFFIXES else name


def without_image_ending(stem: str) -> str:
    return _IMAGE_ENDING.sub("", stem)


def without_mask_ending(stem: str) -> str:
    """The stem of the image that x_mask or x.jpg labels."""
    return without_image_suffix(_MASK_ENDING.sub("", stem))


def bare_stem(stem: str) -> str:
    """A stem without any of the endings that mark an image or a mask."""
    while (shorter := without_image_ending(without_mask_ending(stem))) != stem:
        stem = shorter
    return stem


def _has_strong_word(name: Name) -> bool:
    return any(w not in _WEAK_WORDS and w in (*IMAGE_WORDS, *MASK_WORDS) for w in name.words)


def _continues(name: Name, role: Role) -> bool:
    """As in annotations/trimaps, where the inner folder says what kind of masks it holds."""
    is_kind = role == "mask" and name.words in (("instance",), ("instances",), ("color",))
    return is_kind or (name.is_plain and name.role == role and not name.rest)
