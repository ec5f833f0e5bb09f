"""Keeping validation images out of training, and holding some out where a set has none."""

import hashlib
from typing import Any

from mbaops.data import held_out
from mbaops.data.layouts.layout import UNSPLIT, Layout
from mbaops.data.options import DataOptions
from mbaops.data.samples import Sample
from mbaops.errors import InputError

Splits = dict[str, list[Sample]]


class MissingSplitError(InputError):
    """The data has no split of the name that was asked for."""


def for_training(given: Splits, options: DataOptions, notes: list[str]) -> tuple[Splits, bool]:
    """Disjoint splits that include train and val, and whether val was drawn here."""
    splits = dict(given)
    train = splits.pop(UNSPLIT, []) + splits.pop("train", [])
    if not train:
        return splits, False
    for split in list(splits):
        names = {sample.name for sample in splits[split]}
        remaining = [sample for sample in train if sample.name not in names]
        if not remaining:
            notes.append(f"the {split} split holds every training image, so it is not used")
            del splits[split]
        elif len(remaining) < len(train):
            overlap = len(train) - len(remaining)
            notes.append(f"images also listed in {split} are left out of training: {overlap}")
            train = remaining
    if "val" in splits:
        return {"train": train, **splits}, False

    val = _draw(train, options)
    if val:
        notes.append(f"there is no val split; holding out {len(val)} of {len(train)} images")
        drawn = set(val)
        train = [sample for sample in train if sample not in drawn]
    else:
        notes.append("too few images to hold any out: validation scores are training scores")
    return {"train": train, "val": val or train, **splits}, True


def for_resuming(layout: Layout, names: dict[str, list[str]], notes: list[str]) -> Splits:
    """The splits of a run that has begun, whichever the data would be given now."""
    by_name = {sample.name: sample for sample in layout.spare + layout.samples}
    stored = {name for split in names.values() for name in split}
    if gone := sorted(stored - by_name.keys()):
        raise InputError(
            f"the data set's images are no longer those that the run began with: {len(gone)} are "
            f"gone, such as {gone[0]}; restore them, or start a new run with --init-from"
        )
    pool = [s for split, samples in layout.splits.items() if split != "test" for s in samples]
    if new := [sample.name for sample in pool if sample.name not in stored]:
        notes.append(f"left out, as the run began without them: {len(new)}, such as {new[0]}")
    return {split: [by_name[name] for name in own] for split, own in names.items()}


def for_scoring(
    layout: Layout, split: str, record: dict[str, Any], options: DataOptions, notes: list[str]
) -> list[Sample]:
    """One split on which to score a model whose training left `record`.

    A set with no splits that is not the model's own is all unseen, so all of it is val.
    """
    given = layout.splits
    everything = list({sample.name: sample for sample in layout.samples}.values())
    pool = given.get(UNSPLIT, []) + given.get("train", [])
    if split == UNSPLIT:
        return everything
    is_val_distinct = "val" in given and {*_names(pool)} - {*_names(given["val"])}
    # Lists that training did not follow name images that it has seen.
    is_val_sure = is_val_distinct and not layout.is_listed
    val = [] if options.val_list else held_out.find(record, everything + layout.spare)
    split_notes: list[str] = []
    # So may a val folder, if training held out images that are not in the train folder.
    if val and not (is_val_sure and {*_names(val)} <= {*_names(pool)}):
        split_notes.append(
            f"val is the {len(val)} images that training held out; --split all takes all"
        )
        names = set(_names(val))
        given = given | {"train": [s for s in pool if s.name not in names] or val, "val": val}
    elif "val" not in given and pool:
        is_same_size = len(_draw(pool, options)) == len(record.get("held_out", ())) > 0
        if is_same_size and "looks" not in record and split in ("train", "val"):
            raise InputError(
                f"{layout.root} may be this model's training set with its files changed, so its "
                "held-out images are not known. Pass --val-list with the val names of the run's "
                "split.json, or --split all if this is another set"
            )
        if "train" in given:
            given = for_training(given, options, split_notes)[0]
        else:
            split_notes.append(f"the data has no splits, so all {len(pool)} images are scored")
            given = {"val": pool, **given}
    if split not in given:
        choices = ", ".join({**given, UNSPLIT: []})
        raise MissingSplitError(f"{layout.root} has no split {split!r}; choose from: {choices}")
    notes += split_notes if split == "val" else []
    return given[split]


def _names(samples: list[Sample]) -> list[str]:
    return [sample.name for sample in samples]


def _draw(samples: list[Sample], options: DataOptions) -> list[Sample]:
    """A share of the images, or of each class of images, that depends only on names and seed."""
    strata: dict[int | None, set[str]] = {}
    for sample in samples:
        stratum = sample.label if isinstance(sample.label, int) else None
        strata.setdefault(stratum, set()).add(_original(sample))

    def rank(name: str) -> bytes:
        return hashlib.sha256(f"{options.split_seed}/{name}".encode()).digest()

    drawn: set[str] = set()
    for names in strata.values():
        count = min(max(1, round(len(names) * options.val_fraction)), len(names) - 1)
        drawn.update(sorted(names, key=rank)[:count])
    return [sample for sample in samples if _original(sample) in drawn]


def _original(sample: Sample) -> str:
    """Roboflow names the augmented copies of one photo alike, up to `.rf.`; they stay together."""
    return sample.name.partition(".rf.")[0]
