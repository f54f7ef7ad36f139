"""The candidates of top-k rankings, with their values and calibrated error bounds.

There are t rankings, such as one per test row. Each orders the rows by a *score* (the value, its
negative or its magnitude) and *lists* the k highest. Only M candidates per ranking are tracked, so
arrays are (t, M). A *contender* is an unlisted candidate whose error bound allows it to enter the
top k. A ranking has converged when each listed value is accurate, and no inaccurate contender
remains.

A value has two sources of error. That of the model's Newton step is removed by a refit of the
model. That of the transformers' effect is removed only by a refit of the whole estimator.
"""

from typing import Literal, NamedTuple

import numpy as np

from ..._utils.arrays import safe_divide
from ..._utils.typing import Array, IndexArray

RankingKind = Literal["both", "harmful", "helpful"]

# The tolerance on a listed value is 2%. It has converged once the bound on the model's error, and
# the sum of both bounds, are below these fractions of it.
_CONVERGED_RELATIVE_ERROR = 0.01
_CONVERGED_TOTAL_RELATIVE_ERROR = 0.015
# After this many refits in a ranking, its bounds are scaled by _SAFETY_FACTOR times the largest
# observed ratio of error to bound, but by no less than _MIN_BOUND_SCALE.
_MIN_CALIBRATION_REFITS = 6
_SAFETY_FACTOR = 2.0
_MIN_BOUND_SCALE = 0.1
# Heuristic: the weight of an overestimated score's error in the bounds on score increases.
_OVERESTIMATE_ERROR_WEIGHT = 0.2
# Heuristic: the cosine between a step's error and a test row's gradient is heavy-tailed, so
# `direction_bound` shrinks only once the calibrated scale is below the inverse of this factor.
_DIRECTION_BOUND_TAIL_FACTOR = 4
# Over budget, this many refits of unlisted candidates alone calibrate the score increase bounds.
_UNLISTED_CALIBRATION_REFITS = 20
# Heuristic: refits scale `transformer_bound` up until it covers this fraction of their errors.
_TRANSFORMER_BOUND_COVERAGE = 0.95


def compute_ranking_scores(values: Array, kind: RankingKind) -> Array:
    """Return the scores to rank by. A harmful row is one whose removal lowers the loss."""
    if kind == "both":
        return np.abs(values)
    return -values if kind == "harmful" else values


class TopKCandidates(NamedTuple):
    """The candidates of each ranking. All arrays are (t, M)."""

    row_indices: IndexArray
    # Their values, as estimated from the steps.
    values: Array
    # Bounds on each value's error, if its step v has the relative error e. An error in magnitude
    # contributes e |value|. An error in direction contributes e ‖v‖ times the ranking's typical
    # value per unit of ‖v‖.
    magnitude_bound: Array
    direction_bound: Array
    # True where the bounds are unreliable, so that refits of other candidates must not shrink them.
    has_unreliable_bound: Array
    # True for the last candidates selected. If one is a contender, untracked rows may be too.
    is_near_cutoff: Array
    # A bound on the error that remains after a refit of the model.
    transformer_bound: Array


class TopKRanking(NamedTuple):
    """The k highest-scoring rows of each ranking and their values, both (t, k)."""

    row_indices: IndexArray
    values: Array


