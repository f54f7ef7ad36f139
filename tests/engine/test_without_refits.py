"""The transformers' part of each influence, where no pipeline refit can hide a wrong derivative.

That part is the result for the pipeline minus the result for its final estimator on fixed,
already transformed features. The expected value is the same difference of scikit-learn refits.
The tolerances allow for second-order terms, which are about 10% with 150 training rows. A missing
effect has a relative error of 1, and a wrong sign has a relative error of 2.

The last tests enable some refits again, to check how they are combined with that effect.
"""

from functools import cache

import numpy as np
import pytest
from pipelines import (
    PIPELINE_CASES,
    clone_pipeline_with_tight_tolerance,
    compute_pipeline_losses,
    load_pipeline_dataset,
)
from reference import compute_refit_changes, compute_relative_error, make_datasets_without_groups
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._engine import error_control
from skinfluence._engine.correction import TransformerCorrection

METHODS = ["newton", "first_order"]
# Their transformers are piecewise constant in the training data.
SELECTION_CASES = ["selection, regression", "selection, counts"]
TOLERANCE = 0.25
# Dropping a document removes its rare words from the vocabulary, which is not a small change.
TEXT_TOLERANCE = 0.6


@pytest.fixture
def disable_refinement(monkeypatch):
    """Skip the pipeline refits that reduce the error, but keep those at discontinuities."""
    monkeypatch.setattr(error_control, "refine_to_tolerance", lambda *args: 0.0)
    monkeypatch.setattr(error_control, "refit_all_if_affordable", lambda *args: None)
    monkeypatch.setattr(error_control, "measure_remaining_errors", lambda *args: np.zeros((1, 1)))


@pytest.fixture
def disable_refits(monkeypatch, disable_refinement):
    """Skip all pipeline refits."""
    monkeypatch.setattr(TransformerCorrection, "refit_perturbations", lambda *args: None)


class Problem:
    """A pipeline with its training data and test data."""

    def __init__(self, pipeline, X, y, X_test, y_test):
        self.pipeline = pipeline
        self.X, self.y, self.X_test, self.y_test = X, y, X_test, y_test
        self.reference = clone_pipeline_with_tight_tolerance(pipeline)
        if isinstance(self.reference[-1], LogisticRegression):
            # On text, newton-cg exhausts max_iter before it reaches a smaller tol.
            self.reference[-1].set_params(tol=1e-9)
        self.fitted = clone(self.reference).fit(X, y)
        self.losses = compute_pipeline_losses(self.fitted, X_test, y_test)
        self.loss_deltas = {}

    def fit_explainer(self, method="newton"):
        return InfluenceExplainer(self.pipeline, method=method).fit(self.X, self.y)

    def fix_transformers(self):
        """Return the problem of the final estimator alone, on the transformed data."""
        estimator = clone(self.pipeline[-1])
        if isinstance(estimator, TransformedTargetRegressor):
            scaler = self.fitted[-1].transformer_
            fixed_transformer = FunctionTransformer(scaler.transform, scaler.inverse_transform)
            estimator.set_params(transformer=fixed_transformer)
        Z, Z_test = (
            self.fitted[:-1].transform(X) if len(self.fitted) > 1 else X
            for X in (self.X, self.X_test)
        )
        return Problem(make_pipeline(estimator), Z, self.y, Z_test, self.y_test)

    def refit_without(self, row_indices):
        return clone(self.reference).fit(
            *make_datasets_without_groups(self.X, self.y, [row_indices])[0]
        )

    def compute_loss_deltas(self, row_indices):
        """Return the change in each test loss after a scikit-learn refit without each row."""
        for index in set(row_indices) - self.loss_deltas.keys():
            losses = compute_pipeline_losses(self.refit_without(index), self.X_test, self.y_test)
            self.loss_deltas[index] = losses - self.losses
        return np.column_stack([self.loss_deltas[index] for index in row_indices])


