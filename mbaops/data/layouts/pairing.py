"""Matching images to the files of their labels, by their names and folders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from mbaops.data.annotations import Annotation, Unusable
from mbaops.data.layouts.inventory import Entry, Inventory
from mbaops.data.layouts.layout import Layout
from mbaops.data.layouts.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    name_within,
    without_image_ending,
    without_mask_ending,
)
from mbaops.data.samples import Sample

Pairs = dict[Entry, Entry | Unusable]

# How the stems of an image and of its labels are compared, from the surest way to the least sure.
_STEM_RULES: Sequence[tuple[Callable[[str], str], Callable[[str], str]]] = (
    (str, str),
    (str, without_mask_ending),
    (without_image_ending, without_mask_ending),
)


def main_images(inventory: Inventory) -> list[Entry]:
    """Beside a folder that is named for images, other folders count only for a split of theirs."""
    named = {entry.split for entry in inventory.images if entry.role == "image"}
    return [
        entry
        for entry in inventory.images
        if entry.role == "image" or not named or (entry.split and entry.split not in named)
    ]


def pair(images: list[Entry], labels: list[Entry], levels: int = 3) -> Pairs:
    """The labels of each image that has any. A file labels one image at most.

    The folders of the two must match by one of the first `levels` keys of their places.
    """
    pairs: Pairs = {}
    taken: set[Entry] = set()
    for level in range(levels):
        for of_image, of_label in _STEM_RULES:
            if len(pairs) == len(images) or len(taken) == len(labels):
                return pairs
            by_key: dict[object, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
            for image in images:
                by_key[image.place.keys[level], of_image(image.stem)][0].append(image)
            for label in labels:
                if label not in taken:
                    by_key[label.place.keys[level], of_label(label.stem)][1].append(label)
            for rivals, candidates in by_key.values():
                found = _match(rivals, candidates, level == 0) if candidates else {}
                for image, match in found.items():
                    if pairs.setdefault(image, match) is match and isinstance(match, Entry):
                        taken.add(match)
    return pairs


def add_samples(
    layout: Layout,
    inventory: Inventory,
    labels: dict[Entry, Annotation],
    missing: Callable[[Entry], Annotation],
    splits: dict[Entry, str | None] | None = None,
) -> None:
    """Adds a sample for each image, with what `missing` gives for one that has no `labels`.

    A folder in which nothing is labelled is left out, unless it is all of train or val.
    """

    def folder(image: Entry) -> object:
        return image.place.source if image.role else image.place.folders[:1], image.split

    labelled = set(map(folder, labels))
    lacking = {"train", "val"} - {image.split for image in labels}
    main = set(main_images(inventory))
    for image in inventory.images:
        name = name_within(layout.root, image.path)
        sample = Sample(name, image.path, labels.get(image) or missing(image))
        if image in labels or (
            image in main and (folder(image) in labelled or image.split in lacking)
        ):
            layout.add((splits or {}).get(image) or image.split, sample)
        elif image.role == "image" or image.split == "test":
            layout.leave_out([sample], "nothing in their folder is labelled")
        else:
            layout.spare.append(sample)


def _match(images: list[Entry], labels: list[Entry], is_exact: bool) -> Pairs:
    """Pairs among files of one key. Different splits must not share a file."""
    pairs: Pairs = {}
    for split, count in Counter(image.split for image in images).items():
        rivals = sorted((image for image in images if image.split == split), key=_preference)
        found = [label for label in labels if label.split == split]
        if not found and count == len(images):
            found = [label for label in labels if None in (label.split, split)]
        if not found:
            continue
        image, label = rivals[0], min(found, key=_preference)
        twins = [other for other in found if other is not label and _is_twin(other, label)]
        if count > 1 and rivals[1].path.parent == image.path.parent:
            reason = f"shares its name, and so its mask, with {rivals[1].path.name}"
            pairs[image] = Unusable(image.path, reason, (label.path,))
        elif count > 1 and not is_exact:
            continue
        elif twins:
            reason = f"has two masks, {label.path} and {twins[0].path}; see --masks"
            pairs[image] = Unusable(image.path, reason, (label.path, twins[0].path))
        else:
            pairs[image] = label
    return pairs


def _is_twin(first: Entry, second: Entry) -> bool:
    return (first.place.source, first.ending) == (second.place.source, second.ending)


def _preference(entry: Entry) -> tuple[int, int, int, str]:
    order = MASK_WORDS if entry.role == "mask" else IMAGE_WORDS
    rank = min((order.index(w) for w in entry.place.words if w in order), default=len(order))
    return rank, len("".join(entry.place.words)), len(entry.stem), str(entry.path)
