"""The parts of `aggregate_labels`, against dense formulas and finite differences."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax

from skinfluence._cleaning.annotators import confusion, item_prior, review_correction
from skinfluence._cleaning.annotators.assignment import estimate_intraclass_correlation
from skinfluence._cleaning.annotators.rules import RuleModel, find_rule_pairs
from skinfluence._cleaning.annotators.shared_errors import (
    SharedErrorCalibration,
    compute_bias_level,
)
from skinfluence._cleaning.annotators.vote_matrix import VoteMatrix


def build_vote_matrix(table, class_count=3):
    """Convert a wide `table` in which -1 is no vote."""
    items, annotators = np.nonzero(table >= 0)
    return VoteMatrix.from_indices(
        items, annotators, table[items, annotators], (*table.shape, class_count)
    )


@pytest.fixture
def table_and_proba():
    rng = np.random.default_rng(0)
    table = rng.choice(3, (120, 5), p=[0.6, 0.3, 0.1])
    table[rng.random(table.shape) < np.linspace(0, 0.9, 5)] = -1
    return table, softmax(2 * (table[:, 0] == np.arange(3)[:, None]) + rng.random((3, 120)), axis=0)


def fit_confusion_model(table, proba):
    """Return the converged model, and its dense B and N, both (A, C, C)."""
    model = confusion.ConfusionModel(build_vote_matrix(table))
    for _ in range(200):
        model.update(proba)
    pooled_matrix = model.pooled_errors + np.diagflat(model.pooled_diagonal)
    logits = (
        np.log(pooled_matrix) + model.biases.T[:, None] + model.skills[:, None, None] * np.eye(3)
    )
    counts = np.einsum("ki,ial->akl", proba, table[..., None] == np.arange(3))
    return model, softmax(logits, axis=2), counts


def test_confusion_likelihood_matches_dense_formula(table_and_proba):
    table, proba = table_and_proba
    model, prior, counts = fit_confusion_model(table, proba)
    alpha = 3 * confusion._ANNOTATOR_CONCENTRATION_PER_CLASS
    is_frequent = counts.sum(axis=1, keepdims=True).round() >= confusion._MIN_FREQUENT_PAIR_VOTES
    assert 0 < is_frequent.mean() < 1
    shrunk = (counts + alpha * prior) / (counts.sum(axis=2, keepdims=True) + alpha)
    log_matrices = np.log(np.where(is_frequent, shrunk, prior))
    expected = np.einsum("akl,ial->ki", log_matrices, table[..., None] == np.arange(3))
    np.testing.assert_allclose(
        softmax(model.compute_log_likelihoods(), axis=0), softmax(expected, axis=0)
    )


def test_skills_and_biases_converge_to_posterior_mode(table_and_proba):
    model, prior, counts = fit_confusion_model(*table_and_proba)
    residuals = counts - prior * counts.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(
        np.einsum("akk->a", residuals), model.skills / confusion._SKILL_SD**2, atol=1e-4
    )
    # Each annotator's biases have a variance of their own, which is at least that of the prior.
    precisions = np.sum(residuals.sum(axis=1).T * model.biases, axis=0) / np.sum(
        model.biases**2, axis=0
    )
    assert np.all((precisions > 0) & (precisions < confusion._BIAS_SD**-2 + 1e-3))
    np.testing.assert_allclose(residuals.sum(axis=1).T, precisions * model.biases, atol=1e-4)


def test_vote_likelihood_gradient_matches_finite_differences(table_and_proba):
    _, proba = table_and_proba
    logits = np.random.default_rng(0).normal(size=proba.shape)
    scores = item_prior.ItemPrior(logits, proba.argmax(axis=0), np.ones(3), 0).scores
    evaluate = item_prior._VoteLikelihood(
        scores, proba, np.array([1, 9, 4])
    ).compute_log_posterior_and_gradient
    params = np.array([0.3, -1, 0.5, 0.2])
    expected = approx_fprime(params, lambda point: evaluate(point)[0])
    np.testing.assert_allclose(evaluate(params)[1], expected, atol=1e-4)


def test_item_prior_recovers_planted_calibration():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3, 20_000))
    expected = softmax(1.7 * logits + [[1], [0], [-1]], axis=0)
    prior = item_prior.ItemPrior(logits, logits.argmax(axis=0), np.ones(3), 0)
    prior.update(rng.multinomial(1, expected.T).T.astype(float))
    np.testing.assert_allclose(
        softmax(prior.compute_log_prior(logits), axis=0), expected, atol=0.03
    )


def test_review_regression_gradient_matches_finite_differences(table_and_proba):
    table, proba = table_and_proba
    items = review_correction._Items(build_vote_matrix(table), np.log(proba))
    coefficients = np.random.default_rng(0).normal(0, 0.3, sum(items.coefficient_counts))
    is_true = table[:, 0] == np.arange(3)[:, None]
    expected = approx_fprime(
        coefficients, lambda point: -np.log(items.predict_proba(point)[is_true]).sum()
    )
    gradient = items.backpropagate(items.predict_proba(coefficients) - is_true)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_rule_weight_is_log_odds_ratio_of_precision_to_frequency():
    y = np.repeat([0, 1, 2], [1000, 3000, 6000])
    table = np.full((len(y), 1), -1)
    table[200:1200] = 0
    votes = build_vote_matrix(table)
    model = RuleModel(votes, np.zeros(len(y), bool), 0)
    model.update(np.eye(3)[:, y], np.array([0.1, 0.3, 0.6]))
    assert model.compute_log_likelihoods()[:, 200] == pytest.approx([np.log(4 * 9), 0, 0], abs=1e-3)


def test_only_repeated_labels_identify_rule():
    table = np.random.default_rng(0).integers(3, size=(60, 6))
    table[:, 0] = np.where(np.arange(60) < 20, 1, -1)
    table[2:, 1] = -1
    table[:2, 1] = 1
    table[:, 2] %= 2
    votes = build_vote_matrix(table)
    assert votes.pair_annotators[find_rule_pairs(votes)].tolist() == [0]


@pytest.mark.parametrize(("class_count", "item_count"), [(100, 100), (10, 8), (3, 3), (1000, 600)])
def test_labels_omitted_by_chance_identify_no_rule(class_count, item_count):
    rng = np.random.default_rng(0)
    table = rng.integers(class_count, size=(2 * item_count, 40))
    table[rng.random(table.shape) < 0.5] = -1
    assert not find_rule_pairs(build_vote_matrix(table, class_count)).any()


@pytest.mark.parametrize("expected", [0, 0.05, 0.3])
def test_intraclass_correlation_matches_planted_dirichlet_batches(expected):
    rng = np.random.default_rng(0)
    frequencies = rng.dirichlet(np.full(3, (1 / (expected + 1e-9) - 1) / 3), 200)
    table = np.full((200 * 30, 400), -1)
    for batch, batch_frequencies in enumerate(frequencies):
        labels = rng.choice(3, (30, 1), p=batch_frequencies)
        table[30 * batch : 30 * batch + 30, 2 * batch : 2 * batch + 2] = labels
    correlation = estimate_intraclass_correlation(build_vote_matrix(table))
    assert correlation == pytest.approx(expected, rel=0.15, abs=0.005)


def test_bias_level_separates_uniform_from_biased_errors():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1000)
    is_wrong = rng.random((1000, 6)) < 0.3
    uniform = (y[:, None] + is_wrong * rng.integers(1, 3, is_wrong.shape)) % 3
    biased = np.where(is_wrong, np.arange(6) % 3, y[:, None])
    assert compute_bias_level(build_vote_matrix(uniform), np.eye(3)[:, y]) < -6.5
    assert compute_bias_level(build_vote_matrix(biased), np.eye(3)[:, y]) > -3


@pytest.mark.parametrize("frequencies", [(0.98, 0.01, 0.01), (0.3, 0.3, 0.4)])
def test_calibration_lowers_confidence_and_never_changes_label(frequencies):
    proba = softmax(3 * np.random.default_rng(0).normal(size=(3, 5000)), axis=0)
    calibration = SharedErrorCalibration(
        np.array(frequencies)[:, None], 10.0, np.array([30, 1, -1])
    )
    calibrated = calibration.calibrate(proba)
    np.testing.assert_array_equal(calibrated.argmax(axis=0), proba.argmax(axis=0))
    np.testing.assert_allclose(calibrated.sum(axis=0), 1)
    assert calibrated.max(axis=0).mean() < proba.max(axis=0).mean() - 0.1
