"""Refits see the data as the user's own fit would: its dtypes, its columns and its ranges."""

import numpy as np
import pandas as pd
import pytest
from reference import compute_relative_error
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
    TargetEncoder,
)

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._transformers.pipeline_fitter import PipelineFitter

pytestmark = pytest.mark.filterwarnings("error:Estimated relative error")


def make_frame(row_count):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    return X, X.sum(axis=1).to_numpy() + rng.normal(size=row_count)


def compute_loss_deltas(model, X, y, X_test, y_test, training_sets):
    baseline_losses, *losses = (
        (clone(model).fit(*training_set).predict(X_test) - y_test) ** 2
        for training_set in [(X, y), *training_sets]
    )
    return np.column_stack(losses) - baseline_losses[:, None]


def check_removals(model, X, y, test_row_count=5):
    """Compare three calls with refits, using the last rows as test rows."""
    X, y, X_test, y_test = (
        X[:-test_row_count],
        y[:-test_row_count],
        X[-test_row_count:],
        y[-test_row_count:],
    )
    masks = ~np.eye(len(y), dtype=bool)
    expected = compute_loss_deltas(model, X, y, X_test, y_test, ((X[m], y[m]) for m in masks))
    explainer = InfluenceExplainer(model).fit(X, y)
    assert compute_relative_error(explainer.explain(X_test, y_test), expected) < 0.03
    actual = explainer.verify(X_test, y_test, rows=[0, 1]).actual
    assert compute_relative_error(actual, expected[:, :2]) < 1e-3
    np.testing.assert_allclose(
        explainer.refit_without([0]).predict(X_test[:1]),
        clone(model).fit(X[1:], y[1:]).predict(X_test[:1]),
        rtol=1e-4,
    )


def test_added_rows_keep_categorical_dtype():
    X, y = make_frame(43)
    X["kind"] = np.resize(list("xyz"), 43)
    y = y + 3 * (X["kind"] == "x").to_numpy()
    X_train, X_new = (part.astype({"kind": "category"}) for part in (X[:40], X[41:]))
    encoder = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_include="category")),
        (SimpleImputer(), ["a", "b"]),
        (make_pipeline(StandardScaler(), PolynomialFeatures()), ["c"]),
    )
    data = make_pipeline(encoder, Ridge()), X_train, y[:40], X_train[:5], y[:5]
    X = X.astype({"kind": "category"})
    row_sets = ([*range(40), index] for index in (41, 42))
    expected = compute_loss_deltas(*data, ((X.iloc[rows], y[rows]) for rows in row_sets))
    actual = InfluenceExplainer(data[0]).fit(*data[1:3]).explain_additions(*data[3:], X_new, y[41:])
    assert compute_relative_error(actual, expected) < 0.03


def test_lost_category_shifts_columns_that_later_step_selects_by_position():
    X, y = make_frame(45)
    X["kind"] = ["rare", *np.resize(list("xyz"), 44)]
    X["b"] *= 0.01
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    model = make_pipeline(
        make_column_transformer((encoder, ["kind"]), remainder="passthrough"),
        make_column_transformer((StandardScaler(), slice(4, 5)), remainder="passthrough"),
        Ridge(),
    )
    check_removals(model, X, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_selector_by_dtype_sees_float32_columns(dtype):
    X, y = make_frame(45)
    features = make_pipeline(StandardScaler(), PolynomialFeatures())
    selector = make_column_transformer((features, make_column_selector(dtype_include=dtype)))
    check_removals(make_pipeline(selector, Ridge()), X.astype({"c": "float32"}), y)


@pytest.mark.parametrize("first_missing_row", [0, 41], ids=["training rows", "test rows only"])
def test_float32_sentinel_stays_missing(first_missing_row):
    X, y = make_frame(45)
    X = np.array(X, np.float32)
    X[first_missing_row::3, 1] = -999.9
    check_removals(make_pipeline(SimpleImputer(missing_values=-999.9), Ridge()), X, y)


def test_smooth_user_function_after_imputer_needs_few_refits(monkeypatch):
    monkeypatch.setattr(Budget, "pipeline_flops_beyond_target", 0.0)
    X, y = make_frame(3005)
    X = X.mask(np.random.default_rng(1).random(X.shape) < 0.1).to_numpy()
    model = make_pipeline(SimpleImputer(), FunctionTransformer(lambda Z: Z + np.tanh(Z)), Ridge())
    data = model, X[:-5], y[:-5], X[-5:], y[-5:]
    masks = np.arange(3000) != np.arange(40)[:, None]
    expected = compute_loss_deltas(*data, ((X[:-5][m], y[:-5][m]) for m in masks))
    edits, fit_edited_data = [], PipelineFitter.fit_edited_data
    monkeypatch.setattr(
        PipelineFitter,
        "fit_edited_data",
        lambda fitter, edit, *args: edits.append(edit) or fit_edited_data(fitter, edit, *args),
    )
    actual = InfluenceExplainer(model).fit(*data[1:3]).explain(*data[3:])
    assert compute_relative_error(actual[:, :40], expected) < 0.01
    # Without the function's derivative, the imputer's effect would need a refit of every row.
    assert len(edits) < len(y) / 10


def test_added_row_outside_training_range_is_refitted(monkeypatch):
    monkeypatch.setattr(Budget, "pipeline_flops_beyond_target", 0.0)
    X, y = make_frame(700)
    X = X.to_numpy().clip(-2, 2)
    X[650, 0], y[650] = 4, 4 + X[650, 1:].sum()
    model = make_pipeline(MinMaxScaler(), PolynomialFeatures(), Ridge())
    data = model, X[:200], y[:200], X[200:205], y[200:205]
    expected = compute_loss_deltas(*data, [(X[[*range(200), 650]], y[[*range(200), 650]])])
    explainer = InfluenceExplainer(model).fit(*data[1:3])
    actual = explainer.explain_additions(*data[3:], X[205:], y[205:])
    assert compute_relative_error(actual[:, [445]], expected) < 1e-3


def test_target_encoder_keeps_folds_for_input_without_rule():
    _, y = make_frame(40)
    day_offsets = np.arange(40)[:, None] % 4
    dates = np.datetime64("2020-01-01") + day_offsets
    model = make_pipeline(TargetEncoder(), Ridge())
    actual, expected = (
        InfluenceExplainer(model, random_state=0).fit(X, y).explain_prediction(X[:4])
        for X in (dates, day_offsets)
    )
    assert compute_relative_error(actual, expected) < 0.03
