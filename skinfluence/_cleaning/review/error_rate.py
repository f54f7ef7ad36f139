"""Estimate the error rate from which labels a review changed.

With x a row's log-odds of being wrong before the review,

    P(the review changes the label) = ε + (1 − ε) expit(x + a)

The shift a applies to all other rows. ε is the rate of errors that x does not reflect.
"""

import numpy as np
from scipy.special import expit, log_softmax, logit, logsumexp, softmax

from ..._utils.typing import Array, IndexArray
from ..posterior import LabelPosterior, NoiseHypothesis, compress_tails, compute_entry_log_proba

# The posterior is integrated over a grid. The shift's prior is normal, and ε's is log-uniform.
# The largest shift leaves an ordinary row below a score of 1/2, however common errors are.
_LOG_ODDS_SHIFT_GRID = np.arange(-12, 4.5, 0.5)
_SHIFT_SD = 2.5
_UNDETECTABLE_ERROR_RATE_GRID = np.geomspace(0.003, 0.97, 40)
# Heuristic values for the prior probability that a review lists only corrections, and for the
# fraction of the labels in such a list that are wrong.
_CORRECTIONS_ONLY_PROBA = 0.2
_CORRECTIONS_WRONG_FRACTION = 0.99


def fit_gross_error_rate(
    prior: LabelPosterior, row_indices: IndexArray, is_wrong: Array
) -> NoiseHypothesis:
    """Shift the log-odds of numeric targets by the posterior mean of a.

    `is_wrong`, (m,), is True where the target at `row_indices` was corrected. Here ε represents
    errors too small to show in a residual, which change no other row's score.
    """
    log_odds = compress_tails(prior.log_odds)
    log_joint = _compute_shift_log_joint(
        log_odds[row_indices], is_wrong, _UNDETECTABLE_ERROR_RATE_GRID
    )
    shift = softmax(log_joint) @ _LOG_ODDS_SHIFT_GRID
    return NoiseHypothesis(compute_entry_log_proba(log_odds + shift), logsumexp(log_joint), False)


def estimate_corrections_only_proba(
    prior: LabelPosterior, row_indices: IndexArray, is_wrong: Array
) -> float:
    """Return the probability that the reviewed `row_indices` were listed because they are wrong."""
    log_odds = compress_tails(prior.log_odds[row_indices])
    sample_log_likelihood = logsumexp(
        _compute_shift_log_joint(log_odds, is_wrong, _UNDETECTABLE_ERROR_RATE_GRID[:1])
    )
    fraction = _CORRECTIONS_WRONG_FRACTION
    corrections_log_likelihood = np.log(np.where(is_wrong, fraction, 1 - fraction)).sum()
    return float(
        expit(logit(_CORRECTIONS_ONLY_PROBA) + corrections_log_likelihood - sample_log_likelihood)
    )


def _compute_shift_log_joint(
    log_odds: Array, is_wrong: Array, undetectable_error_rates: Array
) -> Array:
    """Compute ``log P(a, is_wrong)`` for each a in `_LOG_ODDS_SHIFT_GRID`.

    ε is marginalised uniformly over `undetectable_error_rates`. `log_odds` and `is_wrong` are (m,).
    """
    log_likelihoods = []
    for rate in undetectable_error_rates:
        unchanged_proba = (1 - rate) * expit(-log_odds - _LOG_ODDS_SHIFT_GRID[:, None])
        log_likelihoods.append(
            np.log(np.where(is_wrong, 1 - unchanged_proba, unchanged_proba)).sum(axis=1)
        )
    log_prior = log_softmax(-((_LOG_ODDS_SHIFT_GRID / _SHIFT_SD) ** 2) / 2)
    return log_prior + logsumexp(log_likelihoods, axis=0) - np.log(len(undetectable_error_rates))
