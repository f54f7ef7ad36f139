"""Seeded properties of cleaning, against a baseline fit with only the reviewed labels replaced."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from reference import load_r_dataset, make_logistic_regression
from sklearn.base import clone
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.linear_model import HuberRegressor, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from skinfluence import CleanedModel, InfluenceExplainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The model barely predicts")]

MODEL = make_logistic_regression(max_iter=1000)
STRATEGIES = ("weight", "drop", "relabel")
TRAIN_COUNT = 1000


class CleaningCase(NamedTuple):
    model: Any
    X: np.ndarray
    given_labels: np.ndarray
    true_labels: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    # The training rows in `review_order`, and the number of flags before a review.
    review_indices: np.ndarray
    flag_count: int

    def fit_cleaned(self, labels, review_count, strategy="weight"):
        row_indices = self.review_indices[:review_count]
        reviewed = dict(zip(row_indices.tolist(), labels[row_indices].tolist(), strict=True))
        cleaned = CleanedModel(self.model, strategy=strategy)
        return cleaned.fit(self.X, self.given_labels, reviewed=reviewed)

    def fit_baseline(self, review_count):
        labels_after_review = self.given_labels.copy()
        row_indices = self.review_indices[:review_count]
        labels_after_review[row_indices] = self.true_labels[row_indices]
        return clone(self.model).fit(self.X, labels_after_review)

    def compute_accuracy(self, fitted):
        return 100 * np.mean(fitted.predict(self.X_test) == self.y_test)

    def compute_rmse(self, fitted):
        return np.sqrt(np.mean((fitted.predict(self.X_test) - self.y_test) ** 2))


def build_case(model, X, given_labels, true_labels):
    X, X_test = np.split(X, [TRAIN_COUNT])
    true_labels, y_test = np.split(true_labels, [TRAIN_COUNT])
    given_labels = given_labels[:TRAIN_COUNT]
    issues = InfluenceExplainer(model).fit(X, given_labels).label_issues()
    review_indices = issues.sort_values("review_order")["position"].to_numpy()
    return CleaningCase(
        model,
        X,
        given_labels,
        true_labels,
        X_test,
        y_test,
        review_indices,
        issues["is_issue"].sum(),
    )


@cache
def make_class_case(seed, noise):
    """Draw the number of classes, their imbalance and the model's strength from the seed."""
    rng = np.random.default_rng(seed)
    class_count = (2, 3, 2, 5)[seed % 4]
    frequencies = np.geomspace(1, (1, 0.3, 0.05)[seed % 3], class_count)
    X, true_labels = make_classification(
        TRAIN_COUNT + 4000,
        8,
        n_informative=4,
        n_classes=class_count,
        n_clusters_per_class=1,
        class_sep=rng.choice([0.3, 0.7, 1.5]),
        flip_y=0,
        weights=frequencies[:-1] / frequencies.sum(),
        random_state=seed,
    )
    other_labels = (true_labels + rng.integers(1, class_count, len(true_labels))) % class_count
    is_corrupted = rng.random(len(true_labels)) < rng.choice([0.05, 0.15, 0.3])
    given_labels = {
        "none": true_labels,
        "random": np.where(is_corrupted, other_labels, true_labels),
        "one-sided": np.where(is_corrupted & (true_labels == 0), 1, true_labels),
        "rule": np.where(X[:, 0] > np.quantile(X[:, 0], 1 - is_corrupted.mean()), 0, true_labels),
    }[noise]
    return build_case(MODEL, X, given_labels, true_labels)


@cache
def make_multilabel_case(seed, noise):
    X, true_labels = make_multilabel_classification(TRAIN_COUNT + 2000, 20, random_state=seed)
    given_labels = true_labels.copy()
    if noise == "random":
        given_labels ^= np.random.default_rng(seed).random(true_labels.shape) < 0.05
    elif noise == "rule":
        given_labels[X[:, 0] > np.quantile(X[:, 0], 0.7), 0] = 1
    return build_case(OneVsRestClassifier(MODEL), scale(X), given_labels, true_labels)


@cache
def make_target_case(seed, noise):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(TRAIN_COUNT + 2000, 5))
    true_labels = (50 + X @ rng.normal(0, 3, 5)) * rng.lognormal(0, (0.05, 0.8)[seed % 2], len(X))
    given_labels = {
        "none": true_labels,
        "decimal": np.where(rng.random(len(X)) < 0.03, 10 * true_labels, true_labels),
        "imprecise": true_labels + rng.normal(0, 2, len(X)) * (rng.random(len(X)) < 0.7),
    }[noise]
    return build_case(Ridge(), X, given_labels, true_labels)


