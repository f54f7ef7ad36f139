"""Compute each class label's probability of being wrong before a review, from a `RandomNoiseFit`.

The errors of annotators, rules and language models mostly depend on the input. The data cannot
distinguish those from class overlap, so ``noise="any"`` uses a logistic regression that was fitted
to data sets with real errors. `ErrorFeatures` defines its inputs.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import entr, expit, log_expit, logit

from ..._utils.arrays import TINY, safe_divide
from ..._utils.typing import Array
from ..posterior import LabelPosterior, apply_score_floor, compute_entry_log_proba
from .class_scores import ClassScores
from .random_noise import RandomNoiseFit

NoiseKind = Literal["any", "random"]
# "auto" starts as "random", and allows systematic errors once a review has found any error.
NoiseKindOrAuto = Literal["any", "random", "auto"]

# The regression's coefficients, in the order of `ErrorFeatures`, and its intercept. The suite
# ``prior`` of benchmarks/real_labels.py fits them and the threshold on the development sets.
_COEFFICIENTS = (0.94, -0.89, 5.34, 5.08, 1.09, -8.44)
_INTERCEPT = -1.67
# A review starts from a regression without the terms for random noise and for the margin's
# deviation. The priors of `systematic_noise` were chosen with it.
_SYSTEMATIC_COEFFICIENTS = (0.99, 0.0, 2.54, 1.86, 0.0, 0.0)
_SYSTEMATIC_INTERCEPT = -1.53
# Under ``noise="any"``, a score above this is flagged. On the development sets, it flags 15%
# fewer trusted labels than cleanlab does.
_FLAG_THRESHOLD = 0.305
# Scores that are capped below that threshold keep their order by this slope on the margin.
_CAP_SLOPE = 0.05
# The exponent α on the class frequencies in the margin (a heuristic). At 0, every row of a rare
# class would be flagged. At 1, the many errors from a large class to a small one would rank no
# higher than the few in the other direction.
_FREQUENCY_POWER = 0.75
# Keeps the logarithm of the margins' standard deviation finite for a model at chance.
_MARGIN_SD_OFFSET = 0.1
# A gain in log likelihood over the class frequencies that may be due to chance (a heuristic).
_CHANCE_LOG_LIKELIHOOD_GAIN = 5.0
# The prior log-odds that the model has any signal. Its posterior probability scales the odds.
_SIGNAL_LOG_ODDS = -2.0
# A class with fewer unflagged rows counts as not learnt by the model (a heuristic).
_MIN_UNFLAGGED_ROWS = 5
# The model's log probabilities are clipped here, since lower values add no information.
_MIN_LOG_PROBA = -12.0


class ErrorFeatures(NamedTuple):
    """The predictors of a wrong label. With p the calibrated probabilities and π their means:

    - `margin`, (n,): ``max_{k ≠ label} log(p_k / π_k^α) − log(p_label / π_label^α)``, in standard
      deviations over the rows, where α is `_FREQUENCY_POWER`.
      Standardising removes the flattening of p by the noise itself.
    - `log_margin_sd`: ``log(sd + _MARGIN_SD_OFFSET)`` of that standard deviation. A linear term
      would suppress every flag of an accurate model, whose deviation is large.
    - `disagreement`: ``1/2 − mean(p_label)``.
    - `pseudo_r2`: McFadden's, ``1 − log loss / entropy of π``.
    - `random_error_proba`, (n,): the probability that random noise made the label wrong.
    - `overlap_evidence`, (n,): ``(1 − random_error_proba) √G``, where G is the expected gain in log
      likelihood per row that random noise brings. Where such noise is evident, a disagreement
      that it does not explain is more likely an overlap of the classes.

    `margin` and `disagreement` are multiplied by ``g / (g + _CHANCE_LOG_LIKELIHOOD_GAIN)``, where
    g is the model's gain in log likelihood over π. They vanish for a model that is at chance.
    """

    margin: Array
    log_margin_sd: float
    disagreement: float
    pseudo_r2: float
    random_error_proba: Array
    overlap_evidence: Array

    def to_matrix(self) -> Array:
        """Return the features as columns, (n, 6)."""
        return np.column_stack(np.broadcast_arrays(*self))


def check_noise_kind(noise: object) -> None:
    if not isinstance(noise, str) or noise not in ("any", "random"):
        raise ValueError(f"noise must be 'any' or 'random'; got {noise!r}.")


def compute_label_posterior(
    noise_fit: RandomNoiseFit,
    noise: NoiseKind,
    column_count: int = 1,
    annotator_shifts: Array | float = 0.0,
) -> LabelPosterior:
    """Return the posterior before any review, for one of the `column_count` columns of y.

    `annotator_shifts`, (n,), are added to the log-odds before any cap. Capped scores lie just below
    the flag threshold, so a negligible shift would otherwise flag them.
    """
    if noise == "random":
        log_odds = compute_random_error_log_odds(noise_fit) + annotator_shifts
        return _build_posterior(noise_fit, log_odds, 0.0)
    features = compute_error_features(noise_fit)
    log_odds = features.to_matrix() @ _COEFFICIENTS + _INTERCEPT
    log_odds += log_expit(compute_model_gain_and_pseudo_r2(noise_fit)[0] + _SIGNAL_LOG_ODDS)
    # A label that the model favours is not flagged, however noisy the other labels are.
    margin = features.margin + annotator_shifts
    max_excess = np.where(margin > 0, np.inf, _CAP_SLOPE * margin)
    log_odds = np.minimum(log_odds + annotator_shifts, logit(_FLAG_THRESHOLD) + max_excess)
    return _build_any_noise_posterior(noise_fit, log_odds, column_count, annotator_shifts)


def build_systematic_prior(noise_fit: RandomNoiseFit, column_count: int) -> LabelPosterior:
    """Return the probabilities from which a review learns systematic noise."""
    noise_fit = noise_fit._replace(noise_model_proba=0.0)
    log_odds = compute_error_features(noise_fit).to_matrix() @ _SYSTEMATIC_COEFFICIENTS
    return _build_any_noise_posterior(noise_fit, log_odds + _SYSTEMATIC_INTERCEPT, column_count)


def _build_any_noise_posterior(
    noise_fit: RandomNoiseFit,
    row_log_odds: Array,
    column_count: int,
    annotator_shifts: Array | float = 0.0,
) -> LabelPosterior:
    """Divide the odds of a wrong row among the columns of y, and apply the floor and the cap."""
    min_log_odds = compute_random_error_log_odds(noise_fit)
    log_odds = np.maximum(row_log_odds - np.log(column_count), min_log_odds + annotator_shifts)
    flag_log_odds = float(logit(_FLAG_THRESHOLD))
    log_odds = _cap_rare_class_flags(log_odds, flag_log_odds, min_log_odds > 0, noise_fit.scores)
    return _build_posterior(noise_fit, log_odds, flag_log_odds)


def _build_posterior(
    noise_fit: RandomNoiseFit, log_odds: Array, flag_log_odds: float
) -> LabelPosterior:
    """Distribute each label's probability of being wrong over the other classes."""
    scores = noise_fit.scores
    log_odds = _discount_unlearned_classes(log_odds, flag_log_odds, scores)

    # Given an error, the true class follows the random-noise posterior with the probability that
    # random noise caused it, and otherwise the calibrated model.
    random_noise_proba = noise_fit.noise_model_proba * noise_fit.posterior_proba[1:]
    model_proba = noise_fit.calibrated_proba[1:] / noise_fit.calibrated_proba[1:].sum(axis=0)
    class_proba = random_noise_proba + _compute_no_random_error_proba(noise_fit) * model_proba
    log_proba = compute_entry_log_proba(log_odds, np.log(class_proba / class_proba.sum(axis=0)))
    return LabelPosterior(
        scores.n_classes,
        scores.classes,
        scores.log_counts,
        log_proba,
        compute_clipped_class_log_proba(noise_fit.calibrated_proba, scores.log_counts),
        flag_log_odds=flag_log_odds,
    )


