"""Each row's scores for a bounded number of classes.

A row keeps E *entries*: its given label first, then other classes. With few classes, those are all
C of them. With many, they are the highest scoring ones and a weighted sample of the rest. So the
noise models need O(n) time and memory, whatever C is.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray

_TOP_CLASS_COUNT = 8
_SAMPLED_CLASS_COUNT = 4
# Logits are clipped at this distance from a row's maximum. Lower ones are negligible, and could
# produce subnormal numbers.
_MIN_RELATIVE_LOGIT = -60.0


@dataclass(frozen=True, eq=False)
class ClassScores:
    # A boolean mask of the classes that no row has as its label, (C,).
    is_absent_class: Array
    # Each entry's class and its score, (E, n). The scores are logits up to a factor and an
    # offset per class, and a row's highest is typically 2.
    classes: IndexArray
    values: Array
    # The log of the number of classes that each entry represents, (E, n).
    log_counts: Array

    @classmethod
    def from_logits(cls, logits: Array, labels: IndexArray) -> "ClassScores":
        """Select and score the entries, from out-of-sample `logits`, (C, n), and `labels`, (n,)."""
        C, n = logits.shape
        if C <= 1 + _TOP_CLASS_COUNT + _SAMPLED_CLASS_COUNT:
            classes = (labels + np.arange(C)[:, None]) % C
            log_counts = np.zeros(classes.shape)
        else:
            classes, log_counts = _select_top_and_sampled_classes(logits, labels)
        is_absent_class = np.bincount(labels, minlength=C) == 0
        return cls(is_absent_class, classes, np.empty(0), log_counts).with_logits(logits)

    def with_logits(self, logits: Array) -> "ClassScores":
        """Return the same entries, scored by `logits`, (C, n), after centring and scaling."""
        # Centring each class decorrelates the inverse temperature from the offsets. An absent class
        # cannot be calibrated, so it keeps its offset relative to the others.
        class_means = self._impute_absent_classes(logits.mean(axis=1, dtype=np.float64))
        row_means = logits.mean(axis=0, dtype=np.float64) - class_means.mean()
        values = np.take_along_axis(logits, self.classes, axis=0) - class_means[self.classes]
        values -= row_means
        values *= 2 / (values.max(axis=0).mean() or 1)
        return replace(self, values=values)

    @property
    def n_classes(self) -> int:
        return len(self.is_absent_class)

    @property
    def labels(self) -> IndexArray:
        return self.classes[0]

    def select_rows(self, row_indices: IndexArray) -> "ClassScores":
        # Indexing would give column-major arrays, whose sums over the entries are far slower.
        return replace(
            self,
            classes=self.classes.take(row_indices, axis=1),
            values=self.values.take(row_indices, axis=1),
            log_counts=self.log_counts.take(row_indices, axis=1),
        )

    def compute_entry_proba(self, log_inverse_temperature: float, class_offsets: Array) -> Array:
        """Compute ``softmax(β · values + class_offsets + log_counts)``, (E, n).

        β is the inverse temperature, and `class_offsets` is (C,).
        """
        logits = self._impute_absent_classes(class_offsets).take(self.classes)
        logits += self.log_counts
        logits += np.exp(log_inverse_temperature) * self.values
        return apply_softmax_inplace(logits)

    def compute_calibration_gradient(
        self, log_inverse_temperature: float, logit_gradient: Array
    ) -> Array:
        """Backpropagate `logit_gradient`, (E, n), to log β and the class offsets, (1 + C,)."""
        offset_gradient = self.sum_by_class(logit_gradient)
        absent_gradient = offset_gradient[self.is_absent_class].sum() / np.sum(
            ~self.is_absent_class
        )
        offset_gradient = np.where(self.is_absent_class, 0, offset_gradient + absent_gradient)
        return np.append(
            np.exp(log_inverse_temperature) * np.vdot(logit_gradient, self.values), offset_gradient
        )

    def sum_by_class(self, entry_values: Array) -> Array:
        """Sum `entry_values`, (E, n), by the entry's class, (C,)."""
        return np.bincount(self.classes.ravel(), entry_values.ravel(), self.n_classes)

    def sum_by_label(self, row_values: Array) -> Array:
        """Sum `row_values`, (n,), by the row's given label, (C,)."""
        return np.bincount(self.labels, row_values, self.n_classes)

    def _impute_absent_classes(self, class_values: Array) -> Array:
        """Replace each absent class's value by the mean over the present classes."""
        if not self.is_absent_class.any():
            return class_values
        return np.where(
            self.is_absent_class, class_values[~self.is_absent_class].mean(), class_values
        )


def apply_softmax_inplace(logits: Array) -> Array:
    """Overwrite `logits`, (E, n), with their strictly positive softmax over the entries."""
    logits -= logits.max(axis=0)
    proba = np.exp(np.maximum(logits, _MIN_RELATIVE_LOGIT, out=logits), out=logits)
    proba /= proba.sum(axis=0)
    return proba


def _select_top_and_sampled_classes(logits: Array, labels: IndexArray) -> tuple[IndexArray, Array]:
    """Return the entries' classes and log counts, each (E, n), for `logits`, (C, n).

    The entries are the label, the `_TOP_CLASS_COUNT` highest other classes, and a uniform sample of
    the rest. Each sampled entry has the inverse of its inclusion probability as its count, so that
    any sum over a row's classes is estimated without bias.
    """
    C, n = logits.shape
    top_classes = np.empty((_TOP_CLASS_COUNT, n), np.intp)
    for batch in generate_batches(n, 2 * C, max_mib=4):
        other_logits = logits[:, batch].T.copy()
        other_logits[np.arange(len(other_logits)), labels[batch]] = -np.inf
        partitioned_classes = np.argpartition(other_logits, -_TOP_CLASS_COUNT, axis=1)
        top_classes[:, batch] = partitioned_classes[:, -_TOP_CLASS_COUNT:].T
    kept_classes = np.vstack([labels, top_classes])

    # Draw a systematic sample of ranks among the remaining classes, then map ranks to classes.
    remaining_count = C - len(kept_classes)
    random_offsets = np.random.default_rng(0).random(n)
    sampled_classes = (
        (random_offsets + np.arange(_SAMPLED_CLASS_COUNT)[:, None])
        * remaining_count
        / _SAMPLED_CLASS_COUNT
    ).astype(np.intp)
    for kept_class in np.sort(kept_classes, axis=0):
        sampled_classes += sampled_classes >= kept_class
    log_counts = np.zeros((len(kept_classes) + _SAMPLED_CLASS_COUNT, n))
    log_counts[len(kept_classes) :] = np.log(remaining_count / _SAMPLED_CLASS_COUNT)
    return np.vstack([kept_classes, sampled_classes]), log_counts
