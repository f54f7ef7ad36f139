"""`aggregate_labels`, against planted true classes, exact posteriors and the majority vote."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from skinfluence import aggregate_labels

ACCURACIES = np.linspace(0.4, 0.92, 10)


def simulate_items(seed, item_count=800, frequencies=(1 / 3,) * 3, separation=2.5):
    rng = np.random.default_rng(seed)
    y = rng.choice(len(frequencies), item_count, p=frequencies)
    X = rng.normal(size=(item_count, 8))
    X[np.arange(item_count), y] += separation
    return X, y, rng


def simulate_votes(y, rng, votes_per_item=3, accuracies=ACCURACIES):
    """Return a wide table of independent annotators whose errors are uniform."""
    class_count = y.max() + 1
    shape = len(y), len(accuracies)
    wrong_labels = (y[:, None] + rng.integers(1, class_count, shape)) % class_count
    labels = np.where(rng.random(shape) < accuracies, y[:, None], wrong_labels)
    vote_counts = np.floor(votes_per_item + rng.random((len(y), 1)))
    return pd.DataFrame(labels).where(rng.random(shape).argsort(axis=1) < vote_counts)


def compute_majority_accuracy(votes, y):
    """Return the expected accuracy of the majority vote, with random ties."""
    counts = np.column_stack([(votes == label).sum(axis=1) for label in range(y.max() + 1)])
    is_top = counts == counts.max(axis=1, keepdims=True)
    return np.mean(is_top[np.arange(len(y)), y] / is_top.sum(axis=1))


def compute_exact_posterior(votes):
    """Apply Bayes' rule with `ACCURACIES`, for three equally frequent classes."""
    likelihoods = np.column_stack(
        [
            np.where(votes == label, ACCURACIES, (1 - ACCURACIES) / 2).prod(
                axis=1, where=votes.notna().to_numpy()
            )
            for label in range(3)
        ]
    )
    return likelihoods / likelihoods.sum(axis=1, keepdims=True)


def compute_accuracy(result, y):
    return np.mean(result.labels["label"].to_numpy() == y)


