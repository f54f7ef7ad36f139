"""`annotators=` ranks the errors of planted annotators higher, and is harmless without any."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from reference import load_r_dataset, make_logistic_regression
from scipy.special import softmax
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from skinfluence import CleanedModel, InfluenceExplainer, find_label_issues
from skinfluence._cleaning import annotator_effects
from skinfluence._utils.indexing import check_annotator_ids

pytestmark = pytest.mark.filterwarnings("ignore:The model barely predicts")

MODEL = make_logistic_regression(max_iter=1000)
ROW_COUNT = 800
# The first two annotators are unreliable.
ERROR_RATES = np.array([0.6, 0.6, 0.03, 0.03, 0.03, 0.03, 0.03, 0.03])


class AnnotatedCase(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    annotators: np.ndarray
    true_labels: np.ndarray
    # The probabilities from which the true labels were drawn.
    proba: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def compute_average_precision(self, issues):
        return average_precision_score(self.y != self.true_labels, get_scores(issues))

    def compute_accuracy(self, fitted):
        return 100 * fitted.score(self.X_test, self.y_test)


@cache
def make_case(seed=0, feature_count=10, logit_scale=2.5):
    """Draw three overlapping classes, labelled by annotators who err at `ERROR_RATES`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT + 4000, feature_count))
    logits = logit_scale * X[:, :3]
    true_labels, y_test = np.split(
        (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), [ROW_COUNT]
    )
    annotators = rng.integers(len(ERROR_RATES), size=ROW_COUNT)
    is_wrong = rng.random(ROW_COUNT) < ERROR_RATES[annotators]
    y = (true_labels + is_wrong * rng.integers(1, 3, ROW_COUNT)) % 3
    X, X_test = np.split(X, [ROW_COUNT])
    proba = softmax(logits[:ROW_COUNT], axis=1)
    return AnnotatedCase(X, y, annotators, true_labels, proba, X_test, y_test)


def get_scores(issues):
    return issues.sort_values("position")["score"].to_numpy()


def select_reviewed_labels(issues, labels, row_count):
    row_indices = issues.nsmallest(row_count, "review_order")["position"].to_numpy()
    return pd.Series(labels[row_indices], row_indices)


def find_issues(annotators, **options):
    case = make_case()
    return find_label_issues(case.y, case.proba, annotators=annotators, **options)


def test_loo_effect_means_equal_enumeration_without_row():
    grid = annotator_effects._EFFECT_GRID
    rng = np.random.default_rng(0)
    group_indices = np.array([0, 0, 0, 1, 1])
    likelihoods = np.exp(grid[:, None] * rng.normal(size=5))
    densities = np.exp(-((grid / annotator_effects._EFFECT_SDS[:, None]) ** 2) / 2)
    priors = np.vstack([np.abs(grid) < 1e-9, densities / densities.sum(axis=1, keepdims=True)])
    joint_prior = np.einsum("t,ta,tb->ab", annotator_effects._EFFECT_SD_PRIOR, priors, priors)
    expected = []
    for row_index, group_index in enumerate(group_indices):
        is_other = np.arange(5) != row_index
        first, second = (likelihoods[:, is_other & (group_indices == g)].prod(1) for g in (0, 1))
        marginal = (joint_prior * np.outer(first, second)).sum(axis=1 - group_index)
        expected.append(grid @ marginal / marginal.sum())
    actual = annotator_effects.compute_loo_effect_means(likelihoods, group_indices)
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(("seed", "noise"), list(product(range(3), ["any", "random"])))
def test_ids_raise_average_precision_unless_random(seed, noise):
    case = make_case(seed)
    explainer = InfluenceExplainer(MODEL).fit(case.X, case.y)
    random_ids = np.random.default_rng(seed).permutation(case.annotators)
    baseline, with_ids, with_random_ids = (
        case.compute_average_precision(explainer.label_issues(noise=noise, annotators=ids))
        for ids in (None, case.annotators, random_ids)
    )
    assert with_ids > baseline + 0.025
    assert with_random_ids == pytest.approx(baseline, abs=0.01)


