import numpy as np
import pytest

from mbaops.data.layouts.layout import IGNORED
from mbaops.evaluation.metrics import ConfusionMatrix, MultilabelCounts


def scores_of(truth, prediction, classes, scored=None):
    matrix = ConfusionMatrix(classes)
    matrix.add(np.array([truth]), np.array([prediction]))
    return matrix.scores(scored)


def test_absent_classes_are_left_out():
    scores = scores_of([0, 1], [0, 1], 10).to_json()
    assert scores["miou"] == 1
    assert scores["per_class_iou"] == [1, 1] + [None] * 8


def test_a_missed_class_counts():
    scores = scores_of([0, 1], [0, 0], 10)
    assert (scores.miou, scores.mpa, scores.fwiou, scores.pixel_accuracy) == (0.25, 0.5, 0.25, 0.5)


def test_dice_is_the_harmonic_mean_of_recall_and_precision():
    scores = scores_of([0, 0, 0, 1], [0, 1, 1, 1], 3).to_json()
    assert (scores["dice"], scores["per_class_dice"]) == (0.5, [0.5, 0.5, None])


def test_ignored_pixels_are_left_out_and_predicting_void_is_a_miss():
    assert scores_of([0, 0, IGNORED], [0, 255, 1], 2).miou == 0.5
    assert scores_of([1, 1], [1, 0], 2, scored=np.array([False, True])).miou == 0.5


def test_counts_are_exact_past_float32():
    matrix, pixels = ConfusionMatrix(2), np.ones((4097, 4097), np.uint8)
    matrix.add(pixels, pixels)
    assert matrix.counts[1, 1] == 16_785_409


def test_images_of_unequal_size_share_one_matrix():
    random, matrix, expected = np.random.default_rng(0), ConfusionMatrix(3), np.zeros((3, 4))
    for shape in [(1, 1), (600, 7), (5, 33)]:
        truth, prediction = random.integers(0, 3, (2, *shape))
        assert matrix.add(truth, prediction) == pytest.approx((truth != prediction).mean())
        np.add.at(expected, (truth, prediction), 1)
    assert np.array_equal(matrix.counts, expected)


def test_multilabel_classes_are_scored_apart():
    counts = MultilabelCounts(2)
    truth = np.array([[[1, 1], [1, 0], [0, 0], [IGNORED, IGNORED]]])
    counts.add(truth, np.array([[[1, 0, 0, 1]], [[1, 1, 1, 1]]], bool))
    scores = counts.scores()
    assert scores.per_class_iou.tolist() == [1 / 2, 1 / 3]
    assert scores.pixel_accuracy == 3 / 6
