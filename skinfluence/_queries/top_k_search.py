"""The k most influential training rows, for each test row or for the mean test loss."""

from functools import partial

import numpy as np

from .._analysis.explainer_state import ExplainerState
from .._analysis.functionals import Functional, LossFunctional
from .._analysis.scan import LazyInfluenceMatrix, scan_influence_by_test_batch
from .._engine.engine import CandidateSelector, InfluenceEngine
from .._engine.quantities import MeanLossQuantity, Quantity
from .._influence.approximator import NewtonApproximator
from .._influence.estimates.newton_steps import NewtonSteps
from .._influence.refinement.rankings import (
    RankingKind,
    TopKCandidates,
    TopKRanking,
    compute_ranking_scores,
)
from .._utils.memory import generate_batches
from .._utils.parallel import ParallelExecutor
from .._utils.typing import Array
from .mean_loss import estimate_mean_influence_from_steps

# Heuristic: a single ranking can hold this multiple of the usual candidates at negligible cost.
_SINGLE_LIST_CANDIDATE_MULTIPLE = 10


def find_top_k(
    state: ExplainerState, functional: Functional, k: int, kind: RankingKind
) -> TopKRanking:
    """Return each test row's k most influential training rows and their deltas, both (t, k).

    If fewer than k rows are of the requested `kind`, the trailing entries are of the other kind;
    `compute_kind_mask` identifies them.
    """
    functional.check_values_bounded()
    engine = InfluenceEngine(state)
    t = functional.evaluation_set.n_samples
    # A ranking holds about ten arrays of 4 (k + 50) candidates. A correction holds all n rows.
    batches = (
        generate_batches(t, 40 * (k + 50))
        if engine.has_fixed_features(functional.evaluation_set)
        else generate_batches(t, 6 * state.n_samples, max_mib=256)
    )
    rankings = []
    for batch in batches:
        batch_functional = functional.select_test_rows(batch)
        scan_estimates = partial(_scan_test_row_estimates, batch_functional)
        rankings.append(engine.find_top_k(Quantity(batch_functional), scan_estimates, k, kind, t))
    return TopKRanking(*map(np.concatenate, zip(*rankings, strict=True)))


def find_top_k_for_mean_loss(
    state: ExplainerState, functional: LossFunctional, k: int, kind: RankingKind
) -> TopKRanking:
    """Return the k training rows with the most influence on the mean test loss, as (1, k)."""
    functional.check_values_bounded()
    return InfluenceEngine(state).find_top_k(
        MeanLossQuantity(functional),
        partial(_scan_mean_loss_estimates, functional, state.approximator),
        k,
        kind,
        n_rankings=1,
        candidate_multiple=_SINGLE_LIST_CANDIDATE_MULTIPLE,
    )


def compute_kind_mask(values: Array, kind: RankingKind) -> Array:
    """Return a mask of the `values` whose sign matches `kind`."""
    return (
        np.ones(values.shape, bool) if kind == "both" else compute_ranking_scores(values, kind) > 0
    )


def _scan_test_row_estimates(
    functional: Functional,
    newton_steps: NewtonSteps,
    select_candidates: CandidateSelector,
    executor: ParallelExecutor,
) -> TopKCandidates:
    candidate_batches: list[TopKCandidates] = []
    solve_error = scan_influence_by_test_batch(
        newton_steps,
        functional,
        executor,
        partial(select_candidates, newton_steps.predicted_relative_error),
        lambda _, candidates: candidate_batches.append(candidates),
    )
    newton_steps.solver.warn_if_inaccurate(solve_error)
    return TopKCandidates(*map(np.concatenate, zip(*candidate_batches, strict=True)))


def _scan_mean_loss_estimates(
    functional: LossFunctional,
    approximator: NewtonApproximator,
    newton_steps: NewtonSteps,
    select_candidates: CandidateSelector,
    executor: ParallelExecutor,
) -> TopKCandidates:
    estimate = estimate_mean_influence_from_steps(newton_steps, functional, approximator)
    newton_steps.solver.warn_if_inaccurate(estimate.solve_error)
    lazy_matrix = LazyInfluenceMatrix(
        lambda columns: estimate.values[None, columns], newton_steps.n_perturbations, 1
    )
    relative_errors = newton_steps.predicted_relative_error + estimate.extra_relative_error
    return select_candidates(relative_errors, lazy_matrix)
