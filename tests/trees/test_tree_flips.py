"""`smallest_flip` on the leaves of trees reports only flips of the trees themselves."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from skinfluence import InfluenceExplainer, LeafEncoder

rng = np.random.default_rng(0)
X, X_test = rng.normal(size=(80, 3)), rng.normal(size=(3, 3))
y = np.where(X[:, 0] + rng.normal(size=80) > 0, "yes", "no")
weights = rng.uniform(0.2, 3, 80)


def fit_surrogate(*steps, sample_weight=None):
    pipeline = make_pipeline(*steps, LogisticRegression(C=0.1))
    return InfluenceExplainer(pipeline, random_state=0).fit(X, y, sample_weight)


@pytest.mark.parametrize("variant", ["frozen", "frozen and weighted", "unseeded after a scaler"])
def test_found_rows_flip_refitted_trees(variant):
    fit_weights = weights if "weighted" in variant else None
    if variant.startswith("frozen"):
        trees = GradientBoostingClassifier(n_estimators=3, learning_rate=0.5, random_state=0)
        encoder = LeafEncoder(FrozenEstimator(trees.fit(X, y, fit_weights)))
        explainer = fit_surrogate(encoder, sample_weight=fit_weights)
    else:
        explainer = fit_surrogate(StandardScaler(), LeafEncoder(RandomForestClassifier(3)))
        trees = make_pipeline(StandardScaler(), explainer.estimator_[1].estimator).fit(X, y)
    found_count = 0
    for row in X_test[:, None]:
        result = explainer.smallest_flip(row, max_fraction=0.2)
        kept = np.delete(np.arange(80), result.rows)
        fit_params = {} if fit_weights is None else {"sample_weight": weights[kept]}
        refitted = clone(trees).fit(X[kept], y[kept], **fit_params)
        assert result.found == (refitted.predict(row) != trees.predict(row))[0]
        assert len(result.rows) <= 16
        found_count += result.found
    assert found_count >= 2


def test_flip_of_surrogate_alone_is_not_reported():
    # The class weights keep the stump's prediction, whichever rows are dropped.
    stump = DecisionTreeClassifier(min_samples_split=100, class_weight={"yes": 1e6, "no": 1})
    encoder = LeafEncoder(stump)
    leaves = clone(encoder).fit_transform(X, y)
    on_leaves = InfluenceExplainer(LogisticRegression(C=0.1)).fit(leaves, y)
    assert on_leaves.smallest_flip(leaves[:1], max_fraction=0.5).found
    result = fit_surrogate(encoder).smallest_flip(X[:1], max_fraction=0.5)
    assert not result.found and not len(result.rows)


def test_flip_that_trees_cannot_confirm_is_refused():
    unseeded_forest = FrozenEstimator(RandomForestClassifier(3).fit(X, y))
    encoder = LeafEncoder(DecisionTreeClassifier(max_depth=2))
    regression_tree = FrozenEstimator(DecisionTreeRegressor(max_depth=2).fit(X, X[:, 0]))
    for step, arguments, message in [
        (LeafEncoder(unseeded_forest), {"X": X[:1]}, "does not reproduce them"),
        (make_column_transformer((encoder, [0, 1])), {"X": X[:1]}, "not in a branch"),
        (LeafEncoder(regression_tree), {"X": X[:1]}, "are classifiers"),
        (encoder, {"coef": 0}, "have other leaves"),
        (encoder, {"X": X[:2]}, "exactly one test row"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_surrogate(step).smallest_flip(**arguments)


def test_pipeline_verification_and_refit_method_regrow_trees():
    encoder = LeafEncoder(DecisionTreeClassifier(max_depth=3, random_state=0))
    pipeline = make_pipeline(encoder, LogisticRegression(solver="newton-cg", tol=1e-10))
    before, *after = (
        -clone(pipeline)
        .fit(np.delete(X, rows, 0), np.delete(y, rows))
        .predict_log_proba(X_test)[:, 1]
        for rows in [[], *range(6)]
    )
    expected, labels = np.column_stack(after) - before[:, None], ["yes"] * 3
    for method, refit in [("auto", "pipeline"), ("refit", "model")]:
        explainer = InfluenceExplainer(pipeline, method=method).fit(X, y)
        result = explainer.verify(X_test, labels, rows=range(6), refit=refit)
        np.testing.assert_allclose(result.actual, expected, atol=1e-7)
