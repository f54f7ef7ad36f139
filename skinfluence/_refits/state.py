"""What all refits of one estimator share: its template, its data, the baseline fit and a cache."""

import pickle
from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import is_classifier

from .._influence.refit.cache import RefitCache
from .._sklearn.cloning import clone_estimator
from .._sklearn.inputs import check_targets, count_rows
from .._sklearn.target_encoding import (
    TargetEncoding,
    build_classification_encoding,
    build_regression_encoding,
)
from .._sklearn.training_set import TrainingSet
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, Estimator
from .._utils.warning_filters import suppress_warnings
from .edits import NO_EDIT, Edit
from .template import RefitTemplate


class Refit(NamedTuple):
    # The fitted clone of the template, without the wrappers that are held fixed. It is None if
    # the edit removes a class and the estimator cannot be fitted without it.
    estimator: Estimator
    has_lost_class: bool


class RefitProblem:
    """An estimator and its training set: what a worker needs for a refit."""

    def __init__(self, template: RefitTemplate, training_set: TrainingSet) -> None:
        self.template = template
        self.training_set = training_set
        self.n_samples = count_rows(training_set.y)
        self.encoding = _build_encoding(template.estimator, _get_labels(training_set))
        self.targets = self.encoding.encode_targets(training_set.y, self.n_samples)
        # Metadata routing and ``transform_output`` affect the fit, and may change before a query.
        self.config = get_config()

    def fit_edited(self, edit: Edit) -> Refit:
        """Fit a clone of the template on the edited training set."""
        training_set = edit.apply_to(self.training_set)
        has_lost_class = self.encoding.classes is not None and (
            _count_classes(_get_labels(training_set)) < _count_classes(self.targets.original_y)
        )
        try:
            with config_context(**self.config), suppress_warnings():
                estimator = training_set.fit_estimator(clone_estimator(self.template.estimator))
        except Exception as error:
            # Each library has its own exception type for too few classes or rows.
            if has_lost_class:
                return Refit(None, True)
            if edit is NO_EDIT:
                raise
            raise ValueError(
                f"The refit {edit.describe_refit()} failed with {type(error).__name__}: {error}"
            ) from error
        return Refit(estimator, has_lost_class)


class RefitState:
    """A `RefitProblem` with its fit on all rows, and the refits that fit in memory."""

    def __init__(self, problem: RefitProblem, executor: ParallelExecutor) -> None:
        self.problem = problem
        self.executor = executor
        self.cache: RefitCache[Refit] = RefitCache()
        start = perf_counter()
        refitted_estimator = problem.fit_edited(NO_EDIT).estimator
        self.fit_seconds = perf_counter() - start
        self.floats_per_refit = _count_pickled_bytes(refitted_estimator) // 8 + 1
        # Every change is measured from this fit, which takes the same path as the refits.
        self.baseline = problem.template.restore_wrappers(refitted_estimator)

    def has_cached_refit(self, edit: Edit) -> bool:
        return edit.cache_key in self.cache


def _get_labels(training_set: TrainingSet) -> Array:
    return check_targets(training_set.y, count_rows(training_set.y), None)


def _count_classes(labels: Array) -> int:
    return sum(len(set(column)) for column in labels.T.tolist())


def _build_encoding(estimator: Estimator, labels: Array) -> TargetEncoding:
    if not is_classifier(estimator):
        return build_regression_encoding(labels.shape[1])
    is_indicator = labels.shape[1] > 1 and set(labels.ravel().tolist()) <= {0, 1}
    # A label that is constant in the training rows may have its other value in a test row.
    classes = [np.array([0, 1], labels.dtype)] * labels.shape[1] if is_indicator else None
    return build_classification_encoding(labels, classes)


class _ByteCounter:
    byte_count = 0

    def write(self, data: Any) -> None:
        self.byte_count += memoryview(data).nbytes


class _SizePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        # Functions and classes are shared between clones, and local ones cannot be pickled.
        return 0 if isinstance(value, FunctionType | type) else None


def _count_pickled_bytes(estimator: Estimator) -> int:
    counter = _ByteCounter()
    _SizePickler(counter, pickle.HIGHEST_PROTOCOL).dump(estimator)
    return counter.byte_count