def test_errors_in_one_label_of_annotator_rank_above_its_other_labels():
    case = make_case()
    is_flipped = (case.annotators < 3) & (case.true_labels == (case.annotators + 1) % 3)
    y = np.where(is_flipped, case.annotators, case.true_labels)
    baseline, scores = (
        get_scores(find_label_issues(y, case.proba, annotators=ids))
        for ids in (None, case.annotators)
    )
    log_ratios = np.log(scores / baseline)
    is_overused_label = y == case.annotators
    is_other_label = (case.annotators < 3) & ~is_overused_label
    assert log_ratios[is_overused_label].mean() > log_ratios[is_other_label].mean() + 0.2


def test_random_ids_keep_scores_of_many_small_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 60))
    true_labels = (3 * X + rng.gumbel(size=X.shape)).argmax(axis=1)
    # The error rate differs between the labels, but not between the annotators.
    y = np.where(rng.random(len(X)) < 0.2, rng.integers(20, size=len(X)), true_labels)
    baseline, with_ids = (
        find_label_issues(y, softmax(3 * X, axis=1), annotators=ids)
        for ids in (None, rng.integers(2, size=len(X)))
    )
    assert_allclose(get_scores(with_ids), get_scores(baseline), atol=0.02)


def test_random_ids_do_not_flag_capped_scores_of_rare_class():
    case = make_case()
    y = (case.X[:, 0] + np.random.default_rng(0).logistic(size=ROW_COUNT) > 2.8).astype(int)
    explainer = InfluenceExplainer(MODEL).fit(case.X, y)
    issues = explainer.label_issues(annotators=case.annotators)
    assert issues.query("label == 1")["is_issue"].sum() <= y.sum() // 4


@pytest.mark.parametrize(
    "annotators", [["a"] * ROW_COUNT, range(ROW_COUNT), [None] * ROW_COUNT], ids=["one", "n", "0"]
)
@pytest.mark.parametrize("reviewed", [None, {0: 0, 1: 0, 2: 1}])
def test_uninformative_ids_give_result_without_ids(annotators, reviewed):
    expected = find_issues(None, reviewed=reviewed)
    assert_frame_equal(find_issues(annotators, reviewed=reviewed), expected, check_exact=True)


def convert_to_polars(ids):
    return pytest.importorskip("polars").Series([None if i is None else 2**60 + i for i in ids])


@pytest.mark.parametrize(
    "convert",
    [
        lambda ids: np.array(ids, float),
        lambda ids: np.array(ids, float)[:, None],
        lambda ids: [i if i is None or i % 2 else f"rater {i}" for i in ids],
        lambda ids: pd.Series(ids, dtype="Int64") + 2**60,
        lambda ids: pd.Series(ids, dtype="Int64").astype("string"),
        lambda ids: pd.Series(ids, dtype="category"),
        lambda ids: pd.DataFrame({"annotator": ids}),
        convert_to_polars,
    ],
    ids=["float", "column", "mixed", "nullable", "string", "category", "frame", "polars"],
)
def test_id_type_does_not_change_scores(convert):
    ids = [None if i == 7 else i for i in make_case().annotators.tolist()]
    assert_allclose(get_scores(find_issues(convert(ids))), get_scores(find_issues(ids)), rtol=1e-9)


@pytest.mark.parametrize("noise", ["any", "random"])
def test_missing_id_keeps_score(noise):
    annotators = make_case().annotators
    baseline = get_scores(find_issues(None, noise=noise))
    scores = get_scores(find_issues(np.where(annotators == 0, np.nan, annotators), noise=noise))
    assert_array_equal(scores[annotators == 0], baseline[annotators == 0])
    assert np.all(scores[annotators == 1] > baseline[annotators == 1])


