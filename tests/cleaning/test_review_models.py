"""The posterior updates from reviewed labels, against dense algebra and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.special import expit, logit, softmax
from sklearn.metrics.pairwise import rbf_kernel

from skinfluence._cleaning.class_noise.class_scores import ClassScores
from skinfluence._cleaning.class_noise.kernel import KernelFeatures, RBFKernel
from skinfluence._cleaning.class_noise.likelihood import NoisyLikelihood
from skinfluence._cleaning.class_noise.prior import compute_label_posterior
from skinfluence._cleaning.class_noise.random_noise import RandomNoiseModel
from skinfluence._cleaning.class_noise.random_noise_update import (
    RandomNoiseUpdater,
    _JointLikelihood,
)
from skinfluence._cleaning.class_noise.systematic_noise import _SystematicNoiseRegression
from skinfluence._cleaning.class_noise.transition_matrix import build_uniform_transition_matrix
from skinfluence._cleaning.posterior import LabelPosterior, compute_entry_log_proba
from skinfluence._cleaning.review.error_rate import (
    estimate_corrections_only_proba,
    fit_gross_error_rate,
)
from skinfluence._cleaning.review.model_averaging import compute_true_entry_mask


def draw_labels(class_count, row_count, flip_rate=0.2):
    """Return logits, the true classes that follow them, and labels with random flips."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(class_count, row_count))
    true_labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    other_labels = (true_labels + rng.integers(1, class_count, row_count)) % class_count
    return (
        logits,
        true_labels,
        np.where(rng.random(row_count) < flip_rate, other_labels, true_labels),
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_kernel_equals_rbf_kernel_of_normalized_rows(container):
    X = np.random.default_rng(0).normal(3, 1, (40, 5)) * [1, 1, 1, 1, 100]
    variances = X.var(axis=0)
    Z = (X - X.mean(axis=0)) * np.sqrt(np.minimum(1, 30 * np.median(variances) / variances))
    norms = np.linalg.norm(Z, axis=1)
    Z /= np.maximum(norms, np.sqrt(np.mean(norms**2)))[:, None]
    kernel, row_indices = RBFKernel(container(X)), np.array([3, 7, 20])
    assert_allclose(
        kernel.compute_kernel_matrix(slice(None), row_indices),
        rbf_kernel(Z, Z[row_indices], gamma=1),
    )
    features = KernelFeatures([(2.0, kernel)], row_indices).transform(row_indices)
    assert_allclose(features @ features.T, 4 * rbf_kernel(Z[row_indices], gamma=1))


@pytest.mark.parametrize("class_count", [2, 4, 20])
def test_systematic_regression_gradient_and_predictions_are_consistent(class_count):
    logits, true_labels, given_labels = draw_labels(class_count, 300)
    prior = compute_label_posterior(
        RandomNoiseModel(given_labels, class_count, np.ones(len(given_labels), bool)).fit(logits),
        "any",
    )
    row_indices = np.arange(0, 300, 30)
    features = KernelFeatures([(1.0, RBFKernel(logits.T))], row_indices)
    regression = _SystematicNoiseRegression(
        prior,
        row_indices,
        compute_true_entry_mask(prior, row_indices, true_labels[row_indices]),
        features,
    )
    _, coefficients = regression.fit(1.0)
    coefficients = coefficients + np.random.default_rng(0).normal(0, 0.3, len(coefficients))
    expected = approx_fprime(
        coefficients, lambda x: regression.compute_loss_and_gradient(x, 0.5)[0], 1e-7
    )
    assert_allclose(regression.compute_loss_and_gradient(coefficients, 0.5)[1], expected, atol=1e-4)
    assert_allclose(
        regression.predict_log_proba(coefficients)[:, row_indices],
        regression._predict_reviewed_log_proba(coefficients),
    )


def test_joint_likelihood_gradient_matches_finite_differences():
    logits, true_labels, given_labels = draw_labels(3, 200)
    scores = ClassScores.from_logits(logits, given_labels)
    reviewed_scores = scores.select_rows(np.arange(30))
    likelihood = _JointLikelihood(
        scores,
        NoisyLikelihood(scores, build_uniform_transition_matrix(scores), 4.0),
        NoisyLikelihood(reviewed_scores, build_uniform_transition_matrix(reviewed_scores)),
        reviewed_scores.classes == true_labels[:30],
    )
    params = np.array([0.3, 0.1, -0.2, 0.4, -1, -2, -3])
    expected = approx_fprime(
        params, lambda x: likelihood.compute_log_posterior_and_gradient(x)[0], 1e-7
    )
    assert_allclose(likelihood.compute_log_posterior_and_gradient(params)[1], expected, atol=1e-3)


def test_review_of_top_suspects_gives_unbiased_random_posterior():
    logits, true_labels, given_labels = draw_labels(2, 5000)
    noise_fit = RandomNoiseModel(given_labels, 2, np.ones(len(given_labels), bool)).fit(logits)
    row_indices = np.argsort(noise_fit.calibrated_proba[0])[:300]
    hypothesis = RandomNoiseUpdater(noise_fit).fit(
        row_indices, noise_fit.scores.classes[:, row_indices] == true_labels[row_indices]
    )
    true_proba = softmax(logits, axis=0)[given_labels, np.arange(5000)]
    expected = 0.2 * (1 - true_proba) / (0.2 * (1 - true_proba) + 0.8 * true_proba)
    assert np.abs(np.exp(hypothesis.log_proba[1]) - expected).mean() < 0.03


def make_target_posterior(log_odds):
    shape = 2, len(log_odds)
    classes = np.broadcast_to(np.arange(2)[:, None], shape)
    return LabelPosterior(
        2, classes, np.zeros(shape), compute_entry_log_proba(log_odds), np.zeros(shape)
    )


def test_gross_error_shift_is_recovered_despite_small_errors():
    rng = np.random.default_rng(0)
    log_odds = rng.uniform(-5, 2, 3000)
    is_wrong = (rng.random(3000) < expit(log_odds - 1.5)) | (rng.random(3000) < 0.2)
    hypothesis = fit_gross_error_rate(make_target_posterior(log_odds), np.arange(3000), is_wrong)
    assert_allclose(logit(np.exp(hypothesis.log_proba[1])), log_odds - 1.5, atol=0.3)


@pytest.mark.parametrize(("wrong_count", "expected"), [(40, 1), (30, 0)])
def test_list_of_corrections_is_recognized(wrong_count, expected):
    prior = make_target_posterior(np.zeros(40))
    proba = estimate_corrections_only_proba(prior, np.arange(40), np.arange(40) < wrong_count)
    assert round(proba) == expected
