"""Estimate the noise transition matrix: which labels the errors of each class receive."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._utils.arrays import TINY, safe_divide
from ..._utils.typing import Array, IndexArray
from .class_scores import ClassScores

# The candidates for α, in rows: from class-conditional noise to no dependence on the true class.
_PRIOR_CONCENTRATIONS = (0.3, 3.0, 30.0, 1e4)
# Added to each label's expected error count, to smooth u (a heuristic).
_LABEL_ERROR_PSEUDO_COUNT = 5


@dataclass(frozen=True, eq=False)
class ErrorCounts:
    """The expected numbers N_kl of errors from class k to label l, for pairs with k ≠ l.

    The first four arrays broadcast to one shape, with an element for each pair.
    """

    source_classes: IndexArray
    labels: IndexArray
    # N_kl, and Σ_l N_kl.
    pair_counts: Array
    source_counts: Array
    # Σ_k N_kl for every label, (C,).
    label_counts: Array

    def estimate_transition_proba(self, concentration: float) -> Array:
        """Estimate ``S_kl = (N_kl + α u_l / (1 − u_k)) / (Σ_l N_kl + α)`` for each pair.

        α is the `concentration`, and u_l the smoothed fraction of all errors with the label l.
        """
        return (self.pair_counts + concentration * self._base_proba) / (
            self.source_counts + concentration
        )

    @cached_property
    def _base_proba(self) -> Array:
        counts = self.label_counts + _LABEL_ERROR_PSEUDO_COUNT
        return counts[self.labels] / (counts.sum() - counts[self.source_classes])


def estimate_transition_matrix(scores: ClassScores, true_class_proba: Array) -> Array:
    """Estimate S_kl, the probability that an error in class k receives the label l, (E − 1, n).

    For each row, l is its label and k runs over its other entries. `true_class_proba`, (E, n), is
    each entry's probability of being the true class. `ErrorCounts` has the formula.

    Each row is excluded from its own N, so that a rare confusion is not evidence for itself. The
    concentration α maximises the leave-one-out log likelihood of the errors' labels.
    """
    C = scores.n_classes
    source_classes = scores.classes[1:]
    error_proba = true_class_proba[1:]
    pair_ids = source_classes * C + scores.labels
    pair_counts = np.bincount(pair_ids.ravel(), error_proba.ravel())[pair_ids] - error_proba
    source_counts = (
        np.bincount(source_classes.ravel(), error_proba.ravel())[source_classes] - error_proba
    )
    row_error_proba = error_proba.sum(axis=0)
    error_counts = ErrorCounts(
        source_classes,
        scores.labels,
        pair_counts,
        source_counts,
        scores.sum_by_label(row_error_proba),
    )
    source_if_wrong = safe_divide(error_proba, row_error_proba)

    def compute_log_score(transition_proba: Array) -> float:
        return float(
            row_error_proba @ np.log((source_if_wrong * transition_proba).sum(axis=0) + TINY)
        )

    candidates = map(error_counts.estimate_transition_proba, _PRIOR_CONCENTRATIONS)
    return max(candidates, key=compute_log_score)


def build_uniform_transition_matrix(scores: ClassScores) -> Array:
    """Return ``S_kl = 1 / (C − 1)`` for each entry other than the label, (E − 1, n)."""
    return np.full(scores.classes[1:].shape, 1 / (scores.n_classes - 1))