@pytest.mark.parametrize(
    ("annotators", "message"),
    [
        ([0, 1], r"annotators must hold one id for each of the 800 rows.*shape \(2,\)"),
        ("rater", "annotators must hold one id for each.*a str"),
        (np.zeros((ROW_COUNT, 2)), r"annotators must hold one id for each.*shape \(800, 2\)"),
        (pd.Series([[0, 1]] + [[0]] * (ROW_COUNT - 1)), "annotators must hold one id per row"),
        (pd.Series(range(ROW_COUNT))[::-1], r"Pass annotators.loc\[X.index\]"),
    ],
    ids=["length", "name", "columns", "lists", "reordered"],
)
def test_invalid_ids_raise(annotators, message):
    case = make_case()
    y = pd.Series(case.y)
    with pytest.raises(ValueError, match=message):
        find_label_issues(y, case.proba, annotators=annotators)
    with pytest.raises(ValueError, match=message):
        InfluenceExplainer(MODEL).fit(case.X, y).label_issues(annotators=annotators)
    with pytest.raises(ValueError, match=message):
        CleanedModel(MODEL).fit(case.X, y, annotators=annotators)


@pytest.mark.parametrize("noise", ["any", "random"])
def test_corrections_raise_scores_of_annotator(noise):
    """The model cannot detect errors that agree with it, so only the review shows them."""
    case = make_case(logit_scale=1.0)
    is_unreliable = case.annotators == 0
    redrawn_labels = (np.log(case.proba) + np.random.default_rng(1).gumbel(size=(800, 3))).argmax(1)
    y = np.where(is_unreliable, redrawn_labels, case.true_labels)
    reviewed = dict(enumerate(case.true_labels[:150]))
    baseline, scores = (
        get_scores(find_label_issues(y, case.proba, reviewed=reviewed, noise=noise, annotators=ids))
        for ids in (None, case.annotators)
    )
    ratios = scores[150:] / baseline[150:]
    assert ratios[is_unreliable[150:]].min() > ratios[~is_unreliable[150:]].max()


@pytest.mark.parametrize(("seed", "noise"), list(product(range(2), ["any", "random"])))
def test_review_with_ids_ranks_better_than_without(seed, noise):
    case = make_case(seed)
    explainer = InfluenceExplainer(MODEL).fit(case.X, case.y)
    precisions = []
    for ids in (None, case.annotators):
        issues = explainer.label_issues(noise=noise, annotators=ids)
        reviewed = select_reviewed_labels(issues, case.true_labels, 50)
        issues = explainer.label_issues(reviewed, noise=noise, annotators=ids)
        precisions.append(case.compute_average_precision(issues))
    assert precisions[1] > precisions[0]


@pytest.mark.parametrize(("noise", "row_count"), list(product(["any", "random"], [1, 20, 300])))
def test_confirmations_raise_no_score_and_add_no_flag(noise, row_count):
    case = make_case()
    before = find_issues(case.annotators, noise=noise).sort_index()
    reviewed = select_reviewed_labels(before, case.y, row_count)
    after = find_issues(case.annotators, noise=noise, reviewed=reviewed).sort_index()
    assert np.all(after["score"] <= before["score"] + 1e-12)
    assert np.all(after["is_issue"] <= before["is_issue"])


@pytest.mark.parametrize(("row_count", "strategy"), [(1, "drop"), (20, "relabel"), (300, "weight")])
def test_confirmations_keep_accuracy_and_flags_of_cleaned_model(row_count, strategy):
    case = make_case()
    X, y = case.X, case.true_labels
    cleaned = CleanedModel(MODEL, strategy=strategy)
    before = cleaned.fit(X, y, annotators=case.annotators).issues_
    reviewed = select_reviewed_labels(before, y, row_count)
    after = cleaned.fit(X, y, reviewed=reviewed, annotators=case.annotators).issues_
    assert after["is_issue"].sum() <= before["is_issue"].sum()
    assert np.all(get_scores(after) <= get_scores(before) + 1e-12)
    assert case.compute_accuracy(cleaned) >= case.compute_accuracy(clone(MODEL).fit(X, y)) - 1