def assert_equal_results(result, expected):
    for name, table in expected.items():
        pd.testing.assert_frame_equal(result[name], table, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_posterior_is_close_to_bayes_rule_with_true_parameters(seed):
    _, y, rng = simulate_items(seed, 2000)
    votes = simulate_votes(y, rng)
    expected = compute_exact_posterior(votes)
    result = aggregate_labels(votes)
    accuracy = compute_accuracy(result, y)
    assert np.abs(result.proba - expected).to_numpy().mean() < 0.04
    assert accuracy > np.mean(expected.argmax(axis=1) == y) - 0.015
    assert accuracy > compute_majority_accuracy(votes, y) + 0.03
    assert result.labels["probability"].mean() == pytest.approx(accuracy, abs=0.03)
    errors = result.annotators["accuracy"] - ACCURACIES
    assert np.all(np.abs(errors) < 3.5 * result.annotators["accuracy_std"])
    assert result.annotators["accuracy_std"].max() < 0.04


def test_tables_are_consistent_and_keep_names():
    X, y, rng = simulate_items(0, 100)
    votes = simulate_votes(y, rng).map({0: "emu", 1: "cat", 2: "dog"}.get).add_prefix("worker ")
    votes.index = [f"item {99 - position}" for position in range(100)]
    result = aggregate_labels(votes, X)
    assert result.labels.index.equals(votes.index)
    assert result.proba.index.equals(votes.index)
    assert result.annotators.index.equals(votes.columns)
    assert result.proba.columns.tolist() == ["cat", "dog", "emu"]
    assert result.labels["label"].tolist() == result.proba.idxmax(axis=1).tolist()
    assert result.labels["position"].tolist() == sorted(result.labels["review_order"])
    np.testing.assert_allclose(result.proba.sum(axis=1), 1)
    np.testing.assert_allclose(result.labels["probability"], result.proba.max(axis=1))
    np.testing.assert_array_equal(result.labels["vote_count"], votes.count(axis=1))
    np.testing.assert_array_equal(result.annotators["vote_count"], votes.count())


def test_result_is_invariant_to_order_of_items_annotators_and_classes():
    _, y, rng = simulate_items(0, 200)
    votes = simulate_votes(y, rng, 1.5)
    shuffled_votes = 2 - votes.sample(frac=1, random_state=0).iloc[:, ::-1]
    result, expected = aggregate_labels(shuffled_votes), aggregate_labels(votes)
    np.testing.assert_allclose(result.proba.sort_index().iloc[:, ::-1], expected.proba, atol=1e-9)
    np.testing.assert_allclose(result.annotators.sort_index(), expected.annotators, atol=1e-9)


def test_class_specific_experts_are_learnt():
    _, y, rng = simulate_items(0, 1500, (0.25,) * 4)
    # Each annotator confuses one pair of classes completely, and is right otherwise.
    pairs = [(0, 1), (0, 1), (0, 1), (2, 3), (0, 2)]
    votes = pd.DataFrame(
        np.column_stack([np.where(np.isin(y, pair), rng.choice(pair, len(y)), y) for pair in pairs])
    )
    assert compute_majority_accuracy(votes, y) < 0.96
    assert compute_accuracy(aggregate_labels(votes), y) > 0.99


@pytest.mark.parametrize("votes_per_item", [1.1, 1.5, 3])
def test_annotators_with_constant_label_get_no_weight(votes_per_item):
    _, y, rng = simulate_items(0)
    votes = simulate_votes(y, rng, votes_per_item, np.full(10, 0.8))
    votes[[0, 1, 2]] *= 0
    result = aggregate_labels(votes)
    assert compute_accuracy(result, y) > compute_majority_accuracy(votes, y)
    assert result.annotators["accuracy"][:3].max() < result.annotators["accuracy"][3:].min()


@pytest.mark.parametrize("classes_per_rule", [1, 2])
def test_rules_that_abstain_are_no_worse_than_majority_vote(classes_per_rule):
    _, y, rng = simulate_items(0, 2000, (0.4, 0.3, 0.2, 0.1))
    rules = {}
    for rule_index in range(16):
        column = np.full(len(y), np.nan)
        for label in (rule_index + np.arange(classes_per_rule)) % 4:
            rates = np.where(y == label, rng.uniform(0.1, 0.4), rng.uniform(0.002, 0.06))
            column[rng.random(len(y)) < rates / classes_per_rule] = label
        rules[rule_index] = column
    votes = pd.DataFrame(rules).dropna(how="all")
    y = y[votes.index]
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y)


@pytest.mark.parametrize("votes_per_item", [1.02, 1.1])
def test_annotators_assigned_to_different_classes_keep_their_single_votes(votes_per_item):
    _, y, rng = simulate_items(0, 1500)
    labels = simulate_votes(y, rng, 2, np.full(2, 0.92)).to_numpy()
    items = np.r_[np.arange(len(y)), np.arange(int((votes_per_item - 1) * len(y)))]
    is_second = np.arange(len(items)) >= len(y)
    batches = np.where(rng.random(len(y)) < 0.6, y, rng.integers(3, size=len(y)))
    votes = pd.DataFrame(
        {
            "item": items,
            "annotator": np.where(is_second, 3, batches[items]),
            "label": labels[items, is_second.astype(int)],
        }
    )
    assert compute_accuracy(aggregate_labels(votes), y) > 0.9


