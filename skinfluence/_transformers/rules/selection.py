"""The rules for feature selectors, whose support is piecewise constant in the training data."""

from copy import copy
from functools import cached_property
from numbers import Integral, Real

import numpy as np
from sklearn.feature_selection import (
    SelectKBest,
    SelectorMixin,
    SelectPercentile,
    VarianceThreshold,
    chi2,
    f_classif,
    f_regression,
)
from sklearn.utils import check_array

from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.proxies import TransformRecord
from ..._utils.arrays import to_dense
from ..._utils.memory import generate_batches
from ..._utils.typing import Array, IndexArray, Matrix
from ..adjoint import Adjoint
from .base import (
    DataChange,
    PiecewiseConstantRule,
    StateChange,
    TransformerRule,
    assign_unique_ids,
    generate_hash_keys,
    to_float64,
)
from .input_kinds import NUMERIC_KINDS
from .scalers import InputScaling, compute_input_scaling
from .selection_scores import (
    FLOATS_PER_SCORE,
    AnovaScorer,
    ChiSquaredScorer,
    CorrelationScorer,
    VarianceScorer,
)

_SCORER_BY_SCORE_FUNC = {
    f_regression: CorrelationScorer,
    f_classif: AnovaScorer,
    chi2: ChiSquaredScorer,
}
# A percentile this close below a column's rank may round to that column's score.
_RANK_ATOL = 1e-6


def _compute_selector_vjp(selector: SelectorMixin, adjoint: Adjoint) -> Adjoint:
    support = selector.get_support()
    return adjoint.scatter_columns(np.flatnonzero(support), len(support))


class GenericSelectorRule(TransformerRule):
    """A selector with an unknown score function.

    A sample of refits could miss its rare discontinuities, so every row is treated as one.
    """

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        return isinstance(node.transformer, SelectorMixin)

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        return assign_unique_ids(np.ones(self.n_samples, bool))

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        return _compute_selector_vjp(self.transformer, adjoint)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        return np.full(group_matrix.shape[0], StateChange.DISCRETE)