def test_copies_count_once_for_each_annotator():
    case = make_case()

    def compute_scores(row_indices, annotators):
        explainer = InfluenceExplainer(MODEL).fit(case.X[row_indices], case.y[row_indices])
        return get_scores(explainer.label_issues(annotators=annotators))

    expected = compute_scores(np.arange(ROW_COUNT), case.annotators)
    copied_indices = np.flatnonzero(case.annotators == 0)[:20]
    row_indices = np.append(np.arange(ROW_COUNT), copied_indices)
    annotators = case.annotators[row_indices]
    assert_allclose(compute_scores(row_indices, annotators), expected[row_indices])
    # A reliable annotator gave the copies the same labels.
    annotators[ROW_COUNT:] = 7
    scores = compute_scores(row_indices, annotators)
    assert_array_equal(scores[ROW_COUNT:], scores[copied_indices])
    assert np.all(scores[copied_indices] < expected[copied_indices])


@pytest.mark.parametrize(("model", "method"), [(MODEL, "newton"), (GaussianNB(), "refit")])
def test_zero_weight_rows_are_no_evidence_about_annotator(model, method):
    case = make_case()
    has_weight = case.annotators != 0
    explainer = InfluenceExplainer(model, method=method)
    explainer.fit(case.X, case.y, sample_weight=has_weight.astype(float))
    # The unreliable rows of weight zero are attributed to a reliable annotator, or to nobody.
    scores, expected = (
        get_scores(explainer.label_issues(annotators=np.where(has_weight, case.annotators, value)))
        for value in (7, np.nan)
    )
    assert_allclose(scores[has_weight], expected[has_weight])
    is_unreliable = case.annotators == 1
    assert scores[is_unreliable].mean() > get_scores(explainer.label_issues())[is_unreliable].mean()


def test_ids_raise_average_precision_of_several_label_columns():
    case = make_case()
    rng = np.random.default_rng(0)
    true_labels = 3 * case.X[:, :2] + rng.logistic(size=(ROW_COUNT, 2)) > 0
    is_flipped = rng.random((ROW_COUNT, 2)) < ERROR_RATES[case.annotators, None] / 2
    explainer = InfluenceExplainer(OneVsRestClassifier(MODEL))
    explainer.fit(case.X, (true_labels ^ is_flipped).astype(int))
    baseline, with_ids = (
        average_precision_score(
            is_flipped.any(axis=1), get_scores(explainer.label_issues(annotators=ids))
        )
        for ids in (None, case.annotators)
    )
    assert with_ids > baseline + 0.025


def test_ids_raise_average_precision_of_numeric_targets():
    case = make_case()
    rng = np.random.default_rng(0)
    is_wrong = rng.random(ROW_COUNT) < 0.3 * (case.annotators == 0)
    y = case.X[:, 0] + rng.normal(size=ROW_COUNT) + is_wrong * 8 * rng.standard_t(2, ROW_COUNT)
    explainer = InfluenceExplainer(Ridge()).fit(case.X, y)
    before = explainer.label_issues(annotators=case.annotators)
    baseline = average_precision_score(is_wrong, get_scores(explainer.label_issues()))
    assert average_precision_score(is_wrong, get_scores(before)) > baseline + 0.025
    after = explainer.label_issues(select_reviewed_labels(before, y, 5), annotators=case.annotators)
    assert np.all(get_scores(after) <= get_scores(before) + 1e-12)


def test_cleaned_model_gains_from_ids_of_unreliable_annotators():
    gains = []
    for seed in range(3):
        case = make_case(seed, 40, 6.0)
        baseline, with_ids = (
            case.compute_accuracy(CleanedModel(MODEL).fit(case.X, case.y, annotators=ids))
            for ids in (None, case.annotators)
        )
        gains.append(with_ids - baseline)
    assert min(gains) > 0 and np.mean(gains) > 0.5