class TopKRefinementState:
    """The candidates' values and error bounds. Refits replace estimates by exact values."""

    def __init__(self, candidates: TopKCandidates, k: int, kind: RankingKind) -> None:
        self.candidates = candidates
        self.row_indices = candidates.row_indices
        self.k = min(k, self.row_indices.shape[1])
        self.kind = kind
        self.predicted_bounds = candidates.magnitude_bound + candidates.direction_bound
        self.initial_values = candidates.values
        # The values after the refits of the model, and after all refits.
        self.model_refit_values = candidates.values.copy()
        self.corrected_values = candidates.values.copy()
        self.is_refitted = np.zeros(self.row_indices.shape, bool)
        self.is_estimator_refitted = np.zeros(self.row_indices.shape, bool)
        initial_scores = compute_ranking_scores(self.initial_values, kind)
        self.is_initially_unlisted = initial_scores < self._find_kth_highest(initial_scores)
        self.is_over_budget = False

    @property
    def needs_model_refit(self) -> Array:
        return (self.predicted_bounds > 0) & ~self.is_refitted & ~self.is_estimator_refitted

    @property
    def is_transformer_bound_calibrated(self) -> bool:
        return self.count_rows(self.is_estimator_refitted) >= _MIN_CALIBRATION_REFITS

    def count_rows(self, candidate_mask: Array) -> int:
        return len(np.unique(self.row_indices[candidate_mask]))

    def find_unconverged_candidates(
        self, listed_transformer_bounds: Array | float, unlisted_transformer_bounds: Array | float
    ) -> tuple[Array, Array]:
        """Return boolean masks of the inaccurate listed candidates and contenders, both (t, M)."""
        scores = compute_ranking_scores(self.corrected_values, self.kind)
        # A negative score belongs to the opposite `kind`, and is never listed.
        threshold = np.maximum(self._find_kth_highest(scores), 0)
        is_listed = scores >= threshold
        transformer_bounds = np.where(
            is_listed, listed_transformer_bounds, unlisted_transformer_bounds
        )
        model_bounds = self.compute_error_bounds()
        is_inaccurate = self.is_inaccurate(model_bounds + transformer_bounds) | (
            model_bounds > _CONVERGED_RELATIVE_ERROR * np.abs(self.corrected_values)
        )
        could_enter = scores + self.compute_score_increase_bounds() + transformer_bounds > threshold
        return is_inaccurate & is_listed, is_inaccurate & could_enter & ~is_listed

    def is_inaccurate(self, total_bounds: Array) -> Array:
        return total_bounds > _CONVERGED_TOTAL_RELATIVE_ERROR * np.abs(self.corrected_values)

    def compute_transformer_bounds(self) -> Array:
        """Scale `transformer_bound` up to cover the errors that refits have shown, (t, M)."""
        bounds = self.candidates.transformer_bound
        errors = np.abs(self.corrected_values - self.model_refit_values)
        ratios = safe_divide(errors, bounds)[self.is_estimator_refitted]
        scale = np.quantile(ratios, _TRANSFORMER_BOUND_COVERAGE) if len(ratios) else 1
        return np.where(self.is_estimator_refitted, 0, max(scale, 1) * bounds)

    def compute_error_bounds(self) -> Array:
        """Compute a calibrated bound on each value's absolute error, (t, M)."""
        return self._compute_calibrated_bounds(self._compute_error_to_bound_ratios())

    def compute_score_increase_bounds(self) -> Array:
        """Compute a bound on how far each exact score may exceed its estimate, (t, M).

        The predicted bounds are calibrated by the score increases of the refitted candidates. If
        `is_over_budget`, they are tightened using only the lowest-scoring refitted candidates that
        were initially unlisted.
        """
        scores = compute_ranking_scores(self.model_refit_values, self.kind)
        score_increases = scores - compute_ranking_scores(self.initial_values, self.kind)
        relative_increases = safe_divide(score_increases, self.predicted_bounds)
        observed_ratios = np.maximum(
            relative_increases, _OVERESTIMATE_ERROR_WEIGHT * self._compute_error_to_bound_ratios()
        )
        bounds = self._compute_calibrated_bounds(observed_ratios)
        if not self.is_over_budget:
            return bounds
        # With many classes a few values are far larger than all others, and so are their errors.
        is_refitted_unlisted = self.is_refitted & self.is_initially_unlisted
        # The lowest-scoring of these are the most similar to the remaining candidates.
        rank = (
            np.where(
                is_refitted_unlisted, compute_ranking_scores(self.initial_values, self.kind), np.inf
            )
            .argsort()
            .argsort()
        )
        calibration_mask = is_refitted_unlisted & (rank < _UNLISTED_CALIBRATION_REFITS)
        max_ratio = (self._compute_error_to_bound_ratios() * calibration_mask).max(
            axis=1, keepdims=True
        )
        recalibrated_bounds = np.minimum(bounds, _SAFETY_FACTOR * max_ratio * self.predicted_bounds)
        return np.where(
            is_refitted_unlisted.sum(axis=1, keepdims=True) >= _UNLISTED_CALIBRATION_REFITS,
            recalibrated_bounds,
            bounds,
        )

    def select_next_refit_batch(
        self, listed_mask: Array, contender_mask: Array, refit_batch_index: int
    ) -> tuple[IndexArray, IndexArray]:
        """Return the sorted rows for the next refits of the model, and of the whole estimator.

        In each ranking, listed candidates have priority, largest bound first. Contenders follow, by
        the upper bound on their score. The first batch takes just enough rows to calibrate the
        bounds; later ones take all of `listed_mask`, and a number of contenders that doubles with
        each batch.
        """
        score_upper_bounds = (
            compute_ranking_scores(self.corrected_values, self.kind)
            + self.compute_score_increase_bounds()
            + self.candidates.transformer_bound
        )
        priority = np.where(contender_mask, score_upper_bounds, -np.inf)
        total_bounds = self.predicted_bounds + self.candidates.transformer_bound
        priority[listed_mask] = priority.max(initial=0) + total_bounds[listed_mask]
        rank = np.argsort(np.argsort(-priority, axis=1, kind="stable"), axis=1)
        n_contenders = 2 ** min(refit_batch_index, 30) + 1
        if self.is_over_budget:
            n_contenders = min(n_contenders, _UNLISTED_CALIBRATION_REFITS // 2)
        max_refits = (
            listed_mask.sum(axis=1, keepdims=True) + n_contenders
            if refit_batch_index
            else _MIN_CALIBRATION_REFITS
        )
        is_selected = (listed_mask | contender_mask) & (rank < max_refits)
        model_indices = np.unique(self.row_indices[is_selected & self.needs_model_refit])
        return model_indices, np.setdiff1d(self.row_indices[is_selected], model_indices)

    def record_model_refits(self, row_indices: IndexArray, values: Array) -> None:
        has_new_value = self._store_values(row_indices, values)
        self.model_refit_values[has_new_value] = self.corrected_values[has_new_value]
        self.is_refitted |= has_new_value

    def record_estimator_refits(self, row_indices: IndexArray, values: Array) -> None:
        self.is_estimator_refitted |= self._store_values(row_indices, values)

    def build_ranking(self) -> TopKRanking:
        """Return each ranking's k highest-scoring rows. Ties go to the lower row index."""
        max_magnitude = np.abs(self.corrected_values).max(axis=1, keepdims=True)
        # Compare in float32, so that float64 rounding does not decide the order of identical rows.
        normalized_scores = safe_divide(
            compute_ranking_scores(self.corrected_values, self.kind), max_magnitude
        ).astype(np.float32)
        order = np.lexsort((self.row_indices, -normalized_scores))[:, : self.k]
        return TopKRanking(
            np.take_along_axis(self.row_indices, order, axis=1),
            np.take_along_axis(self.corrected_values, order, axis=1),
        )

    def _store_values(self, row_indices: IndexArray, values: Array) -> Array:
        """Store `values`, (t, r), for the r sorted `row_indices`; return their mask, (t, M)."""
        value_indices = np.minimum(
            np.searchsorted(row_indices, self.row_indices), len(row_indices) - 1
        )
        has_new_value = row_indices[value_indices] == self.row_indices
        aligned_values = np.take_along_axis(values, value_indices, axis=1)
        self.corrected_values[has_new_value] = aligned_values[has_new_value]
        return has_new_value

    def _find_kth_highest(self, values: Array) -> Array:
        return -np.partition(-values, self.k - 1, axis=1)[:, self.k - 1, None]

    def _compute_error_to_bound_ratios(self) -> Array:
        """Return each refitted candidate's error over its predicted bound; zero for the others."""
        return safe_divide(
            np.abs(self.model_refit_values - self.initial_values), self.predicted_bounds
        )

    def _compute_calibrated_bounds(self, error_to_bound_ratios: Array) -> Array:
        """Scale each ranking's predicted bounds by the largest of its `error_to_bound_ratios`.

        The ratios and the result are (t, M). Refitted candidates get a bound of zero.
        """
        has_enough_refits = self.is_refitted.sum(axis=1, keepdims=True) >= _MIN_CALIBRATION_REFITS
        measured_scale = np.maximum(
            _SAFETY_FACTOR * error_to_bound_ratios.max(axis=1, keepdims=True), _MIN_BOUND_SCALE
        )
        scale = np.where(
            has_enough_refits & ~self.candidates.has_unreliable_bound, measured_scale, 1
        )
        direction_scale = np.maximum(scale, np.minimum(_DIRECTION_BOUND_TAIL_FACTOR * scale, 1))
        bounds = (
            scale * self.candidates.magnitude_bound
            + direction_scale * self.candidates.direction_bound
        )
        return np.where(self.needs_model_refit, bounds, 0)
