"""The flags of ``noise="any"``, on rare classes and under accurate models."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skinfluence import InfluenceExplainer, find_label_issues


@pytest.mark.parametrize("seed", range(3))
def test_flagged_fraction_of_rare_class_is_capped_at_one_quarter(seed):
    # y is drawn from softmax(logits), so no label is wrong. Class 0 has about 2% of the rows, and
    # without the cap about 40% of them are flagged.
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=(2000, 5)) - [3, 0, 0, 0, 0]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    is_flagged = find_label_issues(y, softmax(logits, axis=1)).sort_index()["is_issue"]
    assert is_flagged[y == 0].sum() == np.sum(y == 0) // 4


@pytest.mark.parametrize("column", ["mean texture", "mean smoothness", "worst symmetry"])
def test_accurate_model_flags_errors_of_labelling_rule(column):
    X, true_labels = load_breast_cancer(return_X_y=True, as_frame=True)
    y = true_labels.mask(X[column] > X[column].quantile(0.75), 0)
    model = make_pipeline(StandardScaler(), LogisticRegression())
    is_flagged = InfluenceExplainer(model).fit(X, y).label_issues().sort_index()["is_issue"]
    is_wrong = y != true_labels
    assert is_flagged.sum() >= 5
    assert is_wrong[is_flagged].mean() > 2 * is_wrong.mean()
