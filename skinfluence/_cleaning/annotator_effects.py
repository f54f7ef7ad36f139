"""Adjust each row's score by the other rows of the annotator who labelled it.

An effect θ multiplies the odds of an error by ``exp θ`` in every row of a group, such as an
annotator's rows. Let s be a row's score, and e the mean score of comparable rows: its *stratum*.
By Bayes' rule, the likelihood of θ relative to θ = 0 is

    L(θ) = (1 − s + s exp θ) / (1 − e + e exp θ)

A reviewed row has s = 1 if it was corrected, and s = 0 if it was confirmed. The mean of L over a
stratum is 1, so ids that are independent of the scores give no evidence, even if the scores are
miscalibrated. The effects are normal about 0, with a standard deviation τ that is inferred from all
groups. A row's log-odds are shifted by the posterior mean of θ, given all rows but itself.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from .._utils.arrays import TINY, safe_divide
from .._utils.indexing import check_annotator_ids
from .._utils.typing import Array, IndexArray
from .posterior import LabelPosterior

# θ is integrated over this grid. Its largest value cannot raise a score of 0.05, the most that
# `apply_score_floor` gives without evidence of noise, above 1/2.
_EFFECT_GRID = np.linspace(-2.8, 2.8, 15)
# The positive values of τ, and the prior probabilities of τ = 0 and of each of them. They are
# heuristics, chosen on the development sets of benchmarks/real_annotator_ids.py: a larger τ ranked
# the errors worse, and less probability at 0 let random ids change the ranking of small data sets.
_EFFECT_SDS = np.array([0.35, 0.7, 1.05])
_EFFECT_SD_PRIOR = np.array([0.7, 0.1, 0.1, 0.1])
# The number of quantile bins of the model's confidence (a heuristic).
_CONFIDENCE_BIN_COUNT = 10


class AnnotatorIds(NamedTuple):
    # Each row's annotator as an index, or -1 if it is unknown, (n,).
    indices: IndexArray
    # The rows' weights, (n,), or None. A row of weight zero is no evidence about its annotator.
    sample_weight: Array | None


def parse_annotator_ids(
    annotators: Any, row_count: int, index: Any, sample_weight: Array | None = None
) -> AnnotatorIds | None:
    """Validate the user's `annotators`, which may be None, against the rows' pandas `index`."""
    if annotators is None:
        return None
    return AnnotatorIds(check_annotator_ids(annotators, row_count, index), sample_weight)


@dataclass(frozen=True, eq=False)
class AnnotatorEffectModel:
    """The model of the module docstring, on m *annotations*.

    An annotation is a unique pair of a distinct row and an annotator. So copies count once for each
    of their annotators, and get the mean of those annotators' shifts.
    """

    # Each annotation's distinct row, its annotator, and whether its weight is positive, (m,).
    distinct_row_indices: IndexArray
    annotator_indices: IndexArray
    has_weight: Array
    # Whether each distinct row has a positive weight, (d,).
    distinct_row_has_weight: Array

    @classmethod
    def from_ids(
        cls, annotator_ids: AnnotatorIds, inverse_indices: IndexArray
    ) -> "AnnotatorEffectModel | None":
        """Return the model, or None if there is one annotator, or none with two distinct rows.

        `inverse_indices`, (n,), is each row's index among the distinct rows.
        """
        indices, sample_weight = annotator_ids
        if indices.min() == indices.max():
            return None
        distinct_count = inverse_indices.max() + 1
        pair_ids = np.unique((indices * distinct_count + inverse_indices)[indices >= 0])
        annotator_indices, row_indices = np.divmod(pair_ids, distinct_count)
        has_other_rows = np.bincount(annotator_indices)[annotator_indices] > 1
        if not has_other_rows.any():
            return None
        row_indices = row_indices[has_other_rows]
        annotator_indices = np.unique(annotator_indices[has_other_rows], return_inverse=True)[1]
        has_weight = np.bincount(inverse_indices, sample_weight) > 0
        return cls(row_indices, annotator_indices, has_weight[row_indices], has_weight)

    def estimate_shifts(
        self,
        posterior: LabelPosterior,
        allows_input_dependence: bool,
        reviewed_scores: Array | None = None,
    ) -> Array:
        """Estimate the shift in the log-odds of each distinct row of `posterior`, (d,).

        `reviewed_scores`, (d,), is 1 for a corrected row, 0 for a confirmed one, and otherwise NaN.

        If `allows_input_dependence`, the shift is the annotator's effect among rows of similar
        confidence, plus an effect of the annotator and the label.

        Otherwise `CleanedModel` may act on it, so it must not penalise a specialist. An annotator
        who was assigned hard inputs has no effect among rows of similar predictions, and one who
        was assigned a rare class has none among rows of equal labels. The shift is the smaller of
        those two effects, or 0 if their signs differ (a heuristic).
        """
        scores = expit(posterior.log_odds)
        if reviewed_scores is not None:
            scores = np.where(np.isnan(reviewed_scores), scores, reviewed_scores)
        labels = posterior.classes[0]
        annotators = self.annotator_indices
        predicted_classes, confidence_bins = _discretize_predictions(posterior)
        if allows_input_dependence:
            shifts = self._estimate_effects(scores, confidence_bins, annotators)
            shifts += self._estimate_label_interactions(scores, labels, confidence_bins, shifts)
        else:
            prediction_strata = predicted_classes * _CONFIDENCE_BIN_COUNT + confidence_bins
            by_prediction = self._estimate_effects(scores, prediction_strata, annotators)
            by_label = self._estimate_effects(scores, labels, annotators)
            shifts = np.clip(by_prediction, np.minimum(by_label, 0), np.maximum(by_label, 0))
        shift_sums = np.bincount(self.distinct_row_indices, shifts, len(scores))
        annotation_counts = np.bincount(self.distinct_row_indices, minlength=len(scores))
        return safe_divide(shift_sums, annotation_counts)

    def _estimate_label_interactions(
        self,
        scores: Array,
        labels: IndexArray,
        confidence_bins: IndexArray,
        annotator_effects: Array,
    ) -> Array:
        """Estimate the effect of each annotator and label, beyond `annotator_effects`, (m,).

        It is multiplied by the fraction of the annotator's rows that have another label (a
        heuristic). For an annotator who gives one label only, it would repeat the main effect.
        """
        annotators = self.annotator_indices
        pair_ids = annotators * (labels.max() + 1) + labels[self.distinct_row_indices]
        pair_indices = np.unique(pair_ids, return_inverse=True)[1]
        pair_counts = np.bincount(pair_indices, self.has_weight)[pair_indices]
        annotator_counts = np.bincount(annotators, self.has_weight)[annotators]
        other_label_fractions = 1 - safe_divide(pair_counts, annotator_counts)
        strata = labels * _CONFIDENCE_BIN_COUNT + confidence_bins
        effects = self._estimate_effects(scores, strata, pair_indices, annotator_effects)
        return other_label_fractions * effects

    def _estimate_effects(
        self,
        scores: Array,
        strata: IndexArray,
        group_indices: IndexArray,
        offsets: Array | float = 0.0,
    ) -> Array:
        """Estimate each annotation's θ, (m,), with the likelihood ``L(θ + offsets)``.

        `scores` and `strata` are (d,), and `group_indices` and `offsets` are (m,).
        """
        has_weight = self.distinct_row_has_weight
        score_sums = np.bincount(strata, scores * has_weight)
        # Shrinking these means would attribute the differences between strata to the groups.
        stratum_means = safe_divide(score_sums, np.bincount(strata, has_weight))

        row_indices = self.distinct_row_indices
        odds_increases = np.expm1(_EFFECT_GRID[:, None] + offsets)
        likelihoods = 1 + scores[row_indices] * odds_increases
        likelihoods /= 1 + stratum_means[strata[row_indices]] * odds_increases
        likelihoods[:, ~self.has_weight] = 1
        return compute_loo_effect_means(likelihoods, group_indices)


def compute_loo_effect_means(likelihoods: Array, group_indices: IndexArray) -> Array:
    """Compute the posterior mean of each row's group effect, given all other rows, (m,).

    `likelihoods`, (G, m), holds ``L_i(θ)`` on `_EFFECT_GRID`. For a group g, let

        J_g(τ, θ) = N(θ; 0, τ²) Π_{i in g} L_i(θ)        M_g(τ) = Σ_θ J_g(τ, θ)

    The posteriors are ``P(τ) ∝ prior(τ) Π_g M_g(τ)`` and ``P(θ_g) = Σ_τ P(τ) J_g(τ, θ) / M_g(τ)``.
    Dividing the latter by ``L_i(θ)`` removes the row i, also from P(τ).
    """
    normal_priors = softmax(-((_EFFECT_GRID / _EFFECT_SDS[:, None]) ** 2) / 2, axis=1)
    priors = np.vstack([np.isclose(_EFFECT_GRID, 0), normal_priors])
    group_log_likelihoods = np.array([np.bincount(group_indices, np.log(L)) for L in likelihoods])
    group_likelihoods = softmax(group_log_likelihoods, axis=0)
    marginals = priors @ group_likelihoods + TINY
    sd_proba = softmax(np.log(_EFFECT_SD_PRIOR) + np.log(marginals).sum(axis=1))
    group_posteriors = group_likelihoods * (priors.T @ (sd_proba[:, None] / marginals))
    loo_posteriors = group_posteriors[:, group_indices]
    loo_posteriors /= likelihoods
    return _EFFECT_GRID @ loo_posteriors / loo_posteriors.sum(axis=0)


def _discretize_predictions(posterior: LabelPosterior) -> tuple[IndexArray, IndexArray]:
    """Return each row's predicted class, and the quantile bin of that class's probability.

    For a numeric target, the class is 0 and the bin is that of the predicted target.
    """
    top_entries = posterior.model_log_proba.argmax(axis=0)
    predicted_classes = posterior.classes[top_entries, np.arange(len(top_entries))]
    values = posterior.predicted_targets
    if values is None:
        values = posterior.model_log_proba.max(axis=0)
    bin_edges = np.quantile(values, np.arange(1, _CONFIDENCE_BIN_COUNT) / _CONFIDENCE_BIN_COUNT)
    return predicted_classes, np.searchsorted(bin_edges, values)