@pytest.mark.parametrize("class_count", [2, 5])
def test_teams_with_batches_sorted_by_class_beat_majority_vote(class_count):
    rng = np.random.default_rng(0)
    y = np.arange(1000) * class_count // 1000
    labels = simulate_votes(y, rng, 3, np.full(3, 0.9))
    teams = [team.add_prefix(f"{batch} ") for batch, team in labels.groupby(labels.index // 50)]
    votes = pd.concat(teams)
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y)


@pytest.mark.parametrize("fraction", [0.05, 0.25])
@pytest.mark.parametrize("seed", range(3))
def test_second_votes_chosen_by_first_vote_do_no_harm(seed, fraction):
    _, y, rng = simulate_items(seed, 2000, (0.5, 0.5))
    first, second = (simulate_votes(y, rng, 1, np.full(10, 0.8)) for _ in range(2))
    is_chosen = first.max(axis=1).rank(method="first") <= fraction * len(y)
    votes = first.join(second[is_chosen].add_prefix("second "))
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y) - 0.02


@pytest.mark.parametrize("policy", ["tie-break", "verify positives"])
def test_annotators_who_were_asked_because_of_earlier_votes_do_no_harm(policy):
    _, y, rng = simulate_items(0, 2000, (0.9, 0.1))
    votes = simulate_votes(y, rng, 3, np.full(3, 0.82)).astype(float)
    if policy == "tie-break":
        votes.loc[votes[0] == votes[1], 2] = np.nan
    else:
        votes.loc[votes[0] == 0, [1, 2]] = np.nan
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y) - 0.01


@pytest.mark.parametrize("missing_fraction", [0, 0.001, 0.1])
def test_models_that_omit_class_are_not_read_as_rules(missing_fraction):
    _, y, rng = simulate_items(0, 2000, (0.25,) * 4)
    votes = simulate_votes(y, rng, 5, np.full(5, 0.8))
    votes[[0, 1, 2]] = votes[[0, 1, 2]].replace(3, 0)
    votes = votes.mask(rng.random(votes.shape) < missing_fraction)
    assert compute_accuracy(aggregate_labels(votes), y) > 0.89


def test_nearly_constant_annotator_does_not_outweigh_only_other_annotator():
    _, y, rng = simulate_items(0, 500, (0.2,) * 5)
    votes = simulate_votes(y, rng, 2, np.array([0.75, 0.2]))
    votes[1] *= rng.random(len(y)) < 0.05
    assert compute_accuracy(aggregate_labels(votes), y) > 0.7


def test_ties_among_long_tailed_classes_do_not_favor_rare_class():
    rng = np.random.default_rng(0)
    frequencies = np.arange(1, 51) ** -1.5
    y = rng.choice(50, 3000, p=frequencies / frequencies.sum())
    votes = simulate_votes(y, rng, 2, np.full(10, 0.8))
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y) + 0.05


@pytest.mark.parametrize("fault", ["outlier", "mask"])
def test_extreme_values_do_not_disable_features(fault):
    X, y, rng = simulate_items(0)
    X[5] = -1e9
    X = np.ma.masked_equal(X, -1e9) if fault == "mask" else X
    assert compute_accuracy(aggregate_labels(simulate_votes(y, rng, 1.5), X), y) > 0.9


def test_review_stratified_by_true_class_does_not_harm_other_items():
    _, y, rng = simulate_items(0, 3000, (0.9, 0.1))
    votes = simulate_votes(y, rng, 3, np.full(3, 0.75))
    labels = aggregate_labels(votes).labels["label"]
    reviewed = pd.Series(y).groupby(y).head(75)
    labels[reviewed.index] = reviewed
    assert (
        compute_accuracy(aggregate_labels(votes, reviewed=reviewed), y)
        > np.mean(labels == y) - 0.01
    )


@pytest.mark.parametrize("seed", range(3))
def test_weak_annotator_on_every_item_does_not_override_rules(seed):
    _, y, rng = simulate_items(seed, 3000, (0.5, 0.5))
    votes = simulate_votes(y, rng, 1, np.array([0.55]))
    for rule_index, label in enumerate([0, 1] * 4):
        is_fired = rng.random(len(y)) < np.where(y == label, 0.18, 0.02)
        votes[1 + rule_index] = np.where(is_fired, label, np.nan)
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y)


