"""Each formula of the noise models, against dense algebra or finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss

from skinfluence._cleaning.class_noise import transition_matrix
from skinfluence._cleaning.class_noise.class_scores import ClassScores
from skinfluence._cleaning.class_noise.likelihood import CleanLikelihood, NoisyLikelihood
from skinfluence._cleaning.class_noise.prior import compute_error_features, compute_label_posterior
from skinfluence._cleaning.class_noise.random_noise import RandomNoiseModel
from skinfluence._cleaning.class_noise.transition_matrix import estimate_transition_matrix
from skinfluence._cleaning.report import compute_union_log_odds


def draw_logits_and_labels(C, n, seed=0, logit_scale=2):
    rng = np.random.default_rng(seed)
    logits = logit_scale * rng.normal(size=(C, n))
    return logits, (logits + rng.gumbel(size=(C, n))).argmax(axis=0)


def scatter_entries_to_classes(scores, entry_values):
    class_values = np.zeros((scores.n_classes, entry_values.shape[1]))
    np.put_along_axis(class_values, scores.classes, entry_values, axis=0)
    return class_values


@pytest.mark.parametrize("C", [3, 20])
@pytest.mark.parametrize("likelihood_kind", ["clean", "noisy", "absent class"])
def test_gradients_equal_finite_differences(likelihood_kind, C):
    rng, (logits, labels) = np.random.default_rng(0), draw_logits_and_labels(C, 200)
    scores = ClassScores.from_logits(
        logits, np.maximum(labels, 1) if likelihood_kind == "absent class" else labels
    )
    params = np.r_[1.3, rng.normal(size=C)]
    if likelihood_kind == "noisy":
        likelihood = NoisyLikelihood(scores, rng.random(scores.values[1:].shape), 16.0)
        params = np.r_[params, rng.normal(-2, 1, C)]
    else:
        likelihood = CleanLikelihood(scores)
    expected = approx_fprime(
        params, lambda p: likelihood.compute_log_posterior_and_gradient(p)[0], 1e-7
    )
    assert_allclose(likelihood.compute_log_posterior_and_gradient(params)[1], expected, atol=1e-3)


def test_posterior_matches_bayes_rule_with_dense_transition_matrix():
    rng, (logits, labels) = np.random.default_rng(0), draw_logits_and_labels(4, 50)
    scores, error_rates = ClassScores.from_logits(logits, labels), rng.uniform(0.05, 0.3, 4)
    transition_proba = rng.random((4, 4)) * (1 - np.eye(4))
    transition = np.diag(1 - error_rates) + error_rates[:, None] * transition_proba
    likelihood = NoisyLikelihood(scores, transition_proba[scores.classes[1:], labels])
    params = np.r_[0.0, np.zeros(4), logit(error_rates)]
    joint = (
        softmax(scatter_entries_to_classes(scores, scores.values), axis=0) * transition[:, labels]
    )
    assert_allclose(
        scatter_entries_to_classes(scores, likelihood.compute_true_class_posterior(params)),
        joint / joint.sum(axis=0),
    )
    assert likelihood.compute_log_likelihood(params) == pytest.approx(
        np.log(joint.sum(axis=0)).sum()
    )


def test_occam_factor_favors_noise_model_for_tight_clusters():
    labels = np.arange(400) % 2
    clustered_logits = np.eye(2)[labels ^ (np.arange(400) < 20)].T * 10
    scores = ClassScores.from_logits(clustered_logits, labels)
    clean_likelihood, noisy_likelihood = (
        CleanLikelihood(scores),
        NoisyLikelihood(scores, np.ones((1, 400))),
    )
    clean_estimate, noisy_estimate = (
        clean_likelihood.maximize_posterior(),
        noisy_likelihood.maximize_posterior(np.r_[1.0, 0, 0, -3, -3]),
    )
    assert clean_estimate.log_posterior == pytest.approx(noisy_estimate.log_posterior, abs=0.5)
    assert (
        noisy_likelihood.compute_log_occam_factor(noisy_estimate)
        > clean_likelihood.compute_log_occam_factor(clean_estimate) + 1
    )


def test_sampled_entries_estimate_sum_over_all_classes():
    logits, labels = draw_logits_and_labels(300, 2000, logit_scale=1)
    scores = ClassScores.from_logits(logits, labels)
    assert scores.values.shape == (13, 2000)
    assert all(len(set(column)) == 13 for column in scores.classes.T)
    assert_allclose(np.exp(scores.log_counts).sum(axis=0), 300)
    totals = np.exp(np.take_along_axis(logits, scores.classes, 0) + scores.log_counts).sum(axis=0)
    assert np.mean(totals / np.exp(logits).sum(axis=0)) == pytest.approx(1, abs=0.03)


def test_transition_matrix_excludes_row_from_own_counts(monkeypatch):
    monkeypatch.setattr(transition_matrix, "_PRIOR_CONCENTRATIONS", (0.3,))
    # Class 0 is mistaken for 1 forty times, and for 2 once.
    labels = np.array([1] * 40 + [2, 0])
    scores = ClassScores.from_logits(np.zeros((3, 42)), labels)
    transition_proba = scatter_entries_to_classes(
        scores, np.vstack([np.zeros(42), estimate_transition_matrix(scores, scores.classes == 0)])
    )
    # None of the 40 other errors has the label 2, whose smoothed count is 1 + 5 out of 41 + 10.
    assert transition_proba[0, 40] == pytest.approx(0.3 * 6 / 51 / (40 + 0.3))
    assert transition_proba[0, 0] == pytest.approx((39 + 0.3 * 45 / 51) / (40 + 0.3))


def test_error_features_match_formulas():
    logits, labels = draw_logits_and_labels(2, 3000)
    labels *= np.arange(3000) % 3 > 0
    noise_fit = RandomNoiseModel(labels, 2, np.ones(len(labels), bool)).fit(logits)
    proba, class_frequencies = (
        scatter_entries_to_classes(noise_fit.scores, noise_fit.calibrated_proba),
        np.bincount(labels) / 3000,
    )
    features = compute_error_features(noise_fit)
    label_proba = proba[labels, np.arange(3000)]
    margin = 0.75 * logit(class_frequencies[labels]) - logit(label_proba)
    entropy = log_loss(labels, np.tile(class_frequencies, (3000, 1)))
    gain = 3000 * (entropy - log_loss(labels, proba.T))
    significance = gain / (gain + 5)
    assert_allclose(features.margin, significance * margin / margin.std(), atol=0.01)
    expected = significance * (0.5 - label_proba.mean())
    assert features.disagreement == pytest.approx(expected, abs=1e-3)
    assert features.pseudo_r2 == pytest.approx(gain / 3000 / entropy, abs=1e-3)
    for noise in ("any", "random"):
        assert_allclose(np.exp(compute_label_posterior(noise_fit, noise).log_proba).sum(axis=0), 1)


def test_union_log_odds_match_product_formula():
    log_odds = np.random.default_rng(0).normal(size=(3, 20))
    assert_allclose(expit(compute_union_log_odds(log_odds)), 1 - expit(-log_odds).prod(axis=0))
    infinite_log_odds = np.array([[np.inf, -np.inf], [-np.inf, -np.inf]])
    assert_array_equal(compute_union_log_odds(infinite_log_odds), [np.inf, -np.inf])
