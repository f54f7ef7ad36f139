"""Arguments shared by several explainer methods have the same meaning and validation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import load_dataset
from sklearn import linear_model as lm

from skinfluence import CleanedModel, InfluenceExplainer, LiSSA

X, Y, X_TEST, Y_TEST = (array[:120] for array in load_dataset("visits"))
GROUPS = np.arange(len(Y)) % 6
ROWS = np.arange(3)
EXTRA_ARGS_BY_METHOD = {
    "explain": (),
    "explain_groups": (GROUPS,),
    "explain_additions": (X[:3], Y[:3]),
    "explain_relabel": (ROWS, Y[:3] + 1),
    "top_influences": (),
    "top_groups": (GROUPS,),
    "explain_features": (ROWS,),
    "verify": (),
    "s_test": (),
    "check": (),
    "score": (),
}


@pytest.fixture(scope="module")
def explainer():
    return InfluenceExplainer(lm.PoissonRegressor(max_iter=1000)).fit(X, Y)


@pytest.mark.parametrize("method_name", ["explain_groups", "explain_additions", "explain_relabel"])
def test_reduce_mean_equals_weighted_average_of_matrix(explainer, method_name):
    method = getattr(explainer, method_name)
    arguments = X_TEST, Y_TEST, *EXTRA_ARGS_BY_METHOD[method_name]
    weights = np.arange(len(Y_TEST))
    expected = np.average(method(*arguments), axis=0, weights=weights)
    assert_allclose(method(*arguments, reduce="mean", sample_weight=weights), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="needs reduce='mean'"):
        method(*arguments, sample_weight=weights)


def test_explain_with_groups_equals_explain_groups(explainer):
    expected = explainer.explain_groups(X_TEST, Y_TEST, GROUPS)
    assert_allclose(explainer.explain(X_TEST, Y_TEST, groups=GROUPS), expected)


@pytest.mark.parametrize("method_name", EXTRA_ARGS_BY_METHOD)
@pytest.mark.parametrize(
    ("value", "message"), [(-1, "non-negative targets"), (np.nan, "y contains NaN")]
)
def test_invalid_target_raises_same_error_in_every_method(explainer, method_name, value, message):
    y = np.append(Y_TEST[:-1], value)
    with pytest.raises(ValueError, match=message):
        getattr(explainer, method_name)(X_TEST, y, *EXTRA_ARGS_BY_METHOD[method_name])


def test_smallest_flip_rejects_nan_max_fraction(explainer):
    with pytest.raises(ValueError, match="max_fraction must be"):
        explainer.smallest_flip(coef=0, max_fraction=np.nan)


@pytest.mark.parametrize("param_name", ["scale", "damping", "tol"])
def test_lissa_rejects_nan_parameter(param_name):
    with pytest.raises(ValueError, match=f"{param_name} must be a finite number"):
        InfluenceExplainer(lm.Ridge(), solver=LiSSA(**{param_name: np.nan})).fit(X, Y)


def test_label_issues_rejects_reviewed_target_outside_loss_domain(explainer):
    with pytest.raises(ValueError, match="non-negative targets"):
        explainer.label_issues({0: -1})


@pytest.mark.parametrize("estimator_class", [InfluenceExplainer, CleanedModel])
def test_fit_rejects_groups_with_ambiguous_index_alignment(estimator_class):
    frame = pd.DataFrame(X)
    groups = pd.Series(GROUPS).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="by position or by index"):
        estimator_class(lm.Ridge()).fit(frame, Y, groups=groups)
    estimator_class(lm.Ridge()).fit(frame, Y, groups=groups.loc[frame.index])


def test_explain_metric_on_probabilities_matches_explain_prediction():
    X, y, X_test, _ = load_dataset("wine")
    explainer = InfluenceExplainer(lm.LogisticRegression(solver="newton-cholesky")).fit(X, y)
    actual = explainer.explain_metric(
        X_test, lambda proba: proba[:, 0].mean(), method="predict_proba"
    )
    expected = explainer.explain_prediction(X_test, method="predict_proba")[..., 0].mean(axis=0)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
