"""`fit` defers a classifier's full convergence and inverse Hessian until a query needs them."""

import pickle
import warnings

import numpy as np
import pytest
from reference import compute_relative_error, load_dataset
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from skinfluence import InfluenceExplainer
from skinfluence._optimize import lazy_optimum


@pytest.fixture
def minimization_calls(monkeypatch):
    """Record the arguments of each call to `complete_minimization`."""
    calls, complete_minimization = [], lazy_optimum.complete_minimization

    def record_call(*args, **kwargs):
        calls.append(args)
        return complete_minimization(*args, **kwargs)

    monkeypatch.setattr(lazy_optimum, "complete_minimization", record_call)
    return calls


@pytest.mark.parametrize("dataset_name", ["cancer-scaled", "digits-scaled"])
def test_minimization_completes_once_and_only_on_demand(dataset_name, minimization_calls):
    X, y = load_dataset(dataset_name)[:2]
    explainer = InfluenceExplainer(LogisticRegression(C=0.1)).fit(X, y)
    explainer.label_issues()
    explainer.score(X, y)
    assert not minimization_calls
    explainer.explain_groups(X[:3], y[:3], [[0, 1]])
    explainer.top_influences(X[:1], y[:1])
    assert len(minimization_calls) == 1


def test_pickled_lazy_explainer_matches_eager_explainer():
    X, y = load_dataset("cancer-scaled")[:2]
    lazy_explainer = pickle.loads(pickle.dumps(InfluenceExplainer(LogisticRegression()).fit(X, y)))
    eager_explainer = InfluenceExplainer(LogisticRegression(), solver="cholesky").fit(X, y)
    assert (
        compute_relative_error(
            lazy_explainer.s_test(X[:5], y[:5]), eager_explainer.s_test(X[:5], y[:5])
        )
        < 1e-7
    )


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_fit_detects_early_stop_on_ill_conditioned_features(seed, n_classes):
    """Powers of a feature whose mean far exceeds its spread are collinear, which stalls L-BFGS."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=2000)
    y = np.digitize(x**2 + 0.3 * rng.normal(size=2000), [0.5, 1.5][: n_classes - 1])
    X = PolynomialFeatures(include_bias=False).fit_transform(1 + x[:, None] / 300)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    model = LogisticRegression(C=1e6, tol=1e-3)
    with pytest.warns(ConvergenceWarning, match="stopped early"):
        explainer = InfluenceExplainer(model).fit(X, y)
    with warnings.catch_warnings(action="ignore"):
        converged_model = model.set_params(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert np.mean(explainer.predict(X) == converged_model.predict(X)) > 0.995


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("start_std", [0, 1e7])
def test_fit_converges_on_collinear_timestamps(start_std, n_classes):
    """The label depends on the small difference between two large timestamps."""
    rng = np.random.default_rng(0)
    start = 1.7e9 + start_std * rng.normal(size=2000)
    duration = 10 * rng.normal(size=2000)
    y = np.digitize(duration + 3 * rng.normal(size=2000), [0, 8][: n_classes - 1])
    X = np.column_stack([start, start + duration])
    with warnings.catch_warnings(action="ignore"):
        explainer = InfluenceExplainer(LogisticRegression()).fit(X, y)
    assert explainer.score(X, y) > 0.75