@cache
def load_problems(name):
    """Return the problem of a pipeline case, and the same with fixed transformers."""
    pipeline, dataset = PIPELINE_CASES[name]
    X, y, X_test, y_test = load_pipeline_dataset(dataset)
    problem = Problem(pipeline, X, y, X_test[:8], y_test[:8])
    return problem, problem.fix_transformers()


@cache
def find_continuous_rows(name):
    """Return the training rows for which the library relies on the first-order effect."""
    problem, _ = load_problems(name)
    state = problem.fit_explainer()._get_state()
    sensitivity = state.sensitivity_analyzer.compute_loo_sensitivity(
        state.problem.graph.trace_transform(problem.X_test)
    )
    if sensitivity is None:
        return np.arange(len(problem.y))
    return np.flatnonzero(sensitivity.discontinuity_ids == 0)


def select_largest_rows(name, effects, count=5):
    candidates = find_continuous_rows(name)
    norms = np.linalg.norm(np.atleast_2d(effects)[:, candidates], axis=0)
    return candidates[np.argsort(-norms, kind="stable")[:count]]


def compute_transformer_effect(name, compute_result):
    problem, fixed_problem = load_problems(name)
    return compute_result(problem) - compute_result(fixed_problem)


def estimate_effects(name, method, **params):
    return compute_transformer_effect(
        name, lambda p: p.fit_explainer(method).explain(p.X_test, p.y_test, **params)
    )


def compute_expected_effects(name, row_indices):
    return compute_transformer_effect(name, lambda p: p.compute_loss_deltas(row_indices))


def compute_median_error(actual, expected):
    """Return the median relative error of the columns in which `expected` is not negligible.

    The median ignores high-leverage rows, whose effect is far from linear.
    """
    actual, expected = np.atleast_2d(actual, expected)
    norms = np.linalg.norm(expected, axis=0)
    is_checked = norms > 0.01 * norms.max()
    return np.median(np.linalg.norm(actual - expected, axis=0)[is_checked] / norms[is_checked])


@pytest.mark.usefixtures("disable_refits")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [name for name in PIPELINE_CASES if name not in SELECTION_CASES])
def test_transformer_effect_matches_sklearn_refits(name, method):
    effects = estimate_effects(name, method)
    row_indices = select_largest_rows(name, effects)
    expected = compute_expected_effects(name, row_indices)
    max_error = TEXT_TOLERANCE if PIPELINE_CASES[name][1] == "documents" else TOLERANCE
    assert compute_median_error(effects[:, row_indices], expected) < max_error


@pytest.mark.usefixtures("disable_refits")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", SELECTION_CASES)
def test_selector_has_no_effect_except_at_discontinuities(name, method):
    effects = estimate_effects(name, method)
    row_indices = select_largest_rows(name, effects)
    expected = compute_expected_effects(name, row_indices)
    total_deltas = load_problems(name)[0].compute_loss_deltas(row_indices)
    assert np.linalg.norm(effects[:, row_indices] - expected) < 1e-6 * np.linalg.norm(total_deltas)


@pytest.mark.usefixtures("disable_refits")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["median, least squares", "whitened"])
def test_transformer_effect_on_mean_loss_matches_sklearn_refits(name, method):
    weights = np.arange(1.0, 9.0)
    effects = estimate_effects(name, method, reduce="mean", sample_weight=weights)
    row_indices = select_largest_rows(name, effects)
    expected = np.average(compute_expected_effects(name, row_indices), axis=0, weights=weights)
    assert compute_median_error(effects[row_indices], expected) < TOLERANCE


@pytest.mark.usefixtures("disable_refits")
@pytest.mark.parametrize("name", ["median, least squares", "PCA, selection"])
def test_transformer_effect_on_self_influence_matches_sklearn_refits(name):
    effects = compute_transformer_effect(name, lambda p: p.fit_explainer().self_influence())
    row_indices = select_largest_rows(name, effects)

    def compute_self_influence(problem):
        X, y = problem.X, problem.y
        datasets = make_datasets_without_groups(X, y, row_indices)
        deltas = compute_refit_changes(
            problem.reference,
            (X, y),
            datasets,
            lambda fitted: compute_pipeline_losses(fitted, X, y),
        )
        return deltas[row_indices].diagonal()

    expected = compute_transformer_effect(name, compute_self_influence)
    assert compute_median_error(effects[row_indices], expected) < TOLERANCE