def compute_random_error_log_odds(noise_fit: RandomNoiseFit) -> Array:
    """Compute each label's log-odds of being wrong under random noise alone, (n,)."""
    noise_proba = noise_fit.noise_model_proba
    log_error_proba = np.log(_compute_random_error_proba(noise_fit) + TINY)
    log_odds = log_error_proba - np.log(_compute_no_random_error_proba(noise_fit))
    other_class_proba = (
        noise_proba * noise_fit.denoised_proba[1:]
        + (1 - noise_proba) * noise_fit.calibrated_proba[1:]
    )
    return apply_score_floor(log_odds, other_class_proba.sum(axis=0))


def compute_error_features(noise_fit: RandomNoiseFit) -> ErrorFeatures:
    """Compute the inputs of the ``noise="any"`` regression; `ErrorFeatures` has the formulas."""
    scores = noise_fit.scores
    frequencies = np.maximum(_compute_class_frequencies(noise_fit), 1 / len(scores.labels))
    log_lift = compute_clipped_class_log_proba(noise_fit.calibrated_proba, scores.log_counts)
    log_lift -= _FREQUENCY_POWER * np.log(frequencies)[scores.classes]
    margin = log_lift[1:].max(axis=0) - log_lift[0]
    gain, pseudo_r2 = compute_model_gain_and_pseudo_r2(noise_fit)
    significance = gain / (gain + _CHANCE_LOG_LIKELIHOOD_GAIN)
    expected_noise_gain = noise_fit.noise_model_proba * noise_fit.noise_log_likelihood_gain
    return ErrorFeatures(
        margin=significance * safe_divide(margin, margin.std()),
        log_margin_sd=np.log(margin.std() + _MARGIN_SD_OFFSET),
        disagreement=significance * (0.5 - noise_fit.calibrated_proba[0].mean()),
        pseudo_r2=pseudo_r2,
        random_error_proba=_compute_random_error_proba(noise_fit),
        overlap_evidence=_compute_no_random_error_proba(noise_fit)
        * np.sqrt(expected_noise_gain / len(noise_fit.sample_indices)),
    )


