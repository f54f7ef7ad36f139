"""Transformers without a rule, at budgets under which not every row can simply be refitted."""

import pickle

import category_encoders
import numpy as np
import pandas as pd
import pytest
from reference import compute_relative_error
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.manifold import Isomap
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    PowerTransformer,
    StandardScaler,
)

from skinfluence import InfluenceExplainer
from skinfluence._budget.budget import Budget
from skinfluence._transformers.pipeline_fitter import PipelineFitter
from skinfluence._transformers.rules.imputers import SimpleImputerRule
from skinfluence._transformers.rules.pca import PCARule

pytestmark = pytest.mark.filterwarnings("error:Estimated relative error")


@pytest.fixture
def disable_cheap_refits(monkeypatch):
    monkeypatch.setattr(Budget, "pipeline_flops_beyond_target", 0.0)


@pytest.fixture
def get_pipeline_refit_count(monkeypatch):
    edits, fit_edited_data = [], PipelineFitter.fit_edited_data

    def record_edit(fitter, edit, *args, **kwargs):
        edits.append(edit)
        return fit_edited_data(fitter, edit, *args, **kwargs)

    monkeypatch.setattr(PipelineFitter, "fit_edited_data", record_edit)
    return lambda: len(edits)


def compute_prediction_deltas(model, X, y, X_test, row_indices=None):
    """Return the change in each test prediction in a refit without each row, (t, r)."""
    baseline = clone(model).fit(X, y).predict(X_test)
    deltas = []
    for index in range(len(y)) if row_indices is None else row_indices:
        is_kept = np.arange(len(y)) != index
        deltas.append(clone(model).fit(X[is_kept], y[is_kept]).predict(X_test) - baseline)
    return np.column_stack(deltas)


def make_linear_data(rng, row_count, column_count=4):
    X = rng.normal(size=(row_count, column_count))
    return X, X.sum(axis=1) + rng.normal(size=row_count)


def build_codes_by_first_appearance(rng):
    categories = rng.choice(list("abc"), 150)
    categories[:3] = list("abc")
    X = pd.DataFrame({"category": categories}, dtype=object)
    y = 2 * (categories == "c") + rng.normal(size=150)
    return make_pipeline(category_encoders.OrdinalEncoder(), Ridge()), X, y, X[:3]


def build_knn_imputer_donors(rng):
    X, y = make_linear_data(rng, 601)
    X[-1, 3] = np.nan
    return make_pipeline(KNNImputer(), Ridge()), X[:-1], y[:-1], X[-1:]


def build_bins_of_many_columns(rng):
    X, y = make_linear_data(rng, 310, 40)
    binner = KBinsDiscretizer(8, encode="ordinal", strategy="uniform")
    return make_pipeline(binner, Ridge()), X[:300], y[:300], X[300:]


def clip_to_quantiles(X):
    return np.clip(X, *np.quantile(X, [0.02, 0.98], axis=0))


def build_function_across_rows(rng):
    X, y = make_linear_data(rng, 220)
    model = make_pipeline(FunctionTransformer(clip_to_quantiles), Ridge())
    return model, np.exp(X[:200]), y[:200], np.exp(X[200:])


def select_discrete_columns(frame):
    return list(frame.columns[frame.nunique() <= 10])


def build_columns_selected_by_value(rng):
    X = pd.DataFrame({"score": rng.normal(size=160), "children": rng.integers(0, 10, 160)})
    X.loc[7, "children"] = 10
    y = (X["score"] + np.sin(X["children"])).to_numpy() + rng.normal(size=160)
    encoder = ("encoder", OneHotEncoder(sparse_output=False), select_discrete_columns)
    model = make_pipeline(ColumnTransformer([encoder], remainder="passthrough"), Ridge())
    return model, X[:150], y[:150], X[150:]


def build_every_row_as_landmark(rng):
    X, y = make_linear_data(rng, 65)
    return make_pipeline(Nystroem(n_components=60, random_state=0), Ridge()), X[:60], y[:60], X[60:]


def build_selector_after_imputer(rng):
    X, y = make_linear_data(rng, 130, 12)
    X[rng.random(X.shape) < 0.3] = np.nan
    model = make_pipeline(SimpleImputer(), SelectKBest(f_regression, k=5), Ridge())
    return model, X[:120], y[:120], X[120:]


def build_step_function_after_scaler(rng):
    X, y = make_linear_data(rng, 210)
    model = make_pipeline(StandardScaler(), FunctionTransformer(lambda Z: 1.0 * (Z > 0)), Ridge())
    return model, X[:200], y[:200], X[200:]


