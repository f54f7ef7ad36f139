"""`top_influences(method="predict_proba")`, against scikit-learn's refits."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skinfluence import InfluenceDisplay, InfluenceExplainer

MODEL = LogisticRegression(tol=1e-10, solver="newton-cholesky")


def make_dataset(class_count):
    X, y = make_classification(64, 6, n_informative=4, n_classes=class_count, random_state=0)
    return X[4:], np.array(["c", "a", "b"])[y[4:]], X[:4]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MODEL, {}),
        (MODEL, {"method": "refit"}),
        (MODEL, {"solver": "cg", "method": "newton"}),
        (OneVsRestClassifier(MODEL), {}),
        (make_pipeline(StandardScaler(), PCA(3), MODEL), {}),
    ],
)
def test_probability_changes_match_refits(model, options, class_count):
    X, y, X_test = make_dataset(class_count)
    fitted_model = clone(model).fit(X, y)
    before = fitted_model.predict_proba(X_test)
    class_indices = before.argmax(axis=1) if class_count > 2 else np.ones(4, int)
    refits = (clone(model).fit(np.delete(X, i, 0), np.delete(y, i)) for i in range(len(y)))
    changes = np.array([refit.predict_proba(X_test) - before for refit in refits])
    expected = changes[:, np.arange(4), class_indices].T

    explainer = InfluenceExplainer(model, **options).fit(X, y)
    table = explainer.top_influences(X_test, k=3, method="predict_proba")
    values = table["change_if_removed"].to_numpy()
    np.testing.assert_allclose(values, expected[table["test"], table["position"]], rtol=0.02)
    np.testing.assert_allclose(
        np.abs(values).reshape(4, 3), -np.sort(-np.abs(expected))[:, :3], rtol=0.03
    )
    assert set(table["quantity"]) == {"predict_proba"}
    assert table["output_class"].tolist() == fitted_model.classes_[class_indices].repeat(3).tolist()


def test_first_order_probability_changes_match_explain_prediction():
    X, y, X_test = make_dataset(3)
    explainer = InfluenceExplainer(MODEL, method="first_order").fit(X, y)
    table = explainer.top_influences(X_test, k=3, method="predict_proba")
    class_indices = np.searchsorted(explainer.classes_, table["output_class"].to_numpy(str))
    expected = explainer.explain_prediction(X_test, method="predict_proba")
    np.testing.assert_allclose(
        table["change_if_removed"], expected[table["test"], table["position"], class_indices], 1e-4
    )


def test_method_is_refused_with_labels_and_for_regressor():
    X, y, _ = make_dataset(2)
    with pytest.raises(ValueError, match="Pass one of them"):
        InfluenceExplainer(MODEL).fit(X, y).top_influences(X, y, method="predict_proba")
    with pytest.raises(ValueError, match="method must be one of"):
        InfluenceExplainer(Ridge()).fit(X, X[:, 0]).top_influences(X, method="predict_proba")


@pytest.mark.parametrize("image_shape", [None, (2, 3)])
def test_display_without_labels_shows_probability_changes(image_shape):
    X, y, X_test = make_dataset(2)
    explainer = InfluenceExplainer(MODEL).fit(X, y)
    display = InfluenceDisplay.from_explainer(explainer, X_test[:1], k=3, image_shape=image_shape)
    expected = explainer.explain_prediction(X_test[:1], method="predict_proba")[0, :, 1]
    np.testing.assert_allclose(display.changes, expected[display.rows], rtol=0.05)
    assert display.quantity == "the probability of class c"
    assert "actual" not in display.title
    with pytest.raises(ValueError, match="must be one row"):
        InfluenceDisplay.from_explainer(explainer, X_test)