def count_flags(cleaned):
    return cleaned.issues_["is_issue"].sum()


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_confirmed_labels_reduce_accuracy_by_at_most_one_percentage_point(seed):
    case = (make_class_case if seed < 1010 else make_multilabel_case)(seed, "none")
    expected = case.compute_accuracy(case.fit_baseline(0))
    for k, review_count in enumerate([1, 3, 10, 50, 300]):
        cleaned = case.fit_cleaned(case.given_labels, review_count, STRATEGIES[(seed + k) % 3])
        assert case.compute_accuracy(cleaned) >= expected - 1


@pytest.mark.parametrize(
    "case_key",
    [
        *product([make_class_case], range(1000, 1004), ["none", "random"]),
        (make_multilabel_case, 1010, "random"),
        *product([make_target_case], [1000, 1001], ["none", "decimal"]),
    ],
    ids=lambda key: f"{key[0].__name__}-{key[1]}-{key[2]}",
)
def test_confirmed_labels_add_no_flag(case_key):
    make_case, *arguments = case_key
    case = make_case(*arguments)
    explainer = InfluenceExplainer(case.model).fit(case.X, case.given_labels)
    cleaned_flag_count = count_flags(case.fit_cleaned(case.given_labels, 0))
    for review_count in (1, 10, 300):
        row_indices = case.review_indices[:review_count]
        reviewed = dict(
            zip(row_indices.tolist(), case.given_labels[row_indices].tolist(), strict=True)
        )
        assert explainer.label_issues(reviewed)["is_issue"].sum() <= case.flag_count
        assert count_flags(case.fit_cleaned(case.given_labels, review_count)) <= cleaned_flag_count


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cleaning_with_reviewed_labels_is_no_worse_than_baseline(strategy):
    cases = [
        *map(make_class_case, range(1000, 1018), ["random", "one-sided", "rule"] * 6),
        make_multilabel_case(1010, "random"),
        make_multilabel_case(1011, "rule"),
    ]
    review_counts = (0, 1, 20, 50, 100, 300)
    accuracies = np.array(
        [
            [
                case.compute_accuracy(case.fit_cleaned(case.true_labels, count, strategy)),
                case.compute_accuracy(case.fit_baseline(count)),
            ]
            for case, count in product(cases, review_counts)
        ]
    ).reshape(len(cases), len(review_counts), 2)
    cleaned_accuracies, baseline_accuracies = accuracies[..., 0], accuracies[..., 1]
    gains = (cleaned_accuracies - baseline_accuracies)[:, 1:]
    assert np.mean(gains < -1) <= 0.05 and gains.min() > -4
    assert gains.mean() > 0 and gains[:, review_counts[1:].index(100)].mean() > 0
    assert cleaned_accuracies[:, 2:-1].mean() > cleaned_accuracies[:, 0].mean()


@pytest.mark.parametrize("noise", ["none", "decimal", "imprecise"])
@pytest.mark.parametrize("seed", [1000, 1001])
def test_cleaning_with_reviewed_targets_is_no_worse_than_baseline(seed, noise):
    case = make_target_case(seed, noise)
    for review_count, strategy in zip([1, 5, 20, 50, 100, 300], STRATEGIES * 2, strict=True):
        cleaned = case.fit_cleaned(case.true_labels, review_count, strategy)
        expected = case.compute_rmse(case.fit_baseline(review_count))
        assert case.compute_rmse(cleaned) <= 1.01 * expected


def test_short_review_preserves_accuracy_on_imbalanced_data():
    frame = load_r_dataset("ISLR", "Default")
    X, y = scale(frame[["balance", "income"]]), frame["default"].to_numpy(str)
    case = build_case(MODEL, X, y, y)
    expected = case.compute_accuracy(case.fit_baseline(0))
    for review_count in (1, 3, 5, 10):
        assert case.compute_accuracy(case.fit_cleaned(y, review_count)) >= expected - 1


@pytest.mark.parametrize("noise", ["auto", "random"])
@pytest.mark.parametrize("seed", range(4))
def test_review_keeps_outcome_rate_and_log_loss(seed, noise):
    frame = load_r_dataset("modeldata", "credit_data")
    true_labels = (frame.pop("Status") == "bad").to_numpy(int)
    frame = pd.get_dummies(frame).astype(float)
    X = scale(frame.fillna(frame.mean()))
    given_labels = true_labels ^ (np.random.default_rng(seed).random(len(X)) < 0.06)
    issues = InfluenceExplainer(MODEL).fit(X, given_labels).label_issues(noise="random")
    row_indices = issues.nsmallest(100, "review_order").index
    cleaned = CleanedModel(MODEL, noise=noise).fit(
        X, given_labels, reviewed=pd.Series(true_labels[row_indices], row_indices)
    )
    labels_after_review = given_labels.copy()
    labels_after_review[row_indices] = true_labels[row_indices]
    proba = cleaned.predict_proba(X)
    assert proba[:, 1].mean() == pytest.approx(true_labels.mean(), abs=0.01)
    assert log_loss(true_labels, proba) <= log_loss(
        true_labels, clone(MODEL).fit(X, labels_after_review).predict_proba(X)
    )


