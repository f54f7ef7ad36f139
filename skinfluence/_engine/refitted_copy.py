"""A copy of the user's estimator, refitted without some training rows."""

from copy import deepcopy
from typing import Any

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._sklearn.pipeline.proxies import unwrap_proxies
from .._transformers.dataset_edit import DatasetEdit
from .._transformers.pipeline_fitter import EstimatorRefit, PipelineFitter
from .._utils.indexing import RowGroups
from .._utils.typing import Estimator, IndexArray


def refit_estimator_without_rows(state: ExplainerState, row_indices: IndexArray) -> Estimator:
    """Return a deep copy of the estimator, refitted without the rows `row_indices`.

    Transformers are refitted by their own ``fit``. The coefficients come from our solver, and are
    written into copies of the base estimators.
    """
    row_indices = np.unique(row_indices)
    # Called for its validation: it raises ValueError if a whole class would be dropped.
    state.build_removal_perturbation(RowGroups([row_indices]))
    problem = state.problem
    base_estimators = deepcopy(problem.structure.base_estimators)
    # The memo for `deepcopy`: maps the id of each sub-estimator to its replacement in the copy.
    replacements: dict[int, Any] = dict(
        zip(map(id, problem.structure.base_estimators), base_estimators, strict=True)
    )
    progress = state.executor.show_task_progress("Refits")
    if problem.structure.transformers or problem.structure.target_wrappers or problem.has_kernel:
        with progress:
            refit = PipelineFitter(state.sensitivity_analyzer).fit_edited_data(
                DatasetEdit(state.n_samples, row_indices), ignore_unknown=False
            )
        refit.problem.set_coefficients(base_estimators, refit.problem.fitted_iterate.theta)
        for base_estimator in base_estimators:
            _update_input_feature_attributes(base_estimator, refit)
        replacements |= _copy_refitted_transformers_by_id(state, refit)
    else:
        with progress:
            param_delta = state.approximator.compute_group_removal_delta(row_indices)
        problem.set_coefficients(base_estimators, state.optimum.theta + param_delta)
    return deepcopy(state.estimator, replacements)


def _update_input_feature_attributes(base_estimator: Estimator, refit: EstimatorRefit) -> None:
    """Update the input features' count and names, since a refit can lose a token or category."""
    base_estimator.n_features_in_ = refit.problem.n_features
    if hasattr(base_estimator, "feature_names_in_") and hasattr(refit.X_transformed, "columns"):
        base_estimator.feature_names_in_ = np.array(list(refit.X_transformed.columns), object)


def _copy_refitted_transformers_by_id(
    state: ExplainerState, refit: EstimatorRefit
) -> dict[int, Estimator]:
    """Map the id of each original transformer to a copy of its refitted counterpart."""
    structure = state.problem.structure
    replacements = {}
    for transformers in (structure.transformers, *structure.other_output_transformers):
        for original, refitted in zip(transformers, refit.predictor.transformers, strict=True):
            replacements[id(original)] = deepcopy(unwrap_proxies(refitted, original))
    wrapper_pairs = zip(
        structure.target_wrappers, refit.problem.structure.target_wrappers, strict=True
    )
    for original, refitted in wrapper_pairs:
        replacements[id(original.transformer_)] = deepcopy(refitted.transformer_)
    return replacements
