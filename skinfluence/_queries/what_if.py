"""Influence of other perturbations than one dropped row: groups, added rows and new labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional, LossFunctional
from .._engine.edits import Additions, Relabelings
from .._engine.engine import InfluenceEngine
from .._engine.exact_model_refitter import ExactModelRefitter
from .._engine.quantities import Quantity, SummaryQuantity
from .._influence.approximator import NewtonApproximator
from .._influence.refit.base import Refitter
from .._influence.result import InfluenceResult
from .._objective.perturbation import Perturbation
from .._sklearn.inputs import EvaluationSet
from .._sklearn.pipeline.graph import TransformTrace
from .._sklearn.target_encoding import EncodedTargets
from .._utils.memory import check_array_size, generate_batches
from .._utils.typing import Array, IndexArray, Matrix
from .direct_refits import compute_direct_refit_deltas, should_refit_directly
from .matrix import fill_model_influence_matrix

# The memory limit for one chunk of new rows.
_CHUNK_MIB = 64
# A chunk may extend a row-span basis by max(n_samples, _MIN_ROW_SPAN_GROWTH) rows.
_MIN_ROW_SPAN_GROWTH = 128


def compute_group_influence(
    state: ExplainerState,
    functional: Functional,
    perturbation: Perturbation,
    output_shape: tuple[int, ...] = (),
) -> Array:
    """Compute the functional's delta in an exact refit without each group, (t, *outputs, m).

    Test rows at which the functional is unbounded get NaN.
    """
    shape = functional.evaluation_set.n_samples, *output_shape, len(perturbation)
    check_array_size(shape, "The result", "Use fewer test rows or groups.")
    quantity = Quantity(replace(functional, is_first_order=False))
    influence = InfluenceEngine(state).compute_exact_removals(
        np.empty(shape), quantity, perturbation
    )
    influence[functional.compute_unbounded_mask()] = np.nan
    return influence


def compute_group_mean_and_standard_error(
    state: ExplainerState, functional: LossFunctional, perturbation: Perturbation
) -> Array:
    """Compute each group's exact mean loss delta, and its standard error, (2, m)."""
    functional.check_values_bounded()
    quantity = SummaryQuantity(
        replace(functional, is_first_order=False),
        partial(compute_mean_and_standard_error, functional.evaluation_set.normalized_weights),
    )
    out = np.empty((2, len(perturbation)))
    return InfluenceEngine(state).compute_exact_removals(out, quantity, perturbation)


def compute_relabeling_influence(
    state: ExplainerState,
    evaluation_set: EvaluationSet,
    row_indices: IndexArray,
    new_targets: EncodedTargets,
) -> Array:
    """Compute the test loss delta when each of `row_indices` alone gets its new label, (t, r).

    For the model, a relabelling drops the row and adds it with the new label and the same weight.
    """
    problem = state.problem
    objective = state.optimum.objective
    check_array_size(
        (evaluation_set.n_samples, len(row_indices)), "The result", "Use fewer test rows or rows."
    )
    functional = LossFunctional(
        state.optimum, problem.prediction_map, evaluation_set, is_first_order=False
    )
    influence = np.empty((evaluation_set.n_samples, len(row_indices)))
    for chunk in _split_perturbations_into_chunks(state, len(row_indices)):
        chunk_indices = row_indices[chunk]
        weights = objective.weights.sample_weight[0, chunk_indices]
        added_rows = problem.build_added_rows(
            objective.design.select_rows(chunk_indices), new_targets.select_rows(chunk), weights
        )
        perturbation = Perturbation.from_relabeled_rows(chunk_indices, added_rows, state.n_samples)
        _fill_influence_chunk(influence[:, chunk], state.approximator, functional, perturbation)
    edits = Relabelings(state, row_indices, new_targets)
    model_result = InfluenceResult(influence, 0.0)
    return InfluenceEngine(state).estimate_all(Quantity(functional), model_result, edits).values


def compute_addition_influence(
    state: ExplainerState,
    evaluation_set: EvaluationSet,
    new_rows_trace: TransformTrace,
    new_targets: EncodedTargets,
    groups: list[IndexArray] | None,
) -> Array:
    """Compute the test loss delta when each new row, or each of `groups`, is added, (t, m).

    Single rows are estimated to the tolerance, and groups are refitted exactly.
    """
    X = state.problem.get_transformed_features(new_rows_trace)
    edits = Additions(
        state, new_rows_trace, new_targets, np.arange(X.shape[0]) if groups is None else groups
    )
    shape = evaluation_set.n_samples, len(edits)
    check_array_size(shape, "The result", "Use fewer test rows or new rows.")
    influence = np.empty(shape)
    functional = LossFunctional(
        state.optimum, state.problem.prediction_map, evaluation_set, is_first_order=False
    )
    engine = InfluenceEngine(state)
    new_rows = _NewRows(state, evaluation_set, X, new_targets)
    if groups is not None:
        model_refitter = _AddedGroupRefitter(new_rows, groups)
        engine.compute_exact(influence, Quantity(functional), edits, model_refitter)
        influence[functional.compute_unbounded_mask()] = np.nan
        return influence
    for chunk in _split_perturbations_into_chunks(state, len(edits)):
        row_indices = np.arange(chunk.start, chunk.stop)
        additions = new_rows.prepare_additions(row_indices, row_indices - chunk.start)
        _fill_influence_chunk(influence[:, chunk], *additions)
    return engine.estimate_all(Quantity(functional), InfluenceResult(influence, 0.0), edits).values