def test_constant_default_label_does_not_override_rules():
    _, y, rng = simulate_items(0, 3000, (0.8, 0.2))
    is_fired = rng.random((len(y), 4)) < np.where(y == 1, 0.25, 0.007)[:, None]
    votes = pd.DataFrame(np.where(is_fired, 1, np.nan)).assign(default=0)
    assert compute_accuracy(aggregate_labels(votes), y) > compute_majority_accuracy(votes, y)


def test_ties_among_many_classes_get_low_probability():
    rng = np.random.default_rng(0)
    y = rng.integers(100, size=2000)
    votes = simulate_votes(y, rng, 3, np.full(3, 0.6))
    is_tie = votes.nunique(axis=1) == 3
    assert aggregate_labels(votes).labels["probability"][is_tie].mean() < 0.5


@pytest.mark.parametrize("fault", ["constant annotator", "stray class", "rules"])
def test_discounted_votes_leave_probabilities_calibrated(fault):
    _, y, rng = simulate_items(0, 1000)
    votes = simulate_votes(y, rng, 3, np.full(3, 0.82))
    if fault == "constant annotator":
        votes[3] = 0
    elif fault == "stray class":
        votes.iloc[0, 0] = 3
    else:
        for label in range(3):
            is_fired = rng.random(len(y)) < np.where(y == label, 0.3, 0.02)
            votes[3 + label] = np.where(is_fired, label, np.nan)
    result = aggregate_labels(votes)
    accuracy = compute_accuracy(result, y)
    assert result.labels["probability"].mean() == pytest.approx(accuracy, abs=0.05)
    np.testing.assert_allclose(result.annotators["accuracy"][:3], 0.82, atol=0.06)


@pytest.mark.parametrize("estimator", [None, DecisionTreeClassifier()])
def test_noise_is_not_read_as_rare_class(estimator):
    X, y, rng = simulate_items(0, 3000, (0.99, 0.01), separation=1)
    result = aggregate_labels(simulate_votes(y, rng, 2, np.full(2, 0.95)), X, estimator=estimator)
    assert compute_accuracy(result, y) > 0.99
    assert result.proba[1].mean() < 0.03


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("item_count", [1000, 5000])
def test_useless_features_keep_rare_class_of_single_votes(seed, item_count):
    X, y, _ = simulate_items(seed, item_count, (0.99, 0.01), separation=0)
    assert compute_accuracy(aggregate_labels(y[:, None], X), y) == 1


def test_misspecified_model_does_not_override_accurate_single_votes():
    X, _, rng = simulate_items(0, 3000, separation=0)
    y = ((X[:, 0] > 0) ^ (X[:, 1] > 1.3)).astype(int)
    assert compute_accuracy(aggregate_labels(simulate_votes(y, rng, 1, [0.97]), X), y) > 0.96


def test_copies_of_items_do_not_confirm_each_other():
    _, y, rng = simulate_items(0, 300)
    votes, X = simulate_votes(y, rng, 2), rng.normal(size=(300, 200))
    expected = aggregate_labels(np.tile(votes, (4, 1))).labels["probability"].mean()
    result = aggregate_labels(np.tile(votes, (4, 1)), np.tile(X, (4, 1)))
    assert result.labels["probability"].mean() == pytest.approx(expected, abs=0.02)


def test_numeric_columns_beside_one_hot_columns_may_have_any_units():
    X, y, rng = simulate_items(0)
    X = np.hstack([1e-3 * X[:, :3] + 100, np.eye(30)[rng.integers(30, size=len(y))]])
    assert compute_accuracy(aggregate_labels(simulate_votes(y, rng, 1.5), X), y) > 0.9


