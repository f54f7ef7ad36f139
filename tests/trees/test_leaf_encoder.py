"""`LeafEncoder` encodes leaves; the explainer holds it fixed and prevents label leakage."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from skinfluence import CleanedModel, InfluenceExplainer, LeafEncoder

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 4))
X_new = 2 * rng.normal(size=(50, 4))
target = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=200) / 3
y = (target > 0).astype(int)
y_multiclass = np.digitize(target, [-0.5, 0.5])
weights = rng.uniform(0.2, 3, 200)
frame = pd.DataFrame(X, columns=["a", "b c", "d", "e"])


def make_forest():
    return ensemble.RandomForestClassifier(5, min_samples_leaf=3, random_state=0)


def make_surrogate(encoder):
    return make_pipeline(encoder, LogisticRegression(C=0.1))


def make_booster(library, **params):
    module = pytest.importorskip(library)
    if library == "lightgbm":
        return module.LGBMClassifier(n_estimators=4, n_jobs=1, verbose=-1, **params)
    return module.XGBClassifier(n_estimators=4, n_jobs=1, **params)


def assert_encoding_matches_leaf_ids(encoder, X_train, X_test, get_leaf_ids):
    """Compare with a one-hot encoding of `get_leaf_ids`, on training rows and test rows."""
    reference_encoder = OneHotEncoder(handle_unknown="ignore")
    reference_encoder.fit(get_leaf_ids(X_train).reshape(len(X_train), -1))
    for rows in (X_train, X_test, X_test[:1]):
        expected = reference_encoder.transform(get_leaf_ids(rows).reshape(len(rows), -1))
        assert_array_equal(encoder.transform(rows).toarray(), expected.toarray())


@pytest.mark.parametrize(
    ("trees", "labels"),
    [
        (DecisionTreeRegressor(max_depth=4, random_state=0), target),
        (make_forest(), y_multiclass),
        (ensemble.ExtraTreesRegressor(3, random_state=0), np.c_[target, y]),
        (ensemble.GradientBoostingClassifier(n_estimators=4, random_state=0), y_multiclass),
        (ensemble.GradientBoostingRegressor(n_estimators=4, random_state=0), target),
    ],
)
def test_encoding_matches_apply(trees, labels):
    encoder = LeafEncoder(trees).fit(X, labels, weights)
    assert not hasattr(trees, "n_features_in_")
    fitted = clone(trees).fit(X, labels, sample_weight=weights)
    assert_encoding_matches_leaf_ids(encoder, X, X_new, fitted.apply)
    assert (encoder.transform(sparse.csr_matrix(X)) != encoder.transform(X)).nnz == 0
    # Ten rows leave many leaves unreached.
    partial_encoder = LeafEncoder(FrozenEstimator(fitted)).fit(X[:10])
    assert_encoding_matches_leaf_ids(partial_encoder, X[:10], X_new, fitted.apply)
    assert partial_encoder.transform(X_new).nnz < encoder.transform(X_new).nnz


def compute_expected_leaf_values(trees, rows):
    """Read leaf values from the private ``_predictors``, which the encoder must not use."""
    categories = np.zeros((0, 8), np.uint32), np.zeros(rows.shape[1], np.uint32)
    predictors = [tree for stage in trees._predictors for tree in stage]
    return np.column_stack([tree.predict(rows, *categories, n_threads=1) for tree in predictors])


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("log_loss", y),
        ("log_loss", y_multiclass),
        ("squared_error", target + 1e6),
        ("squared_error", target * 1e-9),
        ("absolute_error", target),
        ("poisson", np.exp(target)),
        ("gamma", np.exp(target / 100)),
    ],
)
def test_staged_predictions_identify_leaves(loss, labels):
    kind = "Classifier" if loss == "log_loss" else "Regressor"
    trees = getattr(ensemble, f"HistGradientBoosting{kind}")(loss=loss, max_iter=25)
    X_missing = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    trees.fit(X_missing, labels, sample_weight=weights)
    for rows in (X_missing, X_missing[:5]):
        encoder = LeafEncoder(FrozenEstimator(trees)).fit(rows)
        assert_encoding_matches_leaf_ids(
            encoder, rows, X_new, lambda rows: compute_expected_leaf_values(trees, rows)
        )


@pytest.mark.parametrize("labels", [y, y_multiclass])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_lightgbm_and_xgboost_leaves_are_encoded_and_explained(library, labels):
    trees = make_booster(library, **({"enable_categorical": True} if library == "xgboost" else {}))
    table = frame.assign(a=frame["a"].where(X[:, 3] < 1), e=pd.Categorical(y_multiclass))
    encoder = LeafEncoder(trees).fit(table[:150], labels[:150], weights[:150])
    trees.fit(table[:150], labels[:150], sample_weight=weights[:150])
    get_leaf_ids = getattr(trees, "apply", lambda rows: trees.predict(rows, pred_leaf=True))
    assert_encoding_matches_leaf_ids(encoder, table[:150], table[150:], get_leaf_ids)
    with pytest.raises(ValueError, match="same order"):
        LeafEncoder(FrozenEstimator(trees)).fit(table[["b c", "a", "d", "e"]])

    explainer = InfluenceExplainer(make_surrogate(LeafEncoder(FrozenEstimator(trees)))).fit(
        table, labels
    )
    leaves = explainer.estimator_[0].transform(table)
    reference_explainer = InfluenceExplainer(LogisticRegression(C=0.1)).fit(leaves, labels)
    assert_allclose(
        explainer.explain(table[:3], labels[:3]),
        reference_explainer.explain(leaves[:3], labels[:3]),
    )
    with pytest.raises(TypeError, match=r"LeafEncoder\(model\), LogisticRegression"):
        InfluenceExplainer(trees).fit(table, labels)


def test_categorical_input_gives_expected_encoding_and_feature_names():
    table = frame.assign(e=pd.Categorical(np.array(["x", "y", "z"])[y_multiclass]))
    trees = ensemble.HistGradientBoostingRegressor(max_iter=1, max_depth=1)
    encoder = pickle.loads(pickle.dumps(LeafEncoder(trees).fit(table, 1.0 * (y_multiclass == 1))))
    assert_array_equal(
        encoder.transform(table).toarray(), np.c_[y_multiclass != 1, y_multiclass == 1]
    )
    assert list(encoder.get_feature_names_out(table.columns)) == ["tree0_leaf0", "tree0_leaf1"]
    with pytest.raises(ValueError, match="feature_names_in_"):
        encoder.get_feature_names_out(list("wxyz"))


def test_gradient_boosting_validates_feature_names_without_warning():
    trees = ensemble.GradientBoostingClassifier(n_estimators=2).fit(frame, y)
    with warnings.catch_warnings(action="error"):
        encoder = LeafEncoder(FrozenEstimator(trees)).fit(frame)
    with pytest.raises(ValueError, match="same order"):
        encoder.transform(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="feature names"):
        encoder.transform(frame.add_prefix("_"))


@pytest.mark.parametrize("routing", [False, True])
def test_trees_inside_pipeline_or_search_are_encoded(routing):
    scaled = StandardScaler().fit_transform(X)
    expected = LeafEncoder(make_forest()).fit(scaled, y, weights).transform(scaled)
    with config_context(enable_metadata_routing=routing):
        pipeline_encoder = LeafEncoder(make_pipeline(StandardScaler(), make_forest())).fit(
            X, y, weights
        )
    assert (pipeline_encoder.transform(X) != expected).nnz == 0
    search = GridSearchCV(make_forest(), {"max_depth": [1]}, cv=2)
    assert_array_equal(LeafEncoder(search).fit(X, y).n_leaves_, [2] * 5)


def test_invalid_estimator_raises():
    for estimator in (Ridge(), None, frame, make_pipeline(StandardScaler(), Ridge())):
        with pytest.raises(TypeError, match="cannot read leaves"):
            LeafEncoder(estimator).fit(X, y)
    with pytest.raises(TypeError, match="rather than its class"):
        LeafEncoder(DecisionTreeClassifier).fit(X, y)
    with pytest.raises(NotFittedError):
        LeafEncoder(FrozenEstimator(make_forest())).fit(X, y)
    trees = make_forest().fit(X, y)
    encoder = LeafEncoder(FrozenEstimator(trees)).fit(X)
    trees.set_params(n_estimators=6).fit(X, y)
    with pytest.raises(ValueError, match="6 trees, but had 5"):
        encoder.transform(X)


def test_encoder_passes_sklearn_estimator_checks():
    reason = "a row without weight still reaches a leaf, and ties are broken at random"
    check_names = [
        f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")
    ]
    encoder = LeafEncoder(DecisionTreeRegressor(max_depth=2, random_state=0))
    results = check_estimator(
        encoder,
        expected_failed_checks=dict.fromkeys(check_names, reason),
        on_fail=None,
        on_skip=None,
    )
    assert not [
        (result["check_name"], result["exception"])
        for result in results
        if result["status"] == "failed"
    ]


class CountingTree(DecisionTreeClassifier):
    calls = []

    def fit(self, X, y, sample_weight=None):
        self.calls.append("fit")
        return super().fit(X, y, sample_weight)

    def apply(self, X):
        self.calls.append(len(X))
        return super().apply(X)


def make_surrogate_variant(variant):
    tree = CountingTree(max_depth=4, random_state=0)
    if variant == "frozen trees":
        return make_surrogate(LeafEncoder(FrozenEstimator(tree.fit(X, y))))
    if variant == "frozen encoder":
        return make_surrogate(FrozenEstimator(LeafEncoder(tree).fit(X, y)))
    if variant == "frozen branch":
        encoder = LeafEncoder(FrozenEstimator(tree.fit(X, y)))
        return make_surrogate(make_column_transformer((encoder, [0, 1, 2, 3])))
    if variant == "after a scaler":
        return make_pipeline(StandardScaler(), *make_surrogate(LeafEncoder(tree)))
    pipeline = make_surrogate(LeafEncoder(tree))
    return FrozenEstimator(pipeline.fit(X, y)) if variant == "fitted pipeline" else pipeline


REFITTABLE_VARIANTS = ["unfitted", "after a scaler", "fitted pipeline"]
FROZEN_VARIANTS = ["frozen trees", "frozen encoder", "frozen branch"]


@pytest.mark.parametrize("variant", REFITTABLE_VARIANTS + FROZEN_VARIANTS)
def test_explainer_holds_trees_fixed(variant):
    explainer = InfluenceExplainer(make_surrogate_variant(variant)).fit(X, y)
    reasons = list(explainer.fixed_steps_.values())
    assert ("FrozenEstimator" if variant == "frozen encoder" else "keep their splits") in reasons[
        -1
    ]
    assert len(reasons) == 1 + (variant == "after a scaler")

    CountingTree.calls.clear()
    scores = explainer.explain(X[:3], y[:3])
    explainer.self_influence()
    explainer.explain_groups(X[:3], y[:3], np.arange(200) % 4)
    verification = explainer.verify(X[:3], y[:3], rows=[0, 1])
    refitted = explainer.refit_without([0])
    assert set(CountingTree.calls) == {3}

    leaves = LeafEncoder(DecisionTreeClassifier(max_depth=4, random_state=0)).fit_transform(X, y)
    final_estimator = LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-12)
    proba_before, proba_after = (
        clone(final_estimator).fit(leaves[k:], y[k:]).predict_proba(leaves[:3]) for k in (0, 1)
    )
    expected_change = np.log(proba_before / proba_after)[np.arange(3), y[:3]]
    assert_allclose(scores[:, 0], expected_change, rtol=1e-4)
    assert_allclose(verification.actual[:, 0], expected_change, rtol=1e-4)
    assert_allclose(refitted.predict_proba(X[:3]), proba_after, rtol=1e-5)
    with pytest.raises(ValueError, match="would leak"):
        explainer.loo_predict()


@pytest.mark.parametrize("variant", FROZEN_VARIANTS)
def test_label_cleaning_raises_for_frozen_trees(variant):
    with pytest.raises(ValueError, match="without FrozenEstimator"):
        InfluenceExplainer(make_surrogate_variant(variant)).fit(X, y).label_issues()
    with pytest.raises(ValueError, match="without FrozenEstimator"):
        CleanedModel(make_surrogate_variant(variant)).fit(X, y)


@pytest.mark.parametrize("variant", REFITTABLE_VARIANTS)
def test_label_issues_cross_validates_refittable_trees(variant):
    explainer = InfluenceExplainer(make_surrogate_variant(variant)).fit(X, y)
    CountingTree.calls.clear()
    explainer.label_issues()
    assert CountingTree.calls.count("fit") >= 5
    assert 200 not in CountingTree.calls


def test_label_issues_finds_memorized_label_errors():
    is_flipped = np.arange(200) % 20 == 0
    labels = (X[:, 0] > 0) ^ is_flipped
    trees = ensemble.ExtraTreesClassifier(20, random_state=0)
    explainer = InfluenceExplainer(make_pipeline(LeafEncoder(trees), LogisticRegression()))
    assert explainer.fit(X, labels).score(X, labels) == 1
    top_positions = explainer.label_issues().nlargest(10, "score")["position"]
    assert is_flipped[top_positions].sum() >= 7


def test_loo_predict_accepts_unsupervised_trees():
    encoder = LeafEncoder(ensemble.RandomTreesEmbedding(3, max_depth=2, random_state=0))
    explainer = InfluenceExplainer(make_pipeline(encoder, Ridge())).fit(X, target)
    leaves = encoder.fit_transform(X).toarray()
    expected = Ridge().fit(leaves[1:], target[1:]).predict(leaves[:1])
    assert_allclose(explainer.loo_predict()[:1], expected, rtol=1e-5)


def test_frozen_trees_are_not_modified():
    trees = ensemble.RandomForestClassifier(3).fit(X, y)
    pickled_trees = pickle.dumps(trees)
    pipeline = make_surrogate(LeafEncoder(FrozenEstimator(trees)))
    InfluenceExplainer(pipeline).fit(X, y).verify(X[:2], y[:2], rows=[0])
    InfluenceExplainer(FrozenEstimator(pipeline.fit(X, y))).fit(X, y).explain(X[:2], y[:2])
    assert pickle.dumps(trees) == pickled_trees


def test_unsupported_tree_error_suggests_alternative():
    with pytest.raises(TypeError, match=r"make_pipeline\(LeafEncoder\(model\), Ridge\(alpha=1000"):
        InfluenceExplainer(ensemble.HistGradientBoostingRegressor()).fit(X, target)
    with pytest.raises(TypeError, match=r"model is LogisticRegression\.$"):
        InfluenceExplainer(ensemble.AdaBoostClassifier()).fit(X, y)
