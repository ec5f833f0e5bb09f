"""Cityscapes, with raw ids or train ids."""

from pathlib import Path

from mbaops.data.images import list_images
from mbaops.data.layouts.known_sets import CITYSCAPES
from mbaops.data.layouts.layout import IGNORED, Layout
from mbaops.data.layouts.pairing import FilesByStem, pair, split_folders, subfolders

_RAW_IDS = 34


def recognise(root: Path) -> Layout | None:
    inner = subfolders(root)
    if "leftimg8bit" not in inner or "gtfine" not in inner:
        return None
    files = list_images(inner["gtfine"], recursive=True)
    is_raw = any(path.stem.endswith("_labelIds") for path in files)
    ending = "_gtFine_labelIds" if is_raw else "_gtFine_labelTrainIds"

    layout = Layout(f"Cityscapes ({'raw' if is_raw else 'train'} ids)", root, {})
    layout.classes = CITYSCAPES
    if is_raw:
        layout.remap = dict.fromkeys(range(_RAW_IDS), IGNORED)
        layout.remap |= {entry.value or 0: index for index, entry in enumerate(CITYSCAPES)}
    else:
        layout.remap = {index: index for index in range(len(CITYSCAPES))}
    layout.remap[255] = IGNORED

    for split, folder in split_folders(inner["leftimg8bit"]).items():
        mask_folder = inner["gtfine"] / folder.name
        own = [path for path in files if path.stem.endswith(ending) and mask_folder in path.parents]
        masks = FilesByStem(mask_folder, own)
        masks.files = {s.replace(ending, "_leftImg8bit"): found for s, found in masks.files.items()}
        layout.splits[split] = pair(root, FilesByStem(folder), masks, layout.notes)
    return layout
