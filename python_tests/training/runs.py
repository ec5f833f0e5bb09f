"""What the tests of whole runs share."""

import csv

import torch

import mbaops

TINY = {"model": "espnet_dbaspp", "options": {"p": 1, "q": 1}, "batch": 2, "steps": 2}


def same_weights(first, second):
    ours, theirs = (mbaops.load(folder).state_dict() for folder in (first, second))
    return all(torch.equal(ours[key], theirs[key]) for key in ours)


def logged(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))