@pytest.mark.filterwarnings("ignore:n_components > n_samples")
@pytest.mark.usefixtures("disable_cheap_refits")
@pytest.mark.parametrize(
    "build_case",
    [
        pytest.param(build_codes_by_first_appearance, marks=pytest.mark.slow),
        pytest.param(build_bins_of_many_columns, marks=pytest.mark.slow),
        pytest.param(build_columns_selected_by_value, marks=pytest.mark.slow),
        build_knn_imputer_donors,
        build_function_across_rows,
        build_every_row_as_landmark,
        build_selector_after_imputer,
        build_step_function_after_scaler,
    ],
)
def test_matrix_top_k_and_verify_match_refits(build_case):
    model, X, y, X_test = build_case(np.random.default_rng(0))
    expected = compute_prediction_deltas(model, X, y, X_test)
    explainer = InfluenceExplainer(model).fit(X, y)
    assert compute_relative_error(explainer.explain_prediction(X_test), expected) < 0.03

    top = explainer.top_influences(X_test, k=5)
    np.testing.assert_allclose(
        top["change_if_removed"].abs(), -np.sort(-np.abs(expected))[:, :5].ravel(), rtol=0.02
    )
    # If the labels are the predictions, a loss change is the squared change in the prediction.
    rows = np.argsort(-np.abs(expected[0]))[:3]
    actual = explainer.verify(X_test, explainer.predict(X_test), rows=rows).actual
    assert compute_relative_error(actual, expected[:, rows] ** 2) < 1e-4


@pytest.mark.usefixtures("disable_cheap_refits")
def test_rare_discontinuities_need_few_refits_which_later_calls_reuse(get_pipeline_refit_count):
    X, y = make_linear_data(np.random.default_rng(0), 5001)
    X[-1, 3] = np.nan
    model = make_pipeline(KNNImputer(n_neighbors=2), Ridge())
    explainer = InfluenceExplainer(model).fit(X[:-1], y[:-1])
    pickle_size = len(pickle.dumps(explainer))
    actual = explainer.explain_prediction(X[-1:])
    first_refit_count = get_pipeline_refit_count()
    assert first_refit_count < 200
    donor_indices = np.argsort(np.linalg.norm(X[:-1, :3] - X[-1, :3], axis=1))[:2]
    expected = compute_prediction_deltas(model, X[:-1], y[:-1], X[-1:], donor_indices)
    np.testing.assert_allclose(actual[:, donor_indices], expected, rtol=1e-3)

    np.testing.assert_array_equal(explainer.explain_prediction(X[-1:]), actual)
    assert get_pipeline_refit_count() - first_refit_count < first_refit_count / 4
    assert len(pickle.dumps(explainer)) < 5 * pickle_size


@pytest.mark.usefixtures("disable_cheap_refits")
@pytest.mark.parametrize("query", ["explain", "top_influences", "additions"])
def test_call_warns_at_user_line_if_rows_cannot_be_covered(query, monkeypatch):
    monkeypatch.setattr(Budget, "get_max_pipeline_refit_flops", lambda _, cost, known: 30 * cost)
    model, X, y, X_test = build_bins_of_many_columns(np.random.default_rng(0))
    explainer = InfluenceExplainer(model).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="'kbinsdiscretizer'") as record:
        if query == "additions":
            explainer.explain_additions(X_test, y[:10], X[:40], y[:40])
        else:
            getattr(explainer, query)(X_test, y[:10])
    assert record[0].filename == __file__


@pytest.mark.slow
def test_safety_net_finds_discontinuity_that_rule_misses(monkeypatch):
    """The patched rule misses that one outlier moves the mean that fills a test row."""
    X, y = make_linear_data(np.random.default_rng(0), 2001)
    X[-1, 3] = np.nan
    monkeypatch.setattr(SimpleImputerRule, "relative_state_change", np.full(2000, 1e-6))
    monkeypatch.setattr(SimpleImputerRule, "compute_first_order_effect", lambda *args: 0.0)
    X[17, 3], y[17] = 300, 300 + X[17, :3].sum()
    model = make_pipeline(SimpleImputer(), Ridge())
    actual = InfluenceExplainer(model).fit(X[:-1], y[:-1]).explain_prediction(X[-1:])
    expected = compute_prediction_deltas(model, X[:-1], y[:-1], X[-1:], [17])
    np.testing.assert_allclose(actual[:, [17]], expected, rtol=1e-3)


def test_verify_exposes_wrong_refit_shortcut(monkeypatch):
    X, y = make_linear_data(np.random.default_rng(0), 60)
    model = make_pipeline(PCA(2), Ridge())
    expected = compute_prediction_deltas(model, X, y, X[:5], range(3)) ** 2
    build_refit_proxy = PCARule.build_refit_proxy

    def build_proxy_for_other_rows(rule, edit, y, test_record):
        other_edit = type(edit)(edit.n_samples, (edit.dropped_indices + 1) % edit.n_samples)
        return build_refit_proxy(rule, other_edit, y, test_record)

    monkeypatch.setattr(PCARule, "build_refit_proxy", build_proxy_for_other_rows)
    explainer = InfluenceExplainer(model).fit(X, y)
    result = explainer.verify(X[:5], explainer.predict(X[:5]), rows=range(3))
    assert compute_relative_error(result.actual, expected) < 1e-6
    assert result.relative_error > 0.1