@dataclass(frozen=True, eq=False)
class _NewRows:
    """Candidate rows in the final model's features, and the test rows to evaluate them on."""

    state: ExplainerState
    evaluation_set: EvaluationSet
    X: Matrix
    targets: EncodedTargets

    def prepare_additions(
        self, row_indices: IndexArray, member_indices: IndexArray | list[IndexArray]
    ) -> tuple[NewtonApproximator, Functional, Perturbation]:
        """Build one perturbation per entry of `member_indices`, which index into `row_indices`.

        If the objective's basis is the span of the training rows, it is extended by the new rows.
        The returned approximator and loss functional are in that basis.
        """
        problem = self.state.problem
        approximator = self.state.approximator
        X = self.X[row_indices]
        if problem.basis is not None:
            problem.basis.check_supports_added_rows(X)
        if problem.has_row_dependent_basis:
            problem = problem.with_row_span_basis(X)
            approximator = approximator.build_for_objective(problem.fitted_iterate)
        added_rows = problem.build_added_rows(
            problem.build_objective_design(X),
            self.targets.select_rows(row_indices),
            np.ones(len(row_indices)),
        )
        functional = LossFunctional(
            approximator.optimum,
            problem.prediction_map,
            replace(self.evaluation_set, basis=problem.basis),
            is_first_order=False,
        )
        perturbation = Perturbation.from_added_rows(added_rows, member_indices, problem.n_samples)
        return approximator, functional, perturbation


@dataclass(frozen=True, eq=False)
class _AddedGroupRefitter(Refitter):
    """Refits the model on fixed features with each group of new rows, in bounded memory."""

    new_rows: _NewRows
    groups: list[IndexArray]

    @property
    def refit_cost(self) -> float:
        return self.new_rows.state.optimum.refit_cost

    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        m = len(perturbation_indices)
        rows_per_group = self.new_rows.X.shape[0] / m
        for chunk in _split_perturbations_into_chunks(self.new_rows.state, m, rows_per_group):
            chunk_indices = perturbation_indices[chunk]
            groups = [self.groups[index] for index in chunk_indices]
            row_indices = np.unique(np.concatenate(groups))
            approximator, functional, perturbation = self.new_rows.prepare_additions(
                row_indices, [np.searchsorted(row_indices, group) for group in groups]
            )
            refitter = ExactModelRefitter(approximator, Quantity(functional), perturbation)
            for batch, values in refitter.iter_exact_values(np.arange(len(groups))):
                yield chunk_indices[batch], values


def _fill_influence_chunk(
    out: Array, approximator: NewtonApproximator, functional: Functional, perturbation: Perturbation
) -> None:
    """Write the model-only deltas for single-row perturbations into `out`, (t, r)."""
    if should_refit_directly(approximator, len(perturbation)):
        out[...] = functional.compute_deltas_from_params(
            compute_direct_refit_deltas(approximator, perturbation)
        )
        out[functional.compute_unbounded_mask()] = np.nan
    else:
        fill_model_influence_matrix(out, approximator, functional, perturbation)


def compute_mean_and_standard_error(test_weights: Array, deltas: Array) -> Array:
    """Return the weighted mean of `deltas`, (t, m), and its standard error, stacked as (2, m).

    For `test_weights` w that sum to 1, of which t are nonzero, the variance of the mean is
    ``t / (t − 1) · Σ w² (delta − mean)²``. It is NaN for t = 1.
    """
    mean = test_weights @ deltas
    t = np.count_nonzero(test_weights)
    bessel_correction = t / (t - 1) if t > 1 else np.nan
    variance = test_weights**2 @ (deltas - mean) ** 2 * bessel_correction
    return np.array([mean, np.sqrt(variance)])


def _split_perturbations_into_chunks(
    state: ExplainerState, perturbation_count: int, rows_per_perturbation: float = 1
) -> list[slice]:
    """Split into chunks whose new rows fit in memory, and at most double a row-span basis."""
    K = len(state.optimum.theta)
    # Heuristic: four copies of the row, its predictions and derivatives, and its K × K leverage.
    floats_per_row = 4 * state.problem.X.size / state.n_samples + 30 * K + K * K
    if state.problem.has_row_dependent_basis:
        floats_per_chunk = _CHUNK_MIB * 2**17
        floats_per_row = max(
            floats_per_row, floats_per_chunk / max(state.n_samples, _MIN_ROW_SPAN_GROWTH)
        )
    return generate_batches(
        perturbation_count, floats_per_row * rows_per_perturbation, max_mib=_CHUNK_MIB
    )
