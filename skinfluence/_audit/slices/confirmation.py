"""The two tests that a selected slice must pass, on validation rows that the search did not read.

The refit without it must improve the held-out predictions. Dropping correct rows can do that too,
through the class proportions or the penalty, so the slice's labels must also differ from trusted
ones. The largest p-value of tests that must all pass is a p-value for the union of their null
hypotheses (Berger, 1982).
"""

import numpy as np
from scipy.special import ndtri_exp
from scipy.stats import norm, rankdata

from ..._utils.typing import Array
from .conditions import Conjunction, remove_label_conditions
from .state import Candidate, SearchState
from .statistics import compute_decrease_p_value, compute_excess_statistic

SIGNIFICANCE_LEVEL = 0.05


def compute_p_value(state: SearchState, candidate: Candidate, predictions: list[Array]) -> float:
    """Return the slice's p-value, or a lower bound on it that exceeds `SIGNIFICANCE_LEVEL`.

    `predictions` are those of the reference model, for each output.
    """
    label_p_value = float(
        norm.sf(compute_label_score(state, candidate, predictions, state.is_held_out))
    )
    if label_p_value > SIGNIFICANCE_LEVEL:
        return label_p_value
    return max(label_p_value, _compute_refit_p_value(state, candidate))


def _compute_refit_p_value(state: SearchState, candidate: Candidate) -> float:
    """Test that the refit improves the held-out predictions; 1 unless it lowers their loss.

    With residuals r and changes d in the predictions, a step towards the refit changes the squared
    error at the rate ``-2 r d``. Its mean is zero if the refit adds nothing (Harvey, Leybourne and
    Newbold, 1998). The change in loss has a positive mean in that case, so a test of its mean
    against zero needs about four times the rows.
    """
    loss_changes = candidate.loss_changes[state.is_held_out]
    if not loss_changes.mean() < 0:
        return 1.0
    if state.problem.compute_residuals is None:
        return compute_decrease_p_value(loss_changes)
    before, after = state.compute_residuals(candidate.mask)
    return compute_decrease_p_value((before * (after - before)).sum(axis=1)[state.is_held_out])


def compute_label_score(
    state: SearchState, candidate: Candidate, predictions: list[Array], is_trusted: Array
) -> float:
    """Return the z-score of the evidence that the slice's labels are wrong.

    `is_trusted`, (t,), marks the validation rows to compare with. The search has seen the training
    labels, so the score is corrected for the number of conjunctions that the description length
    implies.
    """
    conjunction = candidate.conjunction
    if any(term.source == "metadata" for term in conjunction):
        return _compare_with_training_rows(state, conjunction, predictions)
    is_trusted = np.pad(is_trusted, (state.train_count, 0))
    return _compare_with_trusted_rows(state, conjunction, predictions, is_trusted)


def _compare_with_trusted_rows(
    state: SearchState, conjunction: Conjunction, predictions: list[Array], is_trusted: Array
) -> float:
    """Score a slice on features and labels against the validation rows of `is_trusted`, (N,).

    Those may be sampled by other features or in other class proportions. So the slice's labels
    must differ from theirs both given the region and given the class.
    """
    is_active, single_stratum = state.is_active, np.zeros_like(state.strata)
    region = remove_label_conditions(conjunction)
    is_region = state.index.compute_mask(region or conjunction)
    is_peer = is_trusted & is_region
    length = sum(_get_lengths(state, conjunction))
    if region:
        values = state.proposer.compute_log_ratios(predictions, is_region & is_active)
    else:
        values = state.proposer.compute_errors(predictions)
        if not is_peer.any():
            # A sentinel target lies beyond all trusted ones, a tail that takes no search to find.
            is_peer, length = is_trusted, 0.0
    region_score, _ = compute_excess_statistic(
        values, is_active & is_region, is_peer, single_stratum
    )
    score, train_share = compute_excess_statistic(
        values * is_region, is_active, is_trusted, state.strata
    )
    # Only the training rows' share of the noise was open to selection. Its bias is the typical
    # maximum of that many normal variables.
    maximum = max(norm.isf(np.exp(-length)), 0.0)
    return float(min(score - maximum * np.sqrt(train_share), region_score))


def _compare_with_training_rows(
    state: SearchState, conjunction: Conjunction, predictions: list[Array]
) -> float:
    """Score a slice on metadata, which validation rows lack, against the other training rows.

    A source with correct labels may have unusual features, or unusual class proportions. So its
    labels must disagree with the reference both given the features and given the class.
    """

    def compare_rows(values: Array, terms: Conjunction, strata: Array, length: float) -> float:
        visible_terms = tuple(term for term in terms if term.source != "metadata")
        is_pool = state.is_active & state.index.compute_mask(visible_terms)
        mask = state.index.compute_mask(terms)
        score, _ = compute_excess_statistic(values, is_pool & mask, is_pool & ~mask, strata)
        # A Bonferroni correction, in logarithms so that large scores stay distinct.
        return float(-ndtri_exp(min(norm.logsf(score) + length, 0.0)))

    errors = state.proposer.compute_errors(predictions)
    length = sum(_get_lengths(state, conjunction))
    if not any(state.problem.class_counts):
        return compare_rows(rankdata(errors), conjunction, state.strata, length)
    expected_errors = sum(1 - (probabilities**2).sum(axis=1) for probabilities in predictions)
    region, single_stratum = remove_label_conditions(conjunction), np.zeros_like(state.strata)
    # The first test pays for the choice of the source, so the second pays only for the rest.
    sources = tuple(term for term in conjunction if term.source == "metadata")
    other_length = length - min(_get_lengths(state, sources))
    return min(
        compare_rows(errors - expected_errors, region, single_stratum, length),
        compare_rows(rankdata(errors), conjunction, state.strata, other_length),
    )


def _get_lengths(state: SearchState, conjunction: Conjunction) -> list[float]:
    return [state.index.description_lengths[term.name] for term in conjunction]
