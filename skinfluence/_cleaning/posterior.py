"""The posterior distribution of each row's true label, for one column of y."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, logit

from .._utils.arrays import TINY
from .._utils.typing import Array, IndexArray

# A score is at least this fraction of the model's probability against the label (a heuristic).
_SCORE_FLOOR_FRACTION = 0.05
# Log-odds and log probabilities beyond this magnitude extrapolate poorly to other rows (a
# heuristic).
_TAIL_COMPRESSION_THRESHOLD = 5.0


@dataclass(frozen=True, eq=False)
class LabelPosterior:
    """The probabilities of each row's E entries, as in `ClassScores`, with the given label first.

    A numeric target has two classes: 0 if it is correct, and 1 if it is wrong.
    """

    n_classes: int
    # Each (E, n). An entry represents ``exp(log_counts)`` classes, and has their total probability.
    classes: IndexArray
    log_counts: Array
    log_proba: Array
    # The model's log probability of each entry's class, (E, n). A review fits its coefficient.
    model_log_proba: Array
    # The out-of-sample prediction of each numeric target, (n,). None for class labels.
    predicted_targets: Array | None = None
    # Before a review, a row is flagged if its log-odds of being wrong exceed this.
    flag_log_odds: float = 0.0
    # After a review, the probability that the errors are systematic rather than random.
    systematic_proba: float = 0.0

    @property
    def log_odds(self) -> Array:
        """Each row's log-odds of being wrong."""
        return compute_logsumexp(self.log_proba[1:]) - self.log_proba[0]

    @property
    def alternative_labels(self) -> Array:
        """Each row's most probable class other than its label, or its predicted target."""
        if self.predicted_targets is not None:
            return self.predicted_targets
        best_entries = 1 + np.argmax(self.log_proba[1:] - self.log_counts[1:], axis=0)
        return self.classes[best_entries, np.arange(len(best_entries))]

    @property
    def alternative_proba(self) -> Array:
        """The probability of each row's most probable class other than its label."""
        return np.exp(np.max(self.log_proba[1:] - self.log_counts[1:], axis=0))

    def cap_scores(self, prior: "LabelPosterior") -> "LabelPosterior":
        """Return a copy in which no row is likelier to be wrong than in `prior`.

        It is applied when a review only confirms labels, which is no evidence of any error.
        """
        return self.with_log_odds(np.minimum(self.log_odds, prior.log_odds))

    def shift_log_odds(self, shifts: Array) -> "LabelPosterior":
        """Return a copy with `shifts`, (n,), added to the log-odds of being wrong."""
        return self.with_log_odds(self.log_odds + shifts)

    def with_log_odds(self, log_odds: Array) -> "LabelPosterior":
        """Return a copy with these `log_odds`, (n,), and the same ratios among other classes."""
        log_fractions = self.log_proba[1:] - compute_logsumexp(self.log_proba[1:])
        return replace(self, log_proba=compute_entry_log_proba(log_odds, log_fractions))

    def add_classes(self, class_count: int) -> "LabelPosterior":
        """Return a copy with one more entry for each class from `n_classes` to `class_count`.

        Each takes the fraction ``1 / class_count`` of a row's probability of being wrong.
        """
        new_classes = np.arange(self.n_classes, class_count)
        if not len(new_classes):
            return self
        shape = len(new_classes), self.classes.shape[1]
        new_log_proba = compute_logsumexp(self.log_proba[1:]) - np.log(class_count)
        log_proba = np.vstack([self.log_proba, np.broadcast_to(new_log_proba, shape)])
        log_proba[1 : -len(new_classes)] += np.log(self.n_classes / class_count)
        return replace(
            self,
            n_classes=class_count,
            classes=np.vstack([self.classes, np.broadcast_to(new_classes[:, None], shape)]),
            log_counts=np.vstack([self.log_counts, np.zeros(shape)]),
            log_proba=log_proba,
            model_log_proba=np.vstack([self.model_log_proba, np.full(shape, -np.log(class_count))]),
        )


class NoiseHypothesis(NamedTuple):
    """The posterior and the evidence of one noise model, given the reviewed labels."""

    # Each entry's log probability, (E, n). Reviewed rows are not set to their reviewed labels.
    log_proba: Array
    # The log probability of the reviewed labels, given the labels in y.
    log_evidence: float
    is_systematic: bool = True


def compute_logsumexp(log_values: Array) -> Array:
    """Compute ``log Σ exp`` over the first axis; many times faster than SciPy's ``logsumexp``."""
    if len(log_values) == 1:
        return log_values[0]
    max_values = np.maximum(log_values.max(axis=0), -np.finfo(np.float64).max)
    with np.errstate(divide="ignore"):
        return max_values + np.log(np.exp(log_values - max_values).sum(axis=0))


def compress_tails(values: Array) -> Array:
    """Replace the excess e of ``|values|`` over `_TAIL_COMPRESSION_THRESHOLD` by ``log(1 + e)``.

    This lets a review override an overconfident prior.
    """
    clipped = np.clip(values, -_TAIL_COMPRESSION_THRESHOLD, _TAIL_COMPRESSION_THRESHOLD)
    return clipped + np.sign(values) * np.log1p(np.abs(values - clipped))


def compute_entry_log_proba(log_odds: Array, log_class_fractions: Array | float = 0.0) -> Array:
    """Compute the entries' log probabilities, (E, n), from the `log_odds` of an error, (n,).

    `log_class_fractions`, (E − 1, n), are the other entries' log probabilities given an error.
    """
    return np.vstack([log_expit(-log_odds), log_expit(log_odds) + log_class_fractions])


def apply_score_floor(log_odds: Array, disagreement_proba: Array) -> Array:
    """Raise `log_odds` to at least ``logit(_SCORE_FLOOR_FRACTION · disagreement_proba)``.

    The scores then rank the rows even if there is no evidence of noise.
    """
    return np.maximum(log_odds, logit(_SCORE_FLOOR_FRACTION * disagreement_proba + TINY))