@pytest.mark.parametrize("review_count", [5, 40])
@pytest.mark.parametrize(
    "selection", ["corrections", "mostly corrections", "one class", "new class"]
)
def test_selective_review_is_no_worse_than_pasting(selection, review_count):
    _, y, rng = simulate_items(0, 1500, (0.5, 0.5))
    votes = simulate_votes(y, rng, 3, np.full(3, 0.8))
    labels = aggregate_labels(votes).labels["label"]
    candidates = {
        "corrections": pd.Series(y)[labels != y],
        "mostly corrections": pd.Series(y)[(labels != y) | (rng.random(len(y)) < 0.02)],
        "one class": pd.Series(y)[y == 1],
        "new class": pd.Series(np.full(len(y), 2)),
    }
    reviewed = candidates[selection].head(review_count)
    labels[reviewed.index] = reviewed
    result = aggregate_labels(votes, reviewed=reviewed)
    assert compute_accuracy(result, y) > np.mean(labels == y) - 0.005


@pytest.mark.parametrize("placeholder", ["-", "?", "N/A"])
def test_placeholders_in_wide_table_are_refused(placeholder):
    with pytest.raises(ValueError, match="placeholder"):
        aggregate_labels([["cat", "cat"], ["dog", placeholder]])


def test_plus_and_minus_are_classes():
    assert aggregate_labels([["+", "+"], ["-", "-"]]).labels["label"].tolist() == ["+", "-"]


def test_abstention_code_is_refused_in_long_table():
    table = pd.DataFrame(np.where(np.random.default_rng(0).random((50, 4)) < 0.2, [0, 0, 1, 1], -1))
    votes = table.rename_axis(index="item", columns="annotator").stack().reset_index(name="label")
    with pytest.raises(ValueError, match="abstention"):
        aggregate_labels(votes)


def test_single_votes_are_kept_with_warning_even_for_rare_classes():
    _, y, rng = simulate_items(0, 1000, (0.97, 0.02, 0.01))
    votes = simulate_votes(y, rng, 1, np.ones(5))
    with pytest.warns(UserWarning, match="cannot be compared"):
        assert compute_accuracy(aggregate_labels(votes), y) == 1


def test_rare_class_keeps_its_frequency():
    X, y, rng = simulate_items(0, 3000, (0.95, 0.05))
    result = aggregate_labels(simulate_votes(y, rng, 3, np.linspace(0.7, 0.95, 10)), X)
    assert result.proba[1].mean() == pytest.approx(y.mean(), abs=0.01)
    assert np.mean(result.labels["label"][y == 1] == 1) > 0.75


def test_informative_features_help_and_useless_features_do_no_harm():
    X, y, rng = simulate_items(0)
    votes = simulate_votes(y, rng, 1.5)
    accuracy = compute_accuracy(aggregate_labels(votes), y)
    assert compute_accuracy(aggregate_labels(votes, X), y) > accuracy + 0.15
    # With as many columns as items, an in-sample model would confirm every label.
    result = aggregate_labels(votes, rng.normal(size=(len(y), len(y))))
    assert compute_accuracy(result, y) > accuracy - 0.02
    assert result.labels["probability"].mean() == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("density", [0.2, 1])
@pytest.mark.parametrize("convert", [sparse.csc_matrix, sparse.coo_array, pd.DataFrame, np.float32])
def test_feature_containers_give_equal_results(convert, density):
    X, y, rng = simulate_items(0, 200)
    X = np.round(8 * X) * (rng.random(X.shape) < density)
    votes = simulate_votes(y, rng)
    assert_equal_results(aggregate_labels(votes, convert(X)), aggregate_labels(votes, X))


def test_dense_features_may_have_any_units_and_missing_values():
    X, y, rng = simulate_items(0)
    votes = simulate_votes(y, rng, 1.5)
    X[rng.random(X.shape) < 0.05] = np.nan
    expected = aggregate_labels(votes, X)
    result = aggregate_labels(votes, (X + 1e3) * np.geomspace(1e-6, 1e6, 8))
    np.testing.assert_allclose(result.proba, expected.proba, atol=1e-3)
    assert compute_accuracy(result, y) > 0.9


