"""The entry point for every result that concerns the whole estimator.

A query supplies a `Quantity`, and its estimate for the final model on fixed features. The engine
adds the effect of refitted transformers, and refits until the result meets its tolerance. For an
estimator without such transformers, it returns the model's result unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional
from .._analysis.scan import LazyInfluenceMatrix
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.refinement.rankings import RankingKind, TopKCandidates, TopKRanking
from .._influence.refinement.top_k import refine_top_k
from .._influence.refit.base import Refitter
from .._influence.result import InfluenceResult
from .._objective.perturbation import Perturbation
from .._sklearn.inputs import EvaluationSet
from .._transformers.dataset_edit import DatasetEdit
from .._transformers.pipeline_fitter import EstimatorRefit, PipelineFitter
from .._utils.indexing import RowGroups
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array, IndexArray
from .candidates import find_top_k_candidates
from .correction import TransformerCorrection
from .edits import EditSet, GroupRemovals, RowRemovals
from .error_control import bound_errors_for_top_k, refine_correction_to_tolerance
from .exact_model_refitter import ExactModelRefitter
from .pipeline_refitter import PipelineRefitter
from .quantities import LeftOutQuantity, Quantity
from .transformer_effects import TransformerEffect

# Maps the steps' predicted relative errors, (n,), and the model's estimates to candidates.
CandidateSelector = Callable[[Array, LazyInfluenceMatrix], TopKCandidates]
# Estimates a quantity from the steps, and applies the selector to each batch of its rankings.
EstimateScanner = Callable[[NewtonSteps, CandidateSelector, ParallelExecutor], TopKCandidates]


@dataclass(frozen=True, eq=False)
class InfluenceEngine:
    state: ExplainerState

    def has_fixed_features(self, evaluation_set: EvaluationSet) -> bool:
        """Return True if the model's result for dropping each row needs no correction."""
        return RowRemovals(self.state).compute_sensitivity(evaluation_set.trace) is None

    def estimate_all(
        self, quantity: Quantity, model_result: InfluenceResult, edits: EditSet | None = None
    ) -> InfluenceResult:
        """Complete `model_result`, (..., m), in place; warn if it misses the tolerance.

        `edits=None` drops each training row in turn. NaN entries are preserved.
        """
        correction = self._build_correction(quantity, model_result.values, edits)
        if correction is None:
            return model_result
        values = model_result.values.reshape(correction.effect.shape)
        relative_error = model_result.relative_error
        if quantity.functional.is_first_order:
            values += correction.effect
        else:
            relative_error = refine_correction_to_tolerance(values, relative_error, correction)
        return InfluenceResult(values.reshape(model_result.values.shape), relative_error)

    def find_top_k(
        self,
        quantity: Quantity,
        scan_estimates: EstimateScanner,
        k: int,
        kind: RankingKind,
        n_rankings: int,
        candidate_multiple: int = 1,
    ) -> TopKRanking:
        """Return the k highest-scoring dropped rows for each entry of `quantity`, (t, k).

        `n_rankings` counts the rankings of the whole query, which may take several calls.
        `candidate_multiple` scales the number of candidates that are tracked.
        """
        is_first_order = quantity.functional.is_first_order
        correction = self._build_correction(quantity, None, None)
        executor = self.state.executor
        if correction is not None:
            # A correction is too large to send to workers.
            executor = ParallelExecutor(1, executor.verbose)
            if not is_first_order:
                bound_errors_for_top_k(correction, k, kind)

        def find_candidates(steps: NewtonSteps, candidate_count: int) -> TopKCandidates:
            select_candidates = partial(
                _select_candidates, correction, steps, candidate_multiple * candidate_count, kind
            )
            return scan_estimates(steps, select_candidates, executor)

        def evaluate_param_deltas(row_indices: IndexArray, param_deltas: Array) -> Array:
            values = quantity.compute_entries_from_params(param_deltas)
            return values if correction is None else correction.add_effect(row_indices, values)

        return refine_top_k(
            self.state.approximator,
            find_candidates,
            evaluate_param_deltas,
            n_rankings,
            k,
            kind,
            is_first_order,
            None if is_first_order else correction,
        )

    def compute_exact(
        self, out: Array, quantity: Quantity, edits: EditSet, model_refitter: Refitter
    ) -> Array:
        """Fill `out`, (..., m), with the entries after an exact refit for each of `edits`.

        `model_refitter` serves the edits that change no transformer.
        """
        changes_state = edits.compute_state_change_mask(quantity.functional.evaluation_set.trace)
        _fill_exact_values(out, model_refitter, np.flatnonzero(~changes_state))
        _fill_exact_values(out, PipelineRefitter(quantity, edits), np.flatnonzero(changes_state))
        return out

    def compute_exact_removals(
        self, out: Array, quantity: Quantity, perturbation: Perturbation
    ) -> Array:
        """Call `compute_exact` for dropping each group of `perturbation`."""
        model_refitter = ExactModelRefitter(self.state.approximator, quantity, perturbation)
        return self.compute_exact(
            out, quantity, GroupRemovals(self.state, perturbation), model_refitter
        )

    def compute_reference_removals(self, quantity: Quantity, perturbation: Perturbation) -> Array:
        """Like `compute_exact_removals`, but rely on no rule, shortcut or earlier refit.

        Every transformer that is not held fixed by definition is cloned and fitted for each group.
        """
        state = self.state
        refitter: Refitter = ExactModelRefitter(state.approximator, quantity, perturbation)
        if state.has_refittable_transformers or state.problem.is_target_scaler_in_objective:
            edits = GroupRemovals(state, perturbation)
            refitter = PipelineRefitter(quantity, edits, uses_shortcuts=False)
        return refitter.compute_exact_values(np.arange(len(perturbation)))

    def compute_left_out_values(
        self, functional: Functional, groups: RowGroups, model_values: Array
    ) -> Array:
        """Complete the functional's value at each row after a refit without that row's group.

        `model_values`, (..., n), holds the values on fixed features, and is updated in place.
        """
        edits = GroupRemovals(self.state, self.state.build_removal_perturbation(groups))
        changes_state = edits.compute_state_change_mask(functional.evaluation_set.trace)
        changing_edits = list(map(edits.build_edit, np.flatnonzero(changes_state).tolist()))
        outcomes = PipelineRefitter(LeftOutQuantity(functional), edits).iter_outcomes(
            changing_edits
        )
        baseline_values = functional.compute_value_at_params(self.state.optimum.theta)
        for edit, outcome in zip(changing_edits, outcomes, strict=True):
            row_indices = edit.dropped_indices
            model_values[..., row_indices] = (
                baseline_values[row_indices] + outcome.get_entries(edit)
            ).T
        return model_values

    def refit_if_features_change(
        self, row_indices: IndexArray, evaluation_set: EvaluationSet | None
    ) -> EstimatorRefit | None:
        """Refit the whole estimator without `row_indices`; None if no transformer changes."""
        state = self.state
        if not state.has_refittable_transformers:
            return None
        edits = GroupRemovals(state, Perturbation.from_dropped_rows([row_indices], state.n_samples))
        trace = (evaluation_set or state.training_evaluation_set).trace
        if not edits.compute_state_change_mask(trace)[0]:
            return None
        return PipelineFitter(state.sensitivity_analyzer, evaluation_set).fit_edited_data(
            DatasetEdit(state.n_samples, np.sort(row_indices)),
            None if evaluation_set is None else trace,
        )

    def _build_correction(
        self, quantity: Quantity, model_effect: Array | None, edits: EditSet | None
    ) -> TransformerCorrection | None:
        edits = RowRemovals(self.state) if edits is None else edits
        sensitivity = edits.compute_sensitivity(quantity.functional.evaluation_set.trace)
        if sensitivity is None:
            return None
        if isinstance(edits, RowRemovals):
            effect = quantity.estimate_transformer_effect(self.state, sensitivity, model_effect)
        else:
            assert model_effect is not None
            effect = TransformerEffect(
                np.zeros(model_effect.shape), np.nan_to_num(model_effect), sensitivity
            )
        return TransformerCorrection(quantity, edits, effect)


def _fill_exact_values(out: Array, refitter: Refitter, perturbation_indices: IndexArray) -> None:
    if len(perturbation_indices):
        for batch, values in refitter.iter_exact_values(perturbation_indices):
            out[..., batch] = values


def _select_candidates(
    correction: TransformerCorrection | None,
    steps: NewtonSteps,
    candidate_count: int,
    kind: RankingKind,
    relative_errors: Array,
    model_estimates: LazyInfluenceMatrix,
) -> TopKCandidates:
    """Select candidates from `model_estimates`, after adding the transformers' effect to them."""
    if correction is None:
        return find_top_k_candidates(steps, relative_errors, candidate_count, kind, model_estimates)
    test_slice = model_estimates.test_slice
    estimates = replace(
        model_estimates,
        read_columns=lambda columns: correction.add_effect(
            columns, model_estimates.read_columns(columns), test_slice
        ),
    )
    return find_top_k_candidates(
        steps,
        np.where(correction.is_refitted, 0, relative_errors),
        candidate_count,
        kind,
        estimates,
        None if steps.is_first_order else correction.error_bounds[test_slice],
    )