@pytest.mark.parametrize(
    "transformer", [PCA(6), pytest.param(PowerTransformer(), marks=pytest.mark.slow)], ids=repr
)
@pytest.mark.parametrize("is_classifier", [False, True])
@pytest.mark.parametrize("has_groups", [False, True])
def test_loo_predict_refits_transformers(transformer, is_classifier, has_groups):
    column_count = 30 if isinstance(transformer, PCA) else 2
    X, y = make_linear_data(np.random.default_rng(0), 40, column_count)
    model, method = make_pipeline(transformer, Ridge()), "predict"
    if is_classifier:
        y, method = y > 0, "predict_proba"
        model = make_pipeline(transformer, LogisticRegression(solver="newton-cg", tol=1e-10))
    groups = np.arange(40) % 8 if has_groups else None
    splitter = LeaveOneGroupOut() if has_groups else LeaveOneOut()
    expected = cross_val_predict(model, X, y, groups=groups, cv=splitter, method=method)
    explainer = InfluenceExplainer(model).fit(X, y, groups=groups)
    baseline = getattr(explainer, method)(X)
    actual = explainer.loo_predict(method)
    assert compute_relative_error(actual - baseline, expected - baseline) < 0.03
    expected_losses = (
        -np.log(expected[np.arange(40), 1 * y]) if is_classifier else (y - expected) ** 2
    )
    loo_losses = explainer.label_issues(influence=True)["loo_loss"].sort_index()
    assert compute_relative_error(loo_losses, expected_losses) < 0.01


def test_loo_predict_matches_refits_if_fit_transform_differs_from_transform():
    X, y = make_linear_data(np.random.default_rng(0), 30)
    model = make_pipeline(Isomap(n_neighbors=10, eigen_solver="dense"), Ridge())
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_allclose(InfluenceExplainer(model).fit(X, y).loo_predict(), expected, 1e-3)


@pytest.mark.parametrize("method", ["newton", "first_order"])
def test_feature_shares_sum_to_effect_with_refitted_transformer(method):
    X, y = make_linear_data(np.random.default_rng(0), 70, 20)
    model = make_pipeline(PCA(4), Ridge())
    explainer = InfluenceExplainer(model, method=method).fit(X[:60], y[:60])
    shares = explainer.explain_features(X[60:], y[60:], range(8), kind="share")
    if method == "first_order":
        expected = explainer.explain(X[60:], y[60:], reduce="mean")[:8]
    else:
        residuals = (explainer.predict(X[60:]) - y[60:])[:, None]
        deltas = compute_prediction_deltas(model, X[:60], y[:60], X[60:], range(8))
        expected = np.mean((residuals + deltas) ** 2 - residuals**2, axis=0)
    np.testing.assert_allclose(shares.sum(axis=1), expected, rtol=1e-5)


def test_stateless_step_is_refitted_if_its_columns_change():
    X = pd.DataFrame({"category": [*"ab" * 10, "c"]})
    y = np.random.default_rng(0).normal(size=21)
    one_hot_encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    # Without a categorical column, the second encoder only checks the number of columns.
    model = make_pipeline(one_hot_encoder, category_encoders.OrdinalEncoder(), Ridge())
    explainer = InfluenceExplainer(model).fit(X, y)
    assert list(explainer.fixed_steps_) == ["ordinalencoder"]
    expected = compute_prediction_deltas(model, X, y, X[-3:])
    assert compute_relative_error(explainer.explain_prediction(X[-3:]), expected) < 1e-3


def test_failed_refit_names_row_and_way_out():
    X, y = make_linear_data(np.random.default_rng(0), 30, 1)

    class RowCountChecker(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            if len(X) < 30:
                raise ValueError("too few rows")
            self.mean_ = X.mean()
            return self

        def transform(self, X):
            return X - self.mean_

    explainer = InfluenceExplainer(make_pipeline(RowCountChecker(), Ridge())).fit(X, y)
    with pytest.raises(ValueError, match=r"(?s)positions \[0\].*too few rows.*FrozenEstimator"):
        explainer.explain(X, y)
    frozen = make_pipeline(FrozenEstimator(RowCountChecker().fit(X)), Ridge())
    assert InfluenceExplainer(frozen).fit(X, y).explain(X, y).shape == (30, 30)
