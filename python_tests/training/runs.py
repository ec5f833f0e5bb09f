"""What the tests of whole runs share."""

import csv

import torch
from torch import nn

from mbaops.models.folder import WEIGHTS_FILE, read_safetensors

TINY = {"model": "espnet_dbaspp", "options": {"p": 1, "q": 1}, "batch": 2, "steps": 2}


def small_net(num_classes=4, in_channels=3, norm=True):
    """A user's own network, which draws random numbers in training."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        middle = [nn.BatchNorm2d(6), nn.Dropout(0.1)] if norm else []
        first, last = nn.Conv2d(in_channels, 6, 3, 2, 1), nn.Conv2d(6, num_classes, 1)
        return nn.Sequential(first, *middle, nn.ReLU(), last)


def weights_in(folder):
    return read_safetensors(folder / WEIGHTS_FILE)


def same_weights(first, second):
    ours, theirs = weights_in(first), weights_in(second)
    return all(torch.equal(ours[key], theirs[key]) for key in ours)


def logged(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))