@pytest.mark.parametrize(
    "estimator",
    [
        None,
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(SelectKBest(k=4), LogisticRegression()),
        GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2),
        RandomForestClassifier(20, min_samples_leaf=5),
        SVC(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_items_without_votes_are_predicted_and_change_no_other_item(estimator):
    X, y, rng = simulate_items(0, 500)
    votes = simulate_votes(y, rng, 2)
    votes.iloc[::5] = np.nan
    has_vote = votes.count(axis=1).to_numpy() > 0
    original_X, original_votes = X.copy(), votes.copy()
    original_attributes = copy.copy(getattr(estimator, "__dict__", None))
    result = aggregate_labels(votes, X, estimator=estimator)
    expected = aggregate_labels(votes[has_vote], X[has_vote], estimator=estimator)
    np.testing.assert_allclose(result.proba[has_vote], expected.proba, atol=1e-9)
    np.testing.assert_allclose(result.annotators, expected.annotators, atol=1e-9)
    assert np.mean((result.labels["label"] == y)[~has_vote]) > 0.8
    assert result.labels["review_order"][~has_vote].max() == 99
    np.testing.assert_array_equal(X, original_X)
    assert votes.equals(original_votes)
    assert getattr(estimator, "__dict__", None) == original_attributes


def test_texts_are_aligned_with_long_votes_by_index():
    _, y, rng = simulate_items(0, 300)
    words = np.array([["cat", "dog", "emu"], ["purr", "bark", "peck"]])
    texts = pd.Series(
        [" ".join(rng.choice(words[:, label], 3)) + f" n{rng.integers(30)}" for label in y]
    )
    votes = simulate_votes(y, rng, 1.5).rename_axis(index="item", columns="annotator")
    long_votes = votes.stack().rename("label").reset_index()
    texts = texts.sample(frac=1, random_state=0)
    estimator = make_pipeline(TfidfVectorizer(), LogisticRegression())
    result = aggregate_labels(long_votes, texts, estimator=estimator)
    assert result.labels.index.equals(texts.index)
    assert compute_accuracy(result, y[texts.index]) > 0.95


def test_second_vote_in_review_order_gains_more_than_at_random():
    X, y, rng = simulate_items(0, 2000, separation=1.5)
    votes = simulate_votes(y, rng, 1)
    extra_votes = simulate_votes(y, rng, 1, np.full(3, 0.9)).add_prefix("extra ")

    def compute_accuracy_after(order):
        kept_votes = extra_votes[np.asarray(order) < len(y) / 4]
        return compute_accuracy(aggregate_labels(votes.join(kept_votes), X), y)

    order = aggregate_labels(votes, X).labels["review_order"]
    assert compute_accuracy_after(order) > compute_accuracy_after(rng.permutation(len(y))) + 0.02


def test_reviewed_labels_are_final_and_may_add_class():
    X, y, rng = simulate_items(0, 200)
    votes = simulate_votes(y, rng, 3, np.ones(5)).set_axis(np.arange(200) + 1000)
    votes.loc[1002] = np.nan
    reviewed = pd.Series({1000: (y[0] + 1) % 3, 1001: 7, 1002: 0, 1003: np.nan})
    for estimator in (None, SVC()):
        result = aggregate_labels(votes, X, estimator=estimator, reviewed=reviewed)
        labels = result.labels
        assert labels["label"].tolist() == [(y[0] + 1) % 3, 7, 0, *y[3:]]
        assert labels["probability"].iloc[:3].tolist() == [1, 1, 1]
        assert labels["review_order"].iloc[:3].min() == 197
        assert result.proba.columns.tolist() == [0, 1, 2, 7]


def test_reviewed_labels_overturn_errors_that_most_annotators_share():
    _, y, rng = simulate_items(0, 1000)
    shared_labels = np.where(rng.random(len(y)) < 0.6, y, (y + 1) % 3)
    votes = simulate_votes(shared_labels, rng, 3, np.full(3, 0.93))
    votes["careful"] = simulate_votes(y, rng, 1, np.array([0.93]))[0]
    true_accuracies = votes.eq(y, axis=0).mean()
    assert compute_accuracy(aggregate_labels(votes), y) < 0.65
    result = aggregate_labels(votes, reviewed=dict(enumerate(y[:60])))
    assert compute_accuracy(result, y) > 0.9
    np.testing.assert_allclose(result.annotators["accuracy"], true_accuracies, atol=0.07)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("review_count", [1, 20, 100])
@pytest.mark.parametrize("is_random", [False, True])
def test_reviewed_labels_do_not_harm_other_items(seed, review_count, is_random):
    _, y, rng = simulate_items(seed)
    votes = simulate_votes(y, rng, 2)
    before = aggregate_labels(votes).labels
    is_reviewed = before["position" if is_random else "review_order"] < review_count
    after = aggregate_labels(votes, reviewed=pd.Series(y)[is_reviewed]).labels
    # The expected gain, since the realised one mostly measures luck on ties.
    posterior = compute_exact_posterior(votes)
    gains = posterior[votes.index, after["label"]] - posterior[votes.index, before["label"]]
    assert gains[~is_reviewed].mean() > -0.01


@pytest.mark.parametrize(
    "votes",
    [
        [["a", "b"]],
        [["a", "a"], ["b", "b"]],
        [["a", "a", None], ["b", None, None], [None, None, None]],
        [["a", "a", "b"]] * 4,
    ],
)
@pytest.mark.parametrize("has_features", [False, True])
def test_smallest_inputs_follow_majority_vote(votes, has_features):
    X = np.arange(len(votes))[:, None] if has_features else None
    result = aggregate_labels(votes, X)
    np.testing.assert_allclose(result.proba.sum(axis=1), 1)
    for row, label in zip(votes, result.labels["label"], strict=True):
        assert row.count(label) == max(row.count("a"), row.count("b"))
    annotators = result.annotators
    assert annotators["accuracy"].isna().tolist() == (annotators["vote_count"] == 0).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"X": ["one", "two", "three"]}, "pass a classifier that takes them"),
        ({"X": [[np.inf], [0], [1]]}, "infinity"),
        ({"estimator": SVC()}, "estimator needs X"),
        ({"X": np.eye(3), "estimator": LinearRegression()}, "must be a classifier"),
        ({"X": np.eye(3), "estimator": FrozenEstimator(SVC())}, "frozen"),
        ({"reviewed": {0: "Cat"}}, "misspelling"),
        ({"reviewed": {1: "cat"}}, "could be labels of your index"),
        ({"reviewed": pd.Series({9: "cat"})}, "not in your index"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    votes = pd.DataFrame({"a": ["cat", "dog", "cat"], "b": ["cat", "dog", "dog"]}, [1, 2, 3])
    with pytest.raises(ValueError, match=message):
        aggregate_labels(votes, **options)


@pytest.mark.parametrize(
    ("item_count", "class_count", "message"),
    [(5, 1, "at least two classes"), (1001, 1001, "1,000 classes"), (100_001, 1000, "product")],
)
def test_class_counts_beyond_limits_are_refused(item_count, class_count, message):
    items = np.arange(item_count)
    with pytest.raises(ValueError, match=message):
        aggregate_labels(
            pd.DataFrame({"item": items, "annotator": 0, "label": items % class_count})
        )


def test_memory_grows_with_votes_and_not_items_times_annotators():
    _, y, rng = simulate_items(0, 20_000)
    accuracies = rng.uniform(0.4, 0.95, 5_000)
    items = np.repeat(np.arange(len(y)), 3)
    annotators = (rng.integers(5_000, size=len(y))[:, None] + [0, 7, 300]).ravel() % 5_000
    is_correct = rng.random(len(items)) < accuracies[annotators]
    labels = (y[items] + ~is_correct * rng.integers(1, 3, len(items))) % 3
    votes = pd.DataFrame({"item": items, "annotator": annotators, "label": labels})
    tracemalloc.start()
    result = aggregate_labels(votes)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One byte for each item and annotator would take 100 MB.
    assert peak_bytes < 20e6
    assert spearmanr(result.annotators["accuracy"], accuracies).statistic > 0.5