def compute_model_gain_and_pseudo_r2(noise_fit: RandomNoiseFit) -> tuple[float, float]:
    """Return the gain in log likelihood over the class frequencies, and McFadden's pseudo-R²."""
    baseline_loss = len(noise_fit.scores.labels) * entr(_compute_class_frequencies(noise_fit)).sum()
    gain = max(0.0, baseline_loss + np.log(noise_fit.calibrated_proba[0]).sum())
    return gain, gain / (baseline_loss + TINY)


def compute_clipped_class_log_proba(entry_proba: Array, log_counts: Array) -> Array:
    """Compute each entry's log probability per class, (E, n), clipped at `_MIN_LOG_PROBA`."""
    return np.maximum(np.log(entry_proba) - log_counts, _MIN_LOG_PROBA)


def _compute_class_frequencies(noise_fit: RandomNoiseFit) -> Array:
    """Return π, (C,). Calibration makes it the labels' frequencies, unless a class is absent."""
    return noise_fit.scores.sum_by_class(noise_fit.calibrated_proba) / len(noise_fit.scores.labels)


def _cap_rare_class_flags(
    log_odds: Array, flag_log_odds: float, is_random_error: Array, scores: ClassScores
) -> Array:
    """Lower a rare class's log-odds until at most a quarter of its rows are flagged.

    A class is rare if it has under half the mean class size. Its labels have low predicted
    probabilities even when they are correct. The cap is raised to the number of its rows in
    `is_random_error`, if that is larger.
    """
    counts = np.bincount(scores.labels, minlength=scores.n_classes)
    max_flags = np.maximum(counts // 4, scores.sum_by_label(is_random_error)).astype(np.intp)
    is_rare = counts < counts.mean() / 2
    log_odds = log_odds.copy()
    for class_index in np.flatnonzero(
        is_rare & (scores.sum_by_label(log_odds > flag_log_odds) > max_flags)
    ):
        is_member = scores.labels == class_index
        log_odds[is_member] -= np.sort(log_odds[is_member])[-1 - max_flags[class_index]]
        # The first row beyond the cap must stay below the threshold despite rounding.
        log_odds[is_member] += flag_log_odds - 1e-9
    return log_odds


def _discount_unlearned_classes(
    log_odds: Array, flag_log_odds: float, scores: ClassScores
) -> Array:
    """Scale down the scores of each class with fewer than `_MIN_UNFLAGGED_ROWS` unflagged rows.

    The model contradicts such a class's labels whether or not they are wrong, as when the class is
    too small to learn.
    """
    unflagged_counts = scores.sum_by_label(log_odds <= flag_log_odds)
    factor = (np.maximum(unflagged_counts, 0.1) / _MIN_UNFLAGGED_ROWS)[scores.labels]
    discounted = logit(np.minimum(factor, 1) * expit(log_odds) + TINY)
    return np.where(factor < 1, discounted, log_odds)


def _compute_random_error_proba(noise_fit: RandomNoiseFit) -> Array:
    return noise_fit.noise_model_proba * noise_fit.posterior_proba[1:].sum(axis=0)


def _compute_no_random_error_proba(noise_fit: RandomNoiseFit) -> Array:
    """Compute ``1 − _compute_random_error_proba`` without cancellation."""
    noise_proba = noise_fit.noise_model_proba
    return (1 - noise_proba) + noise_proba * noise_fit.posterior_proba[0]
