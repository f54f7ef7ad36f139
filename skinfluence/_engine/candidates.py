"""Candidate selection for top-k rankings, with bounds on the candidates' errors."""

import numpy as np

from .._analysis.scan import LazyInfluenceMatrix
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.refinement.rankings import RankingKind, TopKCandidates, compute_ranking_scores
from .._utils.arrays import safe_divide
from .._utils.typing import Array, IndexArray

# The number of perturbations sampled to estimate the typical value per unit of a step's H-norm.
_SCALE_SAMPLE_SIZE = 256
# Heuristic: a step across a non-differentiable point has no error bound, so this many of the most
# uncertain perturbations are treated as contenders in every ranking.
_NONSMOOTH_FORCED_REFIT_COUNT = 4


def find_top_k_candidates(
    newton_steps: NewtonSteps,
    relative_errors: Array,
    candidate_count: int,
    kind: RankingKind,
    lazy_matrix: LazyInfluenceMatrix,
    transformer_bounds: Array | None = None,
) -> TopKCandidates:
    """Select `candidate_count` candidates per ranking, and up to half as many uncertain ones.

    A perturbation with the Newton step v and the relative error e (`relative_errors`, (m,)) has two
    bounds on the error of its value:

        magnitude_bound = min(e, 1) |value|
        direction_bound = e ‖v‖ × the ranking's root mean square of values per unit of ‖v‖

    The regular candidates have the highest upper bounds on their scores. The uncertain ones have
    the largest ``e ‖v‖``, are included whatever their estimates, and come first in the result.
    `transformer_bounds`, (t, m), bounds the error that a refit of the model does not remove.
    """
    absolute_errors = relative_errors * np.sqrt(newton_steps.squared_norm)
    n_uncertain = min(
        candidate_count // 2,
        int(np.count_nonzero(absolute_errors)),
        newton_steps.n_perturbations - 1,
    )
    uncertain_indices = np.argsort(-absolute_errors, kind="stable")[:n_uncertain]
    streaming_top_k = _StreamingTopK(
        relative_errors, transformer_bounds, candidate_count, kind, uncertain_indices
    )
    for columns, block in lazy_matrix.iter_column_blocks():
        streaming_top_k.add_candidates(np.arange(columns.start, columns.stop), block)
    top_indices, top_values = streaming_top_k.get_sorted_candidates()

    sample_indices = np.concatenate(
        [
            uncertain_indices,
            np.arange(
                0,
                newton_steps.n_perturbations,
                1 + newton_steps.n_perturbations // _SCALE_SAMPLE_SIZE,
            ),
        ]
    )
    sample_values = lazy_matrix.read_columns(sample_indices)
    rms_value_per_norm = np.sqrt(
        safe_divide((sample_values**2).sum(axis=1), newton_steps.squared_norm[sample_indices].sum())
    )
    indices = np.hstack(
        [np.broadcast_to(uncertain_indices, (len(top_indices), n_uncertain)), top_indices]
    )
    values = np.hstack([sample_values[:, :n_uncertain], top_values])

    magnitude_bound = np.minimum(relative_errors[indices], 1) * np.abs(values)
    direction_bound = rms_value_per_norm[:, None] * absolute_errors[indices]
    has_unreliable_bound = relative_errors[indices] > 1
    if newton_steps.optimum.objective.is_nonsmooth:
        forced_columns = slice(min(n_uncertain, _NONSMOOTH_FORCED_REFIT_COUNT))
        direction_bound[:, forced_columns] = np.abs(values).max(axis=1, keepdims=True)
        has_unreliable_bound[:, forced_columns] = True
    cutoff_columns = [n_uncertain - 1, indices.shape[1] - 1]
    is_near_cutoff = np.isin(np.arange(indices.shape[1]), cutoff_columns)
    return TopKCandidates(
        indices,
        values,
        magnitude_bound,
        direction_bound,
        has_unreliable_bound,
        np.broadcast_to(is_near_cutoff, indices.shape),
        np.zeros(indices.shape)
        if transformer_bounds is None
        else np.take_along_axis(transformer_bounds, indices, 1),
    )