class UnivariateSelectorRule(PiecewiseConstantRule):
    """A selector whose scores are functions of a few sums over the rows.

    Downdating those sums bounds the scores of all n leave-one-out fits to within rounding errors.
    """

    supported_options = {
        SelectKBest: {"score_func": tuple(_SCORER_BY_SCORE_FUNC), "k": ("all", Integral)},
        SelectPercentile: {"score_func": tuple(_SCORER_BY_SCORE_FUNC), "percentile": (Real,)},
        VarianceThreshold: {"threshold": (Real,)},
    }
    supported_input_kinds = NUMERIC_KINDS

    @classmethod
    def supports_transformer(cls, node: TransformerNode) -> bool:
        return (
            super().supports_transformer(node)
            and (type(node.transformer) is VarianceThreshold or np.shape(node.y)[1:] in ((), (1,)))
            and bool(np.isfinite(to_float64(node.training_inputs).sum()))
        )

    @classmethod
    def classify_output_change(cls, node: TransformerNode, input_change: DataChange) -> DataChange:
        return input_change

    @property
    def is_approximate(self) -> bool:
        if self.input_change == DataChange.AFFINE:
            return self._is_scale_dependent and self._input_scaling is None
        return super().is_approximate

    @cached_property
    def discontinuity_ids(self) -> IndexArray:
        """Ids of the support without each row, (n,); unique if rounding errors could decide it.

        A first pass bounds each column's score over all removals, which decides most columns. Only
        the other columns are then scored for each row.
        """
        support = self.transformer.get_support()
        selection_size = self._count_selected_columns()
        if selection_size in (0, len(support)):
            return np.zeros(self.n_samples, np.intp)
        if self._is_percentile_ambiguous:
            return assign_unique_ids(np.ones(self.n_samples, bool))
        scorer = self._build_scorer()
        is_selected, is_undecided = self._decide_columns(
            *scorer.compute_column_bounds(), selection_size
        )
        keys = generate_hash_keys(len(support))
        # The hash sums the keys of the columns that enter, minus those of the columns that leave.
        support_hashes = np.full(self.n_samples, (is_selected.astype(np.uint64) - support) @ keys)
        is_uncertain = np.zeros(self.n_samples, bool)
        columns = np.flatnonzero(is_undecided)
        X = scorer.X[:, columns]
        n_rows = self.n_samples if len(columns) else 0
        for batch in generate_batches(n_rows, FLOATS_PER_SCORE * len(columns)):
            rows = np.arange(batch.start, batch.stop)[:, None]
            support_masks, is_uncertain[batch] = self._select_without_rows(
                scorer, to_dense(X[batch]), rows, columns, int(is_selected.sum())
            )
            support_hashes[batch] += support_masks @ keys[columns]
        return self._assign_discontinuity_ids(support_hashes, is_uncertain)

    def compute_vjp(self, adjoint: Adjoint, test_record: TransformRecord) -> Adjoint | None:
        return _compute_selector_vjp(self.transformer, adjoint)

    def classify_change_on_addition(
        self, group_matrix: Matrix, added_record: TransformRecord
    ) -> IndexArray:
        return np.full(group_matrix.shape[0], StateChange.DISCRETE)

    @property
    def _is_scale_dependent(self) -> bool:
        if isinstance(self.transformer, VarianceThreshold):
            return bool(self.transformer.threshold > 0)
        return self.transformer.score_func is chi2

    @cached_property
    def _input_scaling(self) -> InputScaling | None:
        return compute_input_scaling(self.node) if self._is_scale_dependent else None

    @property
    def _is_percentile_ambiguous(self) -> bool:
        """Whether rounding in the interpolated threshold decides the number of columns."""
        if not isinstance(self.transformer, SelectPercentile):
            return False
        ranks = np.arange(self.transformer.n_features_in_)
        threshold_rank = (100 - self.transformer.percentile) / 100 * ranks[-1]
        return bool(0 < np.ceil(threshold_rank) - threshold_rank < _RANK_ATOL)

    def _count_selected_columns(self) -> int | None:
        """Count the columns that are selected if no scores tie; None for a variance threshold."""
        if isinstance(self.transformer, VarianceThreshold):
            return None
        selector = copy(self.transformer)
        selector.scores_ = np.arange(len(selector.scores_), dtype=np.float64)
        return int(selector.get_support().sum())

    def _build_scorer(self) -> VarianceScorer:
        X = self.node.training_inputs
        scorer_class = _SCORER_BY_SCORE_FUNC.get(
            getattr(self.transformer, "score_func", None), VarianceScorer
        )
        return scorer_class(
            to_float64(X),
            np.ravel(self.node.y),
            check_array(X, accept_sparse=True, ensure_all_finite=False).dtype,
            self.input_change > DataChange.NONE,
            self._input_scaling,
        )

    def _decide_columns(
        self, lower: Array, upper: Array, selection_size: int | None
    ) -> tuple[Array, Array]:
        """Return masks of the certainly selected columns and of the undecided ones, (..., c).

        `lower` and `upper` bound the scores. A column is certainly among the best k if its lower
        bound exceeds the (k + 1)-th largest upper bound, and certainly not if its upper bound is
        below the k-th largest lower bound.
        """
        if selection_size is None:
            is_selected = lower > self.transformer.threshold
            return is_selected, ~is_selected & (upper > self.transformer.threshold)
        rank = lower.shape[-1] - selection_size
        is_selected = lower > np.partition(upper, rank - 1)[..., rank - 1, None]
        return is_selected, ~is_selected & (upper >= np.partition(lower, rank)[..., rank, None])

    def _select_without_rows(
        self,
        scorer: VarianceScorer,
        x: Array,
        rows: IndexArray,
        columns: IndexArray,
        n_already_selected: int,
    ) -> tuple[Array, Array]:
        """Return the support in `columns` without each row, (r, c), and an uncertainty mask, (r,).

        `x` is ``X[rows, columns]``, and `n_already_selected` other columns are selected. Undecided
        columns are resolved only if their scores are bitwise equal: ``SelectKBest`` then takes the
        last ones, and ``SelectPercentile`` the first ones up to its rounded-down quota.
        """
        lower, upper = scorer.compute_bounds(x, rows, columns)
        quota = self._count_selected_columns()
        is_selected, is_tied = self._decide_columns(
            lower, upper, None if quota is None else quota - n_already_selected
        )
        if quota is None or not is_tied.any():
            return is_selected, np.asarray(is_tied.any(axis=1))
        signatures = np.where(lower == upper, 0, scorer.compute_signatures(x, rows, columns))
        first_signatures = np.take_along_axis(signatures, is_tied.argmax(axis=1)[:, None], 1)
        is_uncertain = (is_tied & (signatures != first_signatures)).any(axis=1)
        tie_ranks = np.cumsum(is_tied, axis=1)
        if isinstance(self.transformer, SelectKBest):
            tie_ranks = tie_ranks[:, -1:] - tie_ranks + 1
        else:
            quota = int(self.transformer.n_features_in_ * self.transformer.percentile / 100)
        free_counts = quota - n_already_selected - is_selected.sum(axis=1, keepdims=True)
        return is_selected | (is_tied & (tie_ranks <= free_counts)), is_uncertain
