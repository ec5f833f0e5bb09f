"""Keeping validation images out of training, and holding some out where a set has none."""

import hashlib
from collections.abc import Collection

from mbaops.data.layouts.layout import UNSPLIT
from mbaops.data.options import DataOptions
from mbaops.data.samples import Sample

Splits = dict[str, list[Sample]]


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
        held_out = set(val)
        train = [sample for sample in train if sample not in held_out]
    else:
        notes.append("too few images to hold any out: validation scores are training scores")
    return {"train": train, "val": val or train, **splits}, True


def for_scoring(
    given: Splits, held_out: Collection[str], options: DataOptions, notes: list[str]
) -> Splits:
    """The splits on which to score a model whose training held out the fingerprints `held_out`.

    A set with no splits that is not the model's own is all unseen, so all of it is val.
    """
    everything = list({s.name: s for samples in given.values() for s in samples}.values())
    pool = given.get(UNSPLIT, []) + given.get("train", [])
    val = [sample for sample in pool if held_out and sample.fingerprint in held_out]
    is_val_distinct = "val" in given and {*_names(pool)} - {*_names(given["val"])}
    if val and not is_val_distinct:
        notes.append(f"val is the {len(val)} images that training held out; --split all takes all")
        train = [sample for sample in pool if sample.fingerprint not in held_out]
        splits = given | {"train": train or val, "val": val}
    elif "val" in given or "train" in given:
        splits = given if "val" in given else for_training(given, options, notes)[0]
    elif pool:
        notes.append(f"the data has no splits, so all {len(pool)} images are scored")
        splits = {"val": pool, **given}
    else:
        splits = given
    return splits | {UNSPLIT: everything}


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