class _StreamingTopK:
    """For each of t rankings, the `candidate_count` highest score upper bounds seen so far."""

    def __init__(
        self,
        relative_errors: Array,
        transformer_bounds: Array | None,
        candidate_count: int,
        kind: RankingKind,
        excluded_indices: IndexArray,
    ) -> None:
        self.candidate_count = candidate_count
        self.kind = kind
        self.transformer_bounds = transformer_bounds
        self.relative_errors = np.minimum(relative_errors, 1)
        self.is_excluded = np.zeros(len(relative_errors), bool)
        self.is_excluded[excluded_indices] = True
        # Buffered blocks of perturbation indices and of their values, each (t, block size).
        self.index_blocks: list[Array] = []
        self.value_blocks: list[Array] = []
        # The upper bound needed to enter each ranking, (t, 1); None until the first pruning.
        self.admission_threshold: Array | None = None

    def add_candidates(self, perturbation_indices: IndexArray, values: Array) -> None:
        """Process r more perturbations and their `values`, (t, r)."""
        if self.admission_threshold is not None:
            is_admitted = (
                self._compute_score_upper_bounds(perturbation_indices, values)
                > self.admission_threshold
            ).any(axis=0)
            perturbation_indices = perturbation_indices[is_admitted]
            values = values[:, is_admitted]
        self.index_blocks.append(np.broadcast_to(perturbation_indices, values.shape))
        self.value_blocks.append(values)
        # Pruning at every block would cost more than it saves.
        max_buffer_size = (
            self.candidate_count if self.admission_threshold is None else 2 * self.candidate_count
        )
        if sum(block.shape[1] for block in self.value_blocks) > max_buffer_size:
            self._prune_candidates()

    def get_sorted_candidates(self) -> tuple[IndexArray, Array]:
        """Return each ranking's perturbation indices and values, by descending upper bound."""
        indices, values = self._concatenate_blocks()
        result_count = min(self.candidate_count, np.count_nonzero(~self.is_excluded))
        order = np.argsort(-self._compute_score_upper_bounds(indices, values), kind="stable")[
            :, :result_count
        ]
        return np.take_along_axis(indices, order, 1), np.take_along_axis(values, order, 1)

    def _prune_candidates(self) -> None:
        indices, values = self._concatenate_blocks()
        upper_bounds = self._compute_score_upper_bounds(indices, values)
        kept_columns = np.argpartition(upper_bounds, -self.candidate_count, axis=1)[
            :, -self.candidate_count :
        ]
        self.index_blocks = [np.take_along_axis(indices, kept_columns, 1)]
        self.value_blocks = [np.take_along_axis(values, kept_columns, 1)]
        self.admission_threshold = np.take_along_axis(upper_bounds, kept_columns, 1).min(
            axis=1, keepdims=True
        )

    def _concatenate_blocks(self) -> tuple[Array, Array]:
        if len(self.index_blocks) == 1:
            return self.index_blocks[0], self.value_blocks[0]
        return np.hstack(self.index_blocks), np.hstack(self.value_blocks)

    def _compute_score_upper_bounds(self, perturbation_indices: Array, values: Array) -> Array:
        """Compute ``score + e |value| + transformer bound``; minus infinity if excluded."""
        upper_bounds = np.abs(values)
        if self.kind == "both":
            upper_bounds *= 1 + self.relative_errors[perturbation_indices]
        else:
            upper_bounds *= self.relative_errors[perturbation_indices]
            upper_bounds += compute_ranking_scores(values, self.kind)
        if self.transformer_bounds is not None:
            indices = np.broadcast_to(perturbation_indices, values.shape)
            upper_bounds += np.take_along_axis(self.transformer_bounds, indices, 1)
        upper_bounds[..., self.is_excluded[perturbation_indices]] = -np.inf
        return upper_bounds
