"""Group removal, row addition and relabeling refit the transformers in every configuration."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from joblib import parallel_config
from pipelines import (
    PIPELINE_CASES,
    build_pipeline,
    clone_pipeline_with_tight_tolerance,
    compute_expected_changes,
    compute_pipeline_losses,
    load_pipeline_dataset,
    make_median_imputer,
)
from reference import IS_OLD_SKLEARN, compute_relative_error, make_sample_weights, select_check_rows
from refit_checks import (
    EXACT_TOLERANCE,
    PER_ROW_TOLERANCE,
    check_removal_influence,
    compute_perturbed_loss_changes,
    iter_datasets_with_added_rows,
)
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold

from skinfluence import InfluenceExplainer

pytestmark = pytest.mark.slow


def make_source_dataset(row_count=170, source_count=5):
    """Return X, y, X_test, y_test, where y has an offset per "source". Category "a" sorts first."""
    rng = np.random.default_rng(0)
    source = rng.integers(source_count, size=row_count)
    X = pd.DataFrame(
        rng.normal(size=(row_count, 2)), columns=["u", "v"], index=np.arange(row_count)[::-1] * 3
    )
    X["source"] = np.array(list("abcdefghijklmnop"))[source]
    y = X["u"].to_numpy() + 4 * np.cos(source) + rng.normal(size=row_count)
    return X.iloc[20:], y[20:], X.iloc[:20], y[:20]


def build_encoder_pipeline(encoder, model):
    return build_pipeline(
        ColumnTransformer([("e", encoder, ["source"])], remainder="passthrough"), model
    )


@pytest.mark.parametrize("drop", ["first", None])
@pytest.mark.parametrize("handle_unknown", ["error", "ignore"])
def test_dropping_whole_category_matches_refits(drop, handle_unknown):
    X, y, X_test, y_test = make_source_dataset()
    groups = [np.flatnonzero(X["source"] == name) for name in "abc"]
    pipeline = build_encoder_pipeline(
        pp.OneHotEncoder(drop=drop, handle_unknown=handle_unknown), lm.Ridge(5)
    )
    actual = InfluenceExplainer(pipeline).fit(X, y).explain_groups(X_test, y_test, groups)
    # Test rows of a dropped category still need a prediction.
    pipeline.set_params(columntransformer__e__handle_unknown="ignore")
    expected = compute_expected_changes(pipeline, X, y, X_test, y_test, groups)
    assert max(map(compute_relative_error, actual.T, expected.T)) < EXACT_TOLERANCE


@pytest.mark.parametrize("drop", ["first", None])
@pytest.mark.parametrize("source", ["a", "c"])
@pytest.mark.parametrize("handle_unknown", ["error", "ignore"])
@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_adding_unseen_category_matches_refits(drop, source, handle_unknown):
    X, y, X_test, y_test = make_source_dataset()
    is_new = (X["source"] == source).to_numpy()
    X, y, X_new, y_new = X[~is_new], y[~is_new], X[is_new], y[is_new]
    if handle_unknown == "error":
        X_test, y_test = (data[X_test["source"] != source] for data in (X_test, y_test))
    pipeline = build_encoder_pipeline(
        pp.OneHotEncoder(drop=drop, handle_unknown=handle_unknown), lm.Ridge(5)
    )
    batch = np.arange(len(y_new))
    extended_datasets = iter_datasets_with_added_rows(X, y, X_new, y_new, [0, 1, 2, batch])
    expected = compute_perturbed_loss_changes(pipeline, X, y, X_test, y_test, extended_datasets)
    explainer = InfluenceExplainer(pipeline).fit(X, y)

    actual_rows = explainer.explain_additions(X_test, y_test, X_new[:3], y_new[:3])
    actual_batch = explainer.explain_additions(X_test, y_test, X_new, y_new, groups=[batch])
    assert compute_relative_error(actual_rows, expected[:, :3]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_batch, expected[:, 3:]) < EXACT_TOLERANCE


EDIT_CASE_NAMES = [
    "median, scaler",
    "frame",
    "scaler, PCA",
    "splines",
    "selection, regression",
    "counts, TF-IDF",
    "rbf",
    "target",
]


@pytest.mark.parametrize("name", EDIT_CASE_NAMES)
@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_additions_and_relabeling_match_refits(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, y_test = load_pipeline_dataset(dataset_name)
    X_new, y_new, X_test, y_test = X_test[:6], y_test[:6], X_test[6:], y_test[6:]
    row_indices = np.arange(4)
    labels = np.array([y[y != y[row]][0] for row in row_indices])
    relabeled_datasets = [
        (X, np.where(np.arange(150) == row, labels[row], y)) for row in row_indices
    ]
    extended_datasets = iter_datasets_with_added_rows(X, y, X_new, y_new, [*range(6), np.arange(6)])
    expected = compute_perturbed_loss_changes(
        pipeline, X, y, X_test, y_test, [*relabeled_datasets, *extended_datasets]
    )
    explainer = InfluenceExplainer(pipeline).fit(X, y)

    actual_relabel = explainer.explain_relabel(X_test, y_test, row_indices, labels)
    actual_rows = explainer.explain_additions(X_test, y_test, X_new, y_new)
    actual_batch = explainer.explain_additions(X_test, y_test, X_new, y_new, groups=[np.arange(6)])
    assert compute_relative_error(actual_relabel, expected[:, :4]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_rows, expected[:, 4:-1]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_batch, expected[:, -1:]) < EXACT_TOLERANCE


def compute_cross_fitted_losses(X, y, X_test, y_test, folds):
    """Return the test losses of a ridge on features cross-fitted as in ``TargetEncoder``."""

    def encode_rows(training_rows, X_to_encode):
        encoder = pp.TargetEncoder(target_type="continuous")
        encoder.fit(X.iloc[training_rows][["source"]], y[training_rows])
        return np.column_stack(
            [encoder.transform(X_to_encode[["source"]]), X_to_encode[["u", "v"]]]
        )

    Z = np.empty(X.shape)
    for fold in np.unique(folds):
        Z[folds == fold] = encode_rows(folds != fold, X[folds == fold])
    return (lm.Ridge().fit(Z, y).predict(encode_rows(slice(None), X_test)) - y_test) ** 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_target_encoder_influence_matches_refits_with_fixed_folds():
    X, y, X_test, y_test = make_source_dataset(80, source_count=8)
    folds = np.zeros(len(y), int)
    for fold, (_, fold_indices) in enumerate(KFold(3, shuffle=True, random_state=0).split(X)):
        folds[fold_indices] = fold
    pipeline = build_encoder_pipeline(pp.TargetEncoder(cv=3, random_state=0), lm.Ridge())
    explainer = InfluenceExplainer(pipeline).fit(X, y)
    scores = explainer.explain(X_test, y_test)
    check_rows = select_check_rows(scores, 4)
    group = np.flatnonzero(X["source"] == "a")

    def compute_loss_delta(dropped=(), labels=y):
        kept = np.setdiff1d(np.arange(len(y)), dropped)
        return (
            compute_cross_fitted_losses(X.iloc[kept], labels[kept], X_test, y_test, folds[kept])
            - baseline_losses
        )

    baseline_losses = compute_cross_fitted_losses(X, y, X_test, y_test, folds)
    assert baseline_losses == pytest.approx(
        (clone(pipeline).fit(X, y).predict(X_test) - y_test) ** 2
    )
    assert (
        compute_relative_error(
            scores[:, check_rows], np.column_stack([compute_loss_delta(row) for row in check_rows])
        )
        < PER_ROW_TOLERANCE
    )
    assert (
        compute_relative_error(
            explainer.explain_groups(X_test, y_test, [group])[:, 0], compute_loss_delta(group)
        )
        < EXACT_TOLERANCE
    )
    actual_relabel = explainer.explain_relabel(X_test, y_test, [0], [9.0])
    assert (
        compute_relative_error(
            actual_relabel[:, 0], compute_loss_delta(labels=np.append(9.0, y[1:]))
        )
        < PER_ROW_TOLERANCE
    )


def test_unseeded_target_encoder_keeps_folds_between_refits():
    X, y, X_test, y_test = make_source_dataset(80, source_count=8)
    explainer = InfluenceExplainer(build_encoder_pipeline(pp.TargetEncoder(), lm.Ridge())).fit(X, y)
    assert explainer.predict(X_test) == pytest.approx(explainer.estimator_.predict(X_test))
    identity_relabel_deltas = explainer.explain_relabel(X_test, y_test, [0, 1], y[:2])
    assert np.abs(identity_relabel_deltas).max() < 1e-6
    actual_groups = explainer.explain_groups(X_test, y_test, [[row] for row in range(5)])
    assert (
        compute_relative_error(explainer.explain(X_test, y_test)[:, :5], actual_groups)
        < PER_ROW_TOLERANCE
    )


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("name", ["median, scaler, share of variance", "splines", "rbf"])
def test_weighted_pipeline_influence_matches_refits(name, routing):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, X_test, y_test = load_pipeline_dataset(dataset_name)
    weights = make_sample_weights(y) * (np.arange(150) % 25 > 0)
    pipeline = clone(pipeline)
    with sklearn.config_context(enable_metadata_routing=routing):
        for _, estimator in pipeline.steps:
            if routing and hasattr(estimator, "set_fit_request"):
                estimator.set_fit_request(sample_weight=True)
        weight_param_name = (
            "sample_weight" if routing else pipeline.steps[-1][0] + "__sample_weight"
        )

        def compute_losses_without(group):
            X_kept, y_kept, kept_weights = (np.delete(data, group, 0) for data in (X, y, weights))
            fitted = clone_pipeline_with_tight_tolerance(pipeline).fit(
                X_kept, y_kept, **{weight_param_name: kept_weights}
            )
            return compute_pipeline_losses(fitted, X_test, y_test)

        explainer = InfluenceExplainer(pipeline).fit(X, y, sample_weight=weights)
        scores = explainer.explain(X_test, y_test)
        groups = [0, *select_check_rows(scores, 4), np.arange(30)]
        actual_groups = explainer.explain_groups(X_test, y_test, groups[-1:])
        expected = np.column_stack([compute_losses_without(g) for g in groups])
        expected -= compute_losses_without([])[:, None]
    assert compute_relative_error(scores[:, groups[:-1]], expected[:, :-1]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_groups, expected[:, -1:]) < EXACT_TOLERANCE


@pytest.mark.parametrize("frozen_index", [0, 1, 2])
def test_only_frozen_transformer_is_held_fixed(frozen_index):
    X, y, X_test, y_test = load_pipeline_dataset("diabetes-gaps")
    transformers = [make_median_imputer(), PCA(6), pp.StandardScaler()]
    transformers[frozen_index] = FrozenEstimator(
        clone(build_pipeline(*transformers)).fit(X)[frozen_index]
    )
    explainer = check_removal_influence(
        build_pipeline(*transformers, lm.Ridge(30)), X, y, X_test, y_test
    )
    assert list(explainer.fixed_steps_) == ["frozenestimator"]


@pytest.mark.parametrize("name", ["median, scaler, share of variance", "frame", "union", "rbf"])
@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_frozen_pipeline_is_treated_as_prefit_and_transformers_are_refitted(name):
    pipeline, dataset_name = PIPELINE_CASES[name]
    X, y, *test_data = load_pipeline_dataset(dataset_name)
    frozen = FrozenEstimator(clone_pipeline_with_tight_tolerance(pipeline).fit(X, y))
    explainer = InfluenceExplainer(frozen).fit(X, y)
    check_removal_influence(pipeline, X, y, *test_data, explainer=explainer)
    assert not explainer.fixed_steps_


def make_dataframe_problem(output, n_jobs=None):
    X, y, X_test, y_test = make_source_dataset(50)
    X = X.assign(u=X["u"].mask(np.arange(30) % 6 == 0))
    numeric_pipeline = build_pipeline(
        make_median_imputer(), pp.StandardScaler(), pp.PolynomialFeatures(include_bias=False)
    )
    union = ColumnTransformer(
        [
            ("e", pp.OneHotEncoder(sparse_output=False, handle_unknown="ignore"), ["source"]),
            ("n", numeric_pipeline, ["u", "v"]),
        ],
        n_jobs=n_jobs,
    )
    pipeline = build_pipeline(union, PCA(7), pp.MinMaxScaler(), lm.Ridge()).set_output(
        transform=output
    )
    return pipeline, X, y, X_test, y_test


@pytest.mark.parametrize("output", ["pandas", "polars", "global pandas", "polars in and out"])
def test_dataframe_output_matches_refits_with_array_output(output):
    library = "pandas" if "pandas" in output else "polars"
    module = pytest.importorskip(library)
    if library == "polars" and IS_OLD_SKLEARN and not hasattr(module.DataFrame, "__dataframe__"):
        pytest.skip("This scikit-learn version does not support DataFrames of this polars version.")
    array_pipeline, X, y, X_test, y_test = make_dataframe_problem(None)
    pipeline = array_pipeline if "global" in output else make_dataframe_problem(library)[0]
    groups = [np.arange(10)]
    extended_datasets = iter_datasets_with_added_rows(X, y, X_test, y_test, [np.arange(5)])
    expected_batch = compute_perturbed_loss_changes(
        array_pipeline, X, y, X_test, y_test, extended_datasets
    )
    train_input, test_input = X, X_test
    if "in and out" in output:
        train_input, test_input = (module.DataFrame(data.to_dict("list")) for data in (X, X_test))
    with sklearn.config_context(transform_output=library if "global" in output else "default"):
        explainer = InfluenceExplainer(pipeline).fit(train_input, y)
        scores = explainer.explain(test_input, y_test)
        actual_groups = explainer.explain_groups(test_input, y_test, groups)
        actual_batch = explainer.explain_additions(
            test_input, y_test, test_input, y_test, groups=[np.arange(5)]
        )
    check_rows = select_check_rows(scores, 3)
    expected = compute_expected_changes(
        array_pipeline, X, y, X_test, y_test, [*check_rows, *groups]
    )
    assert compute_relative_error(scores[:, check_rows], expected[:, :-1]) < PER_ROW_TOLERANCE
    assert compute_relative_error(actual_groups, expected[:, -1:]) < EXACT_TOLERANCE
    assert compute_relative_error(actual_batch, expected_batch) < EXACT_TOLERANCE


@pytest.fixture
def multiprocessing_backend():
    """Use a backend that starts much faster than loky and also pickles its tasks."""
    with parallel_config(backend="multiprocessing"):
        yield


def test_influence_with_two_workers_matches_refits(multiprocessing_backend):
    problem = (
        build_pipeline(make_median_imputer(), PCA(5), lm.Ridge(0.1)),
        *load_pipeline_dataset("diabetes-gaps", 60),
    )
    check_removal_influence(
        *problem, explainer=InfluenceExplainer(problem[0], n_jobs=2).fit(*problem[1:3])
    )


def test_parallel_column_transformer_matches_refits_and_keeps_n_jobs(multiprocessing_backend):
    pipeline, X, y, X_test, y_test = make_dataframe_problem("pandas", n_jobs=2)
    groups = [np.arange(10), [20]]
    explainer = InfluenceExplainer(pipeline, n_jobs=2).fit(X, y)
    expected = compute_expected_changes(
        make_dataframe_problem(None)[0], X, y, X_test, y_test, groups
    )
    assert (
        compute_relative_error(explainer.explain_groups(X_test, y_test, groups), expected)
        < EXACT_TOLERANCE
    )
    assert explainer.estimator_[0].n_jobs == 2