@pytest.mark.usefixtures("disable_refits")
@pytest.mark.parametrize("name", ["linear kernel", "target"])
def test_transformer_effect_on_loo_predict_matches_sklearn_refits(name):
    effects = compute_transformer_effect(name, lambda p: p.fit_explainer().loo_predict())
    row_indices = select_largest_rows(name, effects)
    expected = compute_transformer_effect(
        name, lambda p: np.array([p.refit_without(i).predict(p.X[[i]])[0] for i in row_indices])
    )
    assert compute_median_error(effects[row_indices], expected) < TOLERANCE


@pytest.mark.parametrize("method", METHODS)
def test_top_influences_include_transformer_effect_without_refit_budget(monkeypatch, method):
    monkeypatch.setattr(Budget, Budget.get_max_pipeline_refit_flops.__name__, lambda *args: 0.0)
    name = "median, least squares"
    problem, fixed_problem = load_problems(name)
    explainer = problem.fit_explainer(method)
    test_data = problem.X_test[:1], problem.y_test[:1]
    if method == "newton":
        with pytest.warns(ConvergenceWarning, match="simpleimputer"):
            top = explainer.top_influences(*test_data, k=5)
    else:
        top = explainer.top_influences(*test_data, k=5)
    row_indices = top["position"].to_numpy()
    fixed_scores = fixed_problem.fit_explainer(method).explain(
        fixed_problem.X_test, fixed_problem.y_test
    )
    effects = top["change_if_removed"].to_numpy() - fixed_scores[0, row_indices]
    assert (
        compute_relative_error(effects, compute_expected_effects(name, row_indices)[0]) < TOLERANCE
    )


@pytest.mark.usefixtures("disable_refinement")
def test_one_refit_corrects_all_rows_with_same_discontinuity():
    name = "selection, regression"
    problem, _ = load_problems(name)
    row_indices = np.setdiff1d(np.arange(len(problem.y)), find_continuous_rows(name))
    actual = estimate_effects(name, "newton")[:, row_indices]
    assert compute_relative_error(actual, compute_expected_effects(name, row_indices)) < TOLERANCE


def test_top_influences_correct_first_order_effect_by_refits():
    """With refits enabled, the error falls below that of the first-order effect."""
    problem, _ = load_problems("linear kernel")
    expected = problem.compute_loss_deltas(np.arange(len(problem.y)))[0]
    top = problem.fit_explainer().top_influences(problem.X_test[:1], problem.y_test[:1], k=5)
    expected_indices = np.argsort(-np.abs(expected))[:5]
    np.testing.assert_array_equal(top["position"], expected_indices)
    np.testing.assert_allclose(top["change_if_removed"], expected[expected_indices], rtol=0.02)


def test_explain_corrects_first_order_effect_by_refits():
    problem, _ = load_problems("linear kernel")
    expected = problem.compute_loss_deltas(np.arange(len(problem.y)))
    assert (
        compute_relative_error(
            problem.fit_explainer().explain(problem.X_test, problem.y_test), expected
        )
        < 0.03
    )


def test_loo_predict_refits_transformers_without_each_group():
    problem, _ = load_problems("rbf")
    pipeline, X, y = problem.pipeline, problem.X, problem.y
    groups = np.arange(len(y)) % 4
    expected = cross_val_predict(pipeline, X, y, groups=groups, cv=LeaveOneGroupOut())
    actual = InfluenceExplainer(pipeline).fit(X, y, groups=groups).loo_predict()
    assert compute_relative_error(actual, expected) < 1e-6
