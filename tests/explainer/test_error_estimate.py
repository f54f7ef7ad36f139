"""`error_` is the relative error of the calling thread's latest result that covers every row."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import compute_relative_error, load_dataset, make_logistic_regression

from skinfluence import InfluenceExplainer, LiSSA
from skinfluence._budget.budget import Budget
from skinfluence._queries import matrix

X, y, X_test, y_test = load_dataset("cancer-scaled")


@pytest.fixture
def explainer(monkeypatch):
    # With no budget for optional refits, each result has a distinct error estimate.
    monkeypatch.setattr(Budget, "negligible_flops", 0.0)
    return InfluenceExplainer(make_logistic_regression()).fit(X, y)


def test_calls_on_row_subsets_do_not_update_error_estimate(explainer):
    assert explainer.error_ == 0.015
    explainer.explain(X_test, y_test)
    reported_error = explainer.error_
    assert 0 < reported_error != 0.015
    explainer.label_issues(influence=True)
    explainer.explain_params([3])
    explainer.explain_relabel(X_test, y_test, [3], 1 - y[[3]])
    explainer.top_influences(X_test, y_test)
    explainer.verify(X_test[:2], y_test[:2], rows=[3])
    assert explainer.error_ == reported_error == pickle.loads(pickle.dumps(explainer)).error_
    explainer.explain_params()
    assert explainer.error_ != reported_error


def test_error_estimate_is_thread_local(explainer):
    explainer.explain(X_test, y_test)
    main_thread_error = explainer.error_
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: explainer.error_).result() == 0.015
        pool.submit(explainer.self_influence).result()
        assert pool.submit(lambda: explainer.error_).result() not in (0.015, main_thread_error)
    assert explainer.error_ == main_thread_error


def test_error_estimate_aggregates_all_chunks(explainer, monkeypatch):
    errors, squared_norms = [], []
    for chunk in (slice(10), slice(10, 20)):
        squared_norms.append(np.sum(explainer.explain(X_test[chunk], y_test[chunk]) ** 2))
        errors.append(explainer.error_)
    monkeypatch.setattr(matrix, "_MAX_CHUNK_FLOATS", 10 * len(y))
    explainer.explain(X_test, y_test)
    assert explainer.error_ == pytest.approx(
        np.sqrt(np.average(np.square(errors), weights=squared_norms))
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_first_order_error_estimate_measures_solver_error():
    exact_explainer = InfluenceExplainer(make_logistic_regression(), method="first_order").fit(X, y)
    derivative = exact_explainer.explain(X_test[:1], y_test[:1])
    assert exact_explainer.error_ == 0
    lissa_explainer = InfluenceExplainer(
        make_logistic_regression(), solver=LiSSA(depth=300, scale=3), random_state=0
    )
    actual_error = compute_relative_error(
        lissa_explainer.fit(X, y).explain(X_test[:1], y_test[:1]), derivative
    )
    assert actual_error > 0.05 and actual_error / 3 < lissa_explainer.error_ < 3 * actual_error