def test_noise_random_never_relabels_unreviewed_rows():
    X = np.random.default_rng(0).normal(size=(2 * TRAIN_COUNT, 5))
    case = build_case(MODEL, X, (X[:, 0] > 0) | (X[:, 1] > 1), X[:, 0] > 0)
    row_indices = case.review_indices[:100]
    reviewed = pd.Series(case.true_labels[row_indices], row_indices)

    class LabelRecordingClassifier(type(MODEL)):
        def fit(self, X, y, sample_weight=None):
            self.y_ = y
            return super().fit(X, y, sample_weight)

    changed_counts = {}
    for noise in ("auto", "random"):
        cleaned = CleanedModel(LabelRecordingClassifier(), noise=noise)
        cleaned.fit(case.X, case.given_labels, reviewed=reviewed)
        changed_counts[noise] = np.delete(
            cleaned.estimator_.y_ != case.given_labels, row_indices
        ).sum()
    assert changed_counts["random"] == 0 < changed_counts["auto"]
    with pytest.raises(ValueError, match="noise must be 'auto' or 'random'; got 'any'"):
        CleanedModel(MODEL, noise="any").fit(case.X, case.given_labels)


def load_outcome_dataset(package, name, column):
    """Return 1,500 rows of a real table to train on, and as many to test on."""
    frame = load_r_dataset(package, name).sample(3000, random_state=0)
    y = pd.factorize(frame.pop(column))[0]
    X = pd.get_dummies(frame, drop_first=True).to_numpy(float)
    return X[:1500], y[:1500], X[1500:], y[1500:]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_naive_bayes_falls_back_if_cleaning_lowers_accuracy(strategy):
    X, y, X_test, y_test = load_outcome_dataset("AER", "HealthInsurance", "insurance")
    with pytest.warns(UserWarning, match="Cleaning lowers this estimator's accuracy"):
        cleaned = CleanedModel(GaussianNB(), strategy=strategy).fit(X, y)
    assert cleaned.score(X_test, y_test) >= GaussianNB().fit(X, y).score(X_test, y_test) - 0.01


@pytest.mark.parametrize("noise", ["auto", "random"])
def test_random_confirmations_restore_rate_of_real_outcome(noise):
    X, y, X_test, y_test = load_outcome_dataset("ISLR", "Wage", "health_ins")
    model = make_pipeline(StandardScaler(), MODEL)
    cleaned = CleanedModel(model, noise=noise).fit(X, y, reviewed=dict(enumerate(y[:100])))
    actual, expected = (estimator.predict_proba(X_test) for estimator in (cleaned, model.fit(X, y)))
    assert actual[:, 1].mean() == pytest.approx(expected[:, 1].mean(), abs=0.005)
    assert log_loss(y_test, actual) <= log_loss(y_test, expected) + 0.002


@pytest.mark.parametrize("model", [Ridge(), HuberRegressor()], ids=repr)
def test_zero_weight_rows_do_not_mask_wrong_targets(model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3))
    y = 100 + 10 * X[:, 0] + rng.normal(0, 3, 900)
    y[:20] *= 10
    y[600:] = rng.uniform(0, 2000, 300)
    issues = CleanedModel(model).fit(X, y, sample_weight=np.arange(900) < 600).issues_
    assert issues.sort_index()["is_issue"][:20].all()


def test_zero_weight_rows_do_not_raise_scores_of_correct_labels():
    X, y = make_classification(1500, 6, n_clusters_per_class=1, flip_y=0, random_state=1)
    expected = CleanedModel(MODEL).fit(X[:900], y[:900]).issues_.sort_index()["score"]
    y[900:] = np.random.default_rng(0).integers(2, size=600)
    issues = CleanedModel(MODEL).fit(X, y, sample_weight=np.arange(1500) < 900).issues_
    assert issues.sort_index()["score"][:900].sum() == pytest.approx(expected.sum(), rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_cleaning_keeps_mean_of_heavy_tail_above_offset(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(2000, 4)), 100 + rng.lognormal(1, 2, 2000)
    assert CleanedModel(Ridge()).fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.05)


def test_row_of_extreme_leverage_does_not_overflow_log_link():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = rng.poisson(np.exp(2 + X[:, 0] / 2)).astype(float)
    X[0, 0], y[0] = 3000, 50
    model = PoissonRegressor(alpha=1e-4, solver="newton-cholesky")
    cleaned = CleanedModel(model).fit(X, y)
    assert np.isfinite(cleaned.issues_["suggested"]).all()
    assert cleaned.predict(X).mean() == pytest.approx(y.mean(), rel=0.05)
