"""The backend for any estimator, in which every number comes from scikit-learn refits."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import indexable

from ..._cleaning.class_noise.prior import NoiseKind, check_noise_kind
from ..._cleaning.detector import LabelIssueDetector
from ..._cleaning.detector_builder import check_no_frozen_trees
from ..._cleaning.predictors.cross_validation import build_cross_validated_detector
from ..._influence.refinement.rankings import RankingKind, compute_ranking_scores
from ..._influence.result import InfluenceResult
from ..._queries.leave_one_out import PREDICTION_METHODS, check_method_available
from ..._queries.metric import evaluate_metric_batch
from ..._queries.verification.exact_refits import select_from_both_ends
from ..._queries.what_if import compute_mean_and_standard_error
from ..._refits import removals, statistics
from ..._refits.coefficients import CoefficientStatistic
from ..._refits.edits import Addition, Edit, Relabeling, Removal, build_row_removals
from ..._refits.predictions import (
    convert_table_to_predictions,
    get_default_method,
    get_output_models,
)
from ..._refits.refitter import SklearnRefitter, check_cost_limit
from ..._refits.reproducibility import check_reproducibility
from ..._refits.seeds import seed_estimator
from ..._refits.state import RefitProblem, RefitState
from ..._refits.statistics import Statistic
from ..._refits.template import RefitTemplate
from ..._sklearn.cloning import deepcopy_estimator
from ..._sklearn.fitting import clone_with_frozen_parts
from ..._sklearn.inputs import check_sample_weight, count_rows, take_rows
from ..._sklearn.target_encoding import EncodedTargets
from ..._sklearn.training_set import TrainingSet
from ..._sklearn.wrappers import EstimatorStructure, unwrap_estimator
from ..._utils.indexing import RowGroups
from ..._utils.memory import check_array_size
from ..._utils.typing import Array, Data, Estimator, IndexArray
from .base import Backend, FitArguments, LossQuery, ParamChanges

# Maps a statistic's changes in r refits, (..., r), to the reported values, (..., r).
Reducer = Callable[[Array], Array]


class RefitBackend(Backend):
    """Serves ``method="refit"``."""

    initial_error = 0.0

    def __init__(self, estimator: Estimator, arguments: FitArguments) -> None:
        """Fit a seeded copy of `estimator`, and then its template, which must reproduce it."""
        X, y = indexable(deepcopy(arguments.X) if arguments.copy_X else arguments.X, arguments.y)
        self.X, self.y = X, y
        self.sample_weight = arguments.sample_weight
        self.pandas_index = arguments.pandas_index
        self.executor = arguments.executor
        self.groups = arguments.groups

        def build_training_set(model: Estimator) -> TrainingSet:
            return TrainingSet.for_estimator(
                model, X, y, arguments.sample_weight, arguments.group_ids
            )

        unfitted = seed_estimator(clone_with_frozen_parts(estimator), y, arguments.seed)
        with self.executor.create_progress_bar("Model, baseline", 2) as progress_bar:
            self.estimator = clone_with_frozen_parts(unfitted)
            build_training_set(unfitted).fit_estimator(self.estimator)
            progress_bar.update()
            template = RefitTemplate.from_fitted(self.estimator, unfitted, y, arguments.seed)
            self.problem = RefitProblem(template, build_training_set(template.estimator))
            self.state = RefitState(self.problem, self.executor)
            check_reproducibility(self.state, arguments.seed)
            progress_bar.update()
        self.encoding, self.targets = self.problem.encoding, self.problem.targets

    def get_held_fixed_reasons(self) -> dict[str, str]:
        return self.problem.template.get_held_fixed_reasons()

    def get_feature_names(self) -> Array:
        try:
            structure = unwrap_estimator(self.estimator)
        except (TypeError, ValueError):
            # A resampler or an ensemble of calibrated models has no such structure.
            structure = EstimatorStructure((), (get_output_models(self.estimator)[0].model,))
        n_features = getattr(structure.base_estimators[0], "n_features_in_", 0)
        return structure.get_feature_names(n_features)

    def compute_loss_changes(self, query: LossQuery) -> InfluenceResult:
        edits = self._build_every_row_removal()
        return InfluenceResult(self._compute_loss_changes(query, edits, is_limited=True), 0.0)

    def compute_group_loss_changes(self, query: LossQuery, groups: RowGroups) -> Array:
        return self._compute_loss_changes(
            query, removals.build_group_removals(self.problem, groups)
        )

    def compute_group_mean_and_standard_error(self, query: LossQuery, groups: RowGroups) -> Array:
        statistic, weights = self._build_loss_statistic(query)
        return self._collect_changes(
            removals.build_group_removals(self.problem, groups),
            statistic,
            lambda deltas: compute_mean_and_standard_error(
                weights[weights > 0], deltas[weights > 0, 0]
            ),
        )

    def compute_prediction_changes(
        self, X: Data, method: str | None, groups: RowGroups | None
    ) -> InfluenceResult:
        statistic = statistics.build_prediction_statistic(self.state, X, self._get_method(method))
        edits = self._build_removals(groups)
        return InfluenceResult(self._collect_changes(edits, statistic, None, groups is None), 0.0)

    def compute_metric_changes(
        self, X: Data, func: Callable[[Array], float], method: str | None
    ) -> InfluenceResult:
        statistic = statistics.build_prediction_statistic(self.state, X, self._get_method(method))

        def evaluate_metric(predictions: Array) -> float:
            if np.isnan(predictions).any():
                return np.nan
            return evaluate_metric_batch(func, predictions.T[None].copy())[0]

        baseline_value = evaluate_metric(statistic.baseline_values)
        refitter = self._build_refitter(self._build_every_row_removal(), statistic, True)
        refit_values = refitter.iter_refit_values(np.arange(self.n_samples))
        values = np.array([evaluate_metric(predictions) for _, predictions in refit_values])
        return InfluenceResult(values - baseline_value, 0.0)

    def compute_param_changes(self, dropped: IndexArray | RowGroups) -> ParamChanges:
        statistic = CoefficientStatistic(self.state.baseline)
        if isinstance(dropped, RowGroups):
            deltas = self._collect_changes(self._build_removals(dropped), statistic)
        else:
            is_every_row = len(dropped) >= self.n_samples
            deltas = self._collect_changes(
                build_row_removals(dropped), statistic, None, is_every_row
            )
        return ParamChanges(*statistic.split_coef_intercept(deltas), 0.0)

    def compute_self_influence(self) -> InfluenceResult:
        edits = self._build_every_row_removal()
        # The statistic's baseline predicts every training row, which is slow for many rows.
        check_cost_limit(self.state, edits)
        statistic = statistics.build_loss_statistic(self.state, self.X, self.y, is_leave_out=True)
        refitter = self._build_refitter(edits, statistic, True)
        return InfluenceResult(refitter.compute_exact_values(np.arange(len(edits)))[0, 0], 0.0)

    def compute_loo_predictions(self, method: str) -> tuple[Any, float]:
        self._check_method(method, PREDICTION_METHODS)
        edits = self._build_removals(self.groups)
        check_cost_limit(self.state, edits)
        statistic = statistics.build_prediction_statistic(self.state, self.X, method, True)
        table = np.empty(statistic.baseline_values.shape)
        refitter = self._build_refitter(edits, statistic, True)
        results = refitter.iter_refit_values(np.arange(len(edits)))
        for edit, (_, values) in zip(edits, results, strict=True):
            table[edit.row_indices] = values
        first_row = deepcopy(take_rows(self.X, np.arange(1)))
        example = getattr(self.state.baseline, method)(first_row)
        return convert_table_to_predictions(table, example, method, self.encoding), 0.0

    def get_default_method(self) -> str:
        return self._get_method(None)

    def find_top_k(
        self, query: LossQuery, k: int, kind: RankingKind, method: str | None
    ) -> tuple[IndexArray, Array]:
        if query.y is None:
            statistic = statistics.build_decision_statistic(
                self.state, query.X, self._get_method(method)
            )
            reduce: Reducer = _select_first_output
        else:
            statistic, reduce = self._build_loss_statistic_and_reducer(query)
        list_count = 1 if query.is_mean else len(statistic.baseline_values)
        self.check_top_k_size(list_count, k)
        refitter = self._build_refitter(self._build_every_row_removal(), statistic, True)
        top_indices, top_deltas = np.zeros((list_count, 0), np.intp), np.zeros((list_count, 0))
        for row_indices, batch in refitter.iter_exact_values(np.arange(self.n_samples)):
            deltas = np.hstack([top_deltas, np.atleast_2d(reduce(batch))])
            indices = np.hstack([top_indices, np.tile(row_indices, (list_count, 1))])
            # NaN sorts last, and ties are in training order.
            order = np.argsort(-compute_ranking_scores(deltas, kind), kind="stable")[:, :k]
            top_indices, top_deltas = (np.take_along_axis(a, order, 1) for a in (indices, deltas))
        return top_indices, top_deltas

    def compare_with_refits(
        self, query: LossQuery, row_indices: IndexArray | None, refit: str
    ) -> tuple[IndexArray, Array, Array]:
        """Compare the cached refits with new ones. A row that is not cached is fitted once."""
        statistic, _ = self._build_loss_statistic(query)
        if row_indices is None:
            row_indices = self._select_extreme_rows(query)
        self.check_has_rows(row_indices)
        edits = self._build_removals(RowGroups(list(row_indices[:, None])))
        refitter = self._build_refitter(edits, statistic)
        cached_indices = np.flatnonzero([self.state.has_cached_refit(edit) for edit in edits])
        predicted = refitter.compute_exact_values(np.arange(len(edits)))[:, 0]
        actual = predicted.copy()
        if len(cached_indices):
            uncached_refitter = SklearnRefitter(self.state, edits, statistic, uses_cache=False)
            actual[:, cached_indices] = uncached_refitter.compute_exact_values(cached_indices)[:, 0]
        return row_indices, predicted, actual

    def compute_addition_loss_changes(
        self, query: LossQuery, X_new: Data, y_new: Data, groups: Any
    ) -> Array:
        if self.problem.training_set.is_pairwise:
            raise ValueError(
                "explain_additions cannot extend a precomputed kernel, which lacks the entries "
                "between the new rows and the test rows. Pass the features, with a named or "
                "callable kernel."
            )
        X_new = statistics.check_test_rows(X_new, "X_new")
        targets, group_row_indices = self.check_new_rows(X_new, y_new, groups, count_rows(X_new))
        if group_row_indices is None:
            group_row_indices = list(np.arange(count_rows(X_new))[:, None])
        labels = self._get_labels(targets)
        edits = [Addition(X_new, labels, row_indices) for row_indices in group_row_indices]
        return self._compute_loss_changes(query, edits, is_limited=groups is None)

    def compute_relabeling_loss_changes(
        self, query: LossQuery, row_indices: IndexArray, new_targets: EncodedTargets
    ) -> Array:
        edits = list(map(Relabeling, row_indices.tolist(), self._get_labels(new_targets)))
        return self._compute_loss_changes(query, edits)

    def refit_without_rows(self, row_indices: IndexArray) -> Estimator:
        (edit,) = self._build_removals(RowGroups([np.unique(row_indices)]))
        with self.executor.show_task_progress("Refits"):
            refit = self.problem.fit_edited(edit)
        # The wrappers and frozen steps are shared with `estimator`.
        return deepcopy_estimator(self.problem.template.restore_wrappers(refit.estimator))

    def build_issue_detector(self, noise: NoiseKind) -> LabelIssueDetector:
        check_noise_kind(noise)
        estimator = self.problem.template.estimator
        check_no_frozen_trees(estimator)
        return build_cross_validated_detector(
            estimator, self.problem.training_set, noise, self.executor
        )

    def compute_mean_loss(self, query: LossQuery) -> float:
        statistic, weights = self._build_loss_statistic(query)
        return float(_compute_weighted_mean(weights, statistic.baseline_values[..., None])[0])

    def exclude_last_row_per_class(self, removal_order: IndexArray) -> IndexArray:
        return removals.exclude_last_row_per_class(self.problem, removal_order)

    def _build_every_row_removal(self) -> list[Removal]:
        return build_row_removals(np.arange(self.n_samples))

    def _build_removals(self, groups: RowGroups | None) -> list[Removal]:
        if groups is None:
            return self._build_every_row_removal()
        return removals.build_group_removals(self.problem, groups)

    def _build_loss_statistic(self, query: LossQuery) -> tuple[statistics.RowStatistic, Array]:
        """Return the statistic, and the test rows' weights, which sum to one."""
        statistic = statistics.build_loss_statistic(self.state, query.X, query.y)
        weights = check_sample_weight(
            1.0 if query.sample_weight is None else query.sample_weight,
            len(statistic.baseline_values),
        )
        assert weights is not None
        return statistic, weights / weights.sum()

    def _build_loss_statistic_and_reducer(
        self, query: LossQuery
    ) -> tuple[statistics.RowStatistic, Reducer]:
        statistic, weights = self._build_loss_statistic(query)
        if query.is_mean:
            return statistic, partial(_compute_weighted_mean, weights)
        return statistic, _select_first_output

    def _compute_loss_changes(
        self, query: LossQuery, edits: Sequence[Edit], is_limited: bool = False
    ) -> Array:
        statistic, reduce = self._build_loss_statistic_and_reducer(query)
        return self._collect_changes(edits, statistic, reduce, is_limited)

    def _build_refitter(
        self, edits: Sequence[Edit], statistic: Statistic, is_limited: bool = False
    ) -> SklearnRefitter:
        if is_limited:
            check_cost_limit(self.state, edits, statistic.evaluation_seconds)
        return SklearnRefitter(self.state, edits, statistic)

    def _collect_changes(
        self,
        edits: Sequence[Edit],
        statistic: Statistic,
        reduce: Reducer | None = None,
        is_limited: bool = False,
    ) -> Array:
        """Return the reduced change in `statistic` after each of m `edits`, (..., m)."""
        reduce = reduce or np.asarray
        refitter = self._build_refitter(edits, statistic, is_limited)
        shape = (*reduce(np.zeros((*statistic.baseline_values.shape, 1))).shape[:-1], len(edits))
        check_array_size(shape, "The result", "Use reduce='mean', or fewer test rows or groups.")
        changes = np.empty(shape)
        for edit_indices, deltas in refitter.iter_exact_values(np.arange(len(edits))):
            changes[..., edit_indices] = reduce(deltas)
        return changes

    def _select_extreme_rows(self, query: LossQuery) -> IndexArray:
        """Select the most helpful and most harmful rows, among those that are not a whole class."""
        changes = self.compute_loss_changes(query._replace(is_mean=True)).values
        order = np.argsort(-changes, kind="stable")
        is_removable = removals.compute_removable_mask(self.problem) & ~np.isnan(changes)
        return select_from_both_ends(order[is_removable[order]])

    def _get_labels(self, targets: EncodedTargets) -> Array:
        """Return the labels of `targets`, (r, columns), in the dtype of the training labels."""
        if self.encoding.classes is None:
            return targets.original_y
        return self.encoding.decode_labels(targets.class_indices)

    def _get_method(self, method: str | None) -> str:
        """Validate the `method` whose predictions are explained, or select the default."""
        default_method = get_default_method(self.state.baseline, self.encoding)
        if default_method == "predict" and self.encoding.classes is not None:
            raise ValueError(
                "The estimator has neither decision_function nor predict_proba, so its predictions "
                "have no numeric change. Pass y to explain or top_influences, which use the "
                "zero-one loss."
            )
        if method is None or method == default_method:
            return default_method
        self._check_method(method, tuple(dict.fromkeys([default_method, "predict_proba"])))
        return method

    def _check_method(self, method: object, allowed_methods: tuple[str, ...]) -> None:
        available_methods = [name for name in allowed_methods if hasattr(self.estimator, name)]
        check_method_available(method, available_methods, self.estimator)


def _select_first_output(deltas: Array) -> Array:
    return deltas[:, 0]


def _compute_weighted_mean(weights: Array, deltas: Array) -> Array:
    """Average `deltas`, (t, 1, r), over the test rows. One without weight may be NaN."""
    return weights[weights > 0] @ deltas[weights > 0, 0]