@pytest.mark.parametrize("strategy", ["weight", "drop", "relabel"])
def test_cleaned_model_with_ids_is_no_worse_than_pasting(strategy):
    case = make_case(3)
    issues = InfluenceExplainer(MODEL).fit(case.X, case.y).label_issues(annotators=case.annotators)
    for row_count in (1, 20, 100):
        reviewed = select_reviewed_labels(issues, case.true_labels, row_count)
        pasted_labels = case.y.copy()
        pasted_labels[reviewed.index] = reviewed
        cleaned = CleanedModel(MODEL, strategy=strategy)
        cleaned.fit(case.X, case.y, reviewed=reviewed, annotators=case.annotators)
        expected = case.compute_accuracy(clone(MODEL).fit(case.X, pasted_labels))
        assert case.compute_accuracy(cleaned) >= expected - 1


@pytest.mark.parametrize("specialty", ["hard inputs", "rare class", "predicted rare class"])
@pytest.mark.parametrize(
    ("name", "target", "columns"),
    [("Default", "default", ["balance", "income"]), ("Wage", "health_ins", ["age", "logwage"])],
)
def test_specialist_does_not_degrade_model_of_real_outcome(name, target, columns, specialty):
    frame = load_r_dataset("ISLR", name).sample(3000, random_state=0)
    X, X_test = np.split(scale(frame[columns]), 2)
    y, y_test = np.split((frame[target] != frame[target].mode()[0]).to_numpy(int), 2)
    proba = clone(MODEL).fit(X, y).predict_proba(X)
    is_specialist = {
        "hard inputs": proba.max(axis=1) < np.quantile(proba.max(axis=1), 0.15),
        "rare class": y == 1,
        "predicted rare class": proba[:, 1] > np.quantile(proba[:, 1], 0.85),
    }[specialty]
    annotators = np.where(is_specialist, 5, np.arange(len(y)) % 5)
    for reviewed in (None, dict(enumerate(y[:20]))):
        actual, expected = (
            CleanedModel(MODEL).fit(X, y, reviewed=reviewed, annotators=ids).predict_proba(X_test)
            for ids in (annotators, None)
        )
        assert actual[:, 1].mean() == pytest.approx(expected[:, 1].mean(), abs=0.005)
        assert log_loss(y_test, actual) <= log_loss(y_test, expected) + 0.002


def test_specialist_in_large_targets_keeps_mean_of_heavy_tail():
    X = make_case().X
    y = 100 + np.random.default_rng(0).lognormal(1, 2, ROW_COUNT)
    cleaned = CleanedModel(Ridge()).fit(X, y, annotators=y > np.quantile(y, 0.9))
    assert cleaned.predict(X).mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.parametrize("enable_routing", [False, True])
def test_cross_validation_splits_ids_with_rows(enable_routing):
    case = make_case()
    folds = KFold(2, shuffle=True, random_state=0)
    train_indices = next(folds.split(case.X))[0]
    with config_context(enable_metadata_routing=enable_routing):
        # The estimator's `fit` would reject `annotators`.
        cleaned = CleanedModel(MODEL)
        name = "annotators" if enable_routing else "cleanedmodel__annotators"
        if enable_routing:
            cleaned.set_fit_request(annotators=True)
        pipeline = make_pipeline(StandardScaler(), cleaned)
        params = {name: pd.Series(case.annotators)}
        results = cross_validate(
            pipeline, case.X, case.y, cv=folds, params=params, return_estimator=True
        )
        search = GridSearchCV(pipeline, {"cleanedmodel__strategy": ["weight"]}, cv=folds)
        search.fit(case.X, case.y, **params)
    expected = CleanedModel(MODEL).fit(
        scale(case.X[train_indices]),
        case.y[train_indices],
        annotators=case.annotators[train_indices],
    )
    actual_issues = results["estimator"][0][-1].issues_
    assert_allclose(get_scores(actual_issues), get_scores(expected.issues_), atol=1e-4)
    assert search.best_score_ == pytest.approx(results["test_score"].mean())


def test_empty_and_masked_ids_are_unknown():
    masked_ids = np.ma.masked_equal([7, 0, 8, 7], 0)
    for ids in (masked_ids, ["a", "", "b", "a"]):
        assert check_annotator_ids(ids, 4, None).tolist() == [0, -1, 2, 0]
