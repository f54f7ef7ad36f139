"""The interface between the explainer's public methods and the computation of their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._cleaning.class_noise.prior import NoiseKind
from ..._cleaning.detector import LabelIssueDetector
from ..._influence.refinement.rankings import RankingKind
from ..._influence.result import InfluenceResult
from ..._sklearn.inputs import count_rows
from ..._sklearn.target_encoding import EncodedTargets, TargetEncoding
from ..._utils.indexing import RowGroups, check_groups, get_pandas_index
from ..._utils.memory import check_array_size
from ..._utils.parallel import ParallelExecutor
from ..._utils.typing import Array, Data, Estimator, IndexArray


@dataclass(frozen=True, eq=False)
class FitArguments:
    """The validated arguments of `fit`, and what is derived from the explainer's parameters."""

    X: Data
    y: Data
    sample_weight: Array | None
    groups: RowGroups | None
    pandas_index: Any
    executor: ParallelExecutor
    seed: int
    copy_X: bool

    @property
    def group_ids(self) -> IndexArray | None:
        return None if self.groups is None else self.groups.to_group_ids(count_rows(self.y))


class LossQuery(NamedTuple):
    """Test rows whose loss is explained."""

    X: Data
    y: Data
    # Weights of the mean over the test rows, and whether only that mean is returned.
    sample_weight: Data = None
    is_mean: bool = False


class ParamChanges(NamedTuple):
    coef: Array
    intercept: Array
    relative_error: float


class Backend(ABC):
    """A fitted estimator and its training data, with one method per kind of result.

    Options, rows and groups have been validated; test rows have not. There are t test rows, n
    training rows and m groups. The results of a `LossQuery` for the mean have no axis for t.
    """

    # The value of ``estimator_``, and the value of ``error_`` before the first result.
    estimator: Estimator
    initial_error: float
    # The training rows before any transformer, and their labels as they were passed.
    X: Data
    y: Data
    sample_weight: Array | None
    pandas_index: Any
    encoding: TargetEncoding
    targets: EncodedTargets
    executor: ParallelExecutor

    @property
    def n_samples(self) -> int:
        return len(self.targets.original_y)

    @property
    def has_weight(self) -> Array:
        """A mask of the training rows whose sample weight is not zero, (n,)."""
        if self.sample_weight is None:
            return np.ones(self.n_samples, bool)
        return self.sample_weight > 0

    def check_top_k_size(self, list_count: int, k: int) -> None:
        shape = (list_count, min(k, self.n_samples), 5)
        check_array_size(shape, "The table", "Use a smaller k or fewer test rows.")

    def check_has_rows(self, row_indices: IndexArray) -> None:
        if not len(row_indices):
            raise ValueError("rows is empty. Pass at least one training position, or rows=None.")

    def check_new_rows(
        self, X_new: Data, y_new: Data, groups: Any, row_count: int
    ) -> tuple[EncodedTargets, list[IndexArray] | None]:
        """Validate the labels and groups of `row_count` new rows, and return them as indices."""
        targets = self.encoding.encode_targets(y_new, row_count, ("X_new", "y_new"))
        if groups is None:
            return targets, None
        row_groups = check_groups(groups, row_count, get_pandas_index(X_new, y_new), "new rows")
        return targets, row_groups.row_indices

    @abstractmethod
    def get_held_fixed_reasons(self) -> dict[str, str]:
        """Return the value of ``fixed_steps_``."""

    @abstractmethod
    def get_feature_names(self) -> Array:
        """Return the value of ``feature_names_``."""

    @abstractmethod
    def compute_loss_changes(self, query: LossQuery) -> InfluenceResult:
        """Compute the change in loss if each training row is dropped, (t, n)."""

    @abstractmethod
    def compute_group_loss_changes(self, query: LossQuery, groups: RowGroups) -> Array:
        """Compute the change in loss if each group is dropped, (t, m)."""

    @abstractmethod
    def compute_group_mean_and_standard_error(self, query: LossQuery, groups: RowGroups) -> Array:
        """Compute each group's change in the mean loss, and its standard error, (2, m)."""

    @abstractmethod
    def compute_prediction_changes(
        self, X: Data, method: str | None, groups: RowGroups | None
    ) -> InfluenceResult:
        """Compute the change in prediction without each row or group, (t, outputs, n or m)."""

    @abstractmethod
    def compute_metric_changes(
        self, X: Data, func: Callable[[Array], float], method: str | None
    ) -> InfluenceResult:
        """Compute the change in ``func(predictions)`` if each training row is dropped, (n,)."""

    @abstractmethod
    def compute_param_changes(self, dropped: IndexArray | RowGroups) -> ParamChanges:
        """Compute the change in the parameters without each of some rows, or each group."""

    @abstractmethod
    def compute_self_influence(self) -> InfluenceResult:
        """Compute the change in each training row's own loss if it is dropped, (n,)."""

    @abstractmethod
    def compute_loo_predictions(self, method: str) -> tuple[Any, float]:
        """Return the output of `method` without each row or its group, and its relative error."""

    @abstractmethod
    def get_default_method(self) -> str:
        """Return the name of the estimator's method whose output is explained by default."""

    @abstractmethod
    def find_top_k(
        self, query: LossQuery, k: int, kind: RankingKind, method: str | None
    ) -> tuple[IndexArray, Array]:
        """Return the indices and changes of the k highest ranked rows, (t or 1, k) each.

        If ``query.y`` is None, rows are ranked by the change in the output of `method`.
        """

    @abstractmethod
    def compare_with_refits(
        self, query: LossQuery, row_indices: IndexArray | None, refit: str
    ) -> tuple[IndexArray, Array, Array]:
        """Return r rows, and their predicted and actual changes in loss, (t, r) each."""

    @abstractmethod
    def compute_addition_loss_changes(
        self, query: LossQuery, X_new: Data, y_new: Data, groups: Any
    ) -> Array:
        """Compute the change in loss if each new row or group is added, (t, n_new or m).

        The other arguments are the user's, since only a backend can count the rows of `X_new`.
        """

    @abstractmethod
    def compute_relabeling_loss_changes(
        self, query: LossQuery, row_indices: IndexArray, new_targets: EncodedTargets
    ) -> Array:
        """Compute the change in loss if each of r rows gets its new target, (t, r)."""

    @abstractmethod
    def refit_without_rows(self, row_indices: IndexArray) -> Estimator:
        """Return a copy of the estimator that is fitted without `row_indices`."""

    @abstractmethod
    def build_issue_detector(self, noise: NoiseKind) -> LabelIssueDetector:
        """Build the detector of wrong labels, before any label is reviewed."""

    @abstractmethod
    def compute_mean_loss(self, query: LossQuery) -> float:
        """Compute the mean loss from which changes are measured."""

    @abstractmethod
    def exclude_last_row_per_class(self, removal_order: IndexArray) -> IndexArray:
        """Return `removal_order` without zero-weight rows and the last row of each class."""
