"""The state of a fitted explainer, which every query reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._influence.approximator import NewtonApproximator, build_default_solver
from .._influence.refit.cache import RefitCache
from .._objective.perturbation import Perturbation
from .._optimize.lazy_optimum import LazyOptimum
from .._optimize.optimum import Optimum
from .._sklearn.inputs import EvaluationSet
from .._sklearn.problem.fitted_problem import FittedProblem
from .._sklearn.training_set import TrainingSet
from .._transformers.pipeline_fitter import RefittedPredictor
from .._transformers.sensitivity import SensitivityAnalyzer
from .._utils.indexing import RowGroups
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, Data, Estimator
from ..solvers import BaseSolver


@dataclass(frozen=True, eq=False)
class ExplainerState:
    """The fitted estimator, its objective and its training data, with lazily derived objects."""

    # The fitted copy of the user's estimator, and the problem extracted from it.
    estimator: Estimator
    problem: FittedProblem
    lazy_optimum: LazyOptimum
    executor: ParallelExecutor
    # If None, each query selects a solver.
    user_solver: BaseSolver | None
    is_first_order: bool
    # The training rows as passed to ``fit``, with their pandas index and their groups.
    X: Data
    y: Data
    sample_weight: Array | None = None
    pandas_index: Any = None
    groups: RowGroups | None = None
    # Derived from ``random_state``: it seeds the solver and the unseeded parts of the estimator.
    seed: int = 0

    @cached_property
    def approximator(self) -> NewtonApproximator:
        return NewtonApproximator(
            self.lazy_optimum.get_optimum(self.executor), self.user_solver, self.executor
        )

    @cached_property
    def solver(self) -> BaseSolver:
        """The value of ``solver_``: `user_solver`, or the default solver for the optimum."""
        return self.user_solver or build_default_solver(self.optimum)

    @property
    def optimum(self) -> Optimum:
        return self.approximator.optimum

    @property
    def n_samples(self) -> int:
        return self.problem.n_samples

    @property
    def training_set(self) -> TrainingSet:
        group_ids = None if self.groups is None else self.groups.to_group_ids(self.n_samples)
        return TrainingSet(self.X, self.y, self.sample_weight, group_ids)

    @cached_property
    def sensitivity_analyzer(self) -> SensitivityAnalyzer:
        return SensitivityAnalyzer(self.problem, self.optimum, self.X, self.y, self.executor)

    @cached_property
    def predictor_cache(self) -> RefitCache[RefittedPredictor]:
        """Refits of the whole estimator without some rows, which later queries reuse."""
        return RefitCache()

    @cached_property
    def training_evaluation_set(self) -> EvaluationSet:
        """The training rows as an `EvaluationSet`."""
        return self.problem.build_evaluation_set(
            self.problem.graph.trace_transform(self.X, is_training=True), self.y
        )

    @property
    def has_refittable_transformers(self) -> bool:
        has_refittable_node = any(not node.fixed_reason for node in self.problem.graph.nodes)
        return has_refittable_node or bool(self.sensitivity_analyzer.target_transformers)

    def compute_removable_mask(self) -> Array:
        """Return a mask of the rows whose removal leaves no class empty, (n,)."""
        weights = self.optimum.objective.weights
        return (weights.broadcast_to_rows(weights.count_rows_per_stratum()) > 1).all(
            axis=0
        ) | ~weights.nonzero_mask

    def build_removal_perturbation(self, groups: RowGroups) -> Perturbation:
        """Build one perturbation per group, which drops that group's rows.

        Raise ValueError if a group holds every row, or every row of a class, that has a nonzero
        weight. The refit would then be undefined, or have other classes.
        """
        perturbation = Perturbation.from_dropped_rows(groups.row_indices, self.n_samples)
        weights = self.optimum.objective.weights
        remaining_counts, is_emptied = self._count_remaining_rows_per_stratum(perturbation)
        emptied_strata = np.argwhere(is_emptied)
        if not len(emptied_strata):
            return perturbation
        group, output, stratum = emptied_strata[0]
        if self.problem.encoding.classes is None or not remaining_counts[group].any():
            raise groups.make_empty_refit_error(group)
        row = np.flatnonzero(weights.stratum_ids[output] == stratum)[0]
        column = sum(
            output_slice.stop <= output for output_slice in self.problem.encoding.output_slices
        )
        label = self.problem.encoded_targets.original_y[:, column].tolist()[row]
        raise groups.make_lost_class_error(group, label)

    def find_class_removals(self, perturbation: Perturbation) -> Array:
        """Return a mask of the perturbations that `build_removal_perturbation` rejects, (m,)."""
        is_emptied = self._count_remaining_rows_per_stratum(perturbation)[1]
        return np.asarray(is_emptied.any(axis=(1, 2)))

    def _count_remaining_rows_per_stratum(self, perturbation: Perturbation) -> tuple[Array, Array]:
        """Return the counts, and a mask of the strata that become empty, (m, outputs, strata)."""
        weights = self.optimum.objective.weights
        row_counts = weights.count_rows_per_stratum()
        remaining_counts = row_counts - weights.sum_per_stratum(
            perturbation.drop_indicator * weights.nonzero_mask
        )
        return remaining_counts, (remaining_counts == 0) & (row_counts > 0)

    def check_no_label_leakage(self, method_name: str) -> None:
        """Raise ValueError if leave-one-out predictions would use label-dependent features."""
        if self.has_label_leakage:
            raise ValueError(
                f"{method_name} would leak labels: a transformer of the pipeline was fitted "
                "with y, so each row's features depend on its own label. Use scikit-learn's "
                "cross_val_predict on the whole pipeline."
            )

    @property
    def has_label_leakage(self) -> bool:
        """Whether a transformer was fitted with y, so that features depend on their own label."""
        return self.problem.graph.has_label_dependence
