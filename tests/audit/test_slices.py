"""Tests of `InfluenceExplainer.find_harmful_slices`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import ttest_1samp
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skinfluence import InfluenceExplainer
from skinfluence._audit.slices.conditions import select_round_threshold
from skinfluence._audit.slices.statistics import compute_excess_statistic

COLUMNS = ["condition", "size", "change_if_removed", "p_value", "rows"]
TRAIN_COUNT = 600


def make_table(seed, row_count=TRAIN_COUNT):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 70, row_count),
            "income": rng.normal(size=row_count),
            "region": rng.choice(["north", "south", "east", "west"], row_count),
        },
        index=rng.permutation(row_count) + 1000,
    )
    logits = 2 * X["income"] - (X["age"] - 40) / 15
    return X, np.where(logits + rng.logistic(size=row_count) > 0, "yes", "no")


def make_regression(seed, row_count=TRAIN_COUNT):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, X.sum(axis=1) + rng.normal(size=row_count) / 2


def make_texts(seed, row_count=TRAIN_COUNT):
    rng = np.random.default_rng(seed)
    y = rng.choice(["ham", "spam"], row_count)
    texts = [
        " ".join([*rng.choice([f"w{k}" for k in range(8)], 3), topic + str(rng.integers(3))])
        for topic in np.where(rng.random(row_count) < 0.9, y, "other")
    ]
    return [text + " Urgent!" * int(rng.random() < 0.2) for text in texts], y


def build_table_model():
    preprocessor = make_column_transformer(
        (StandardScaler(), ["age", "income"]), (OneHotEncoder(handle_unknown="ignore"), ["region"])
    )
    return make_pipeline(preprocessor, LogisticRegression(tol=1e-10, max_iter=1000))


def assert_conditions_select_rows(slices, table):
    assert len(slices)
    for condition, size, rows in slices[["condition", "size", "rows"]].to_numpy():
        np.testing.assert_array_equal(np.flatnonzero(table.eval(condition)), rows)
        assert size == len(rows)


@pytest.mark.parametrize("method", ["auto", "refit"])
def test_threshold_rule_matches_sklearn_refit(method):
    (X, y), (X_valid, y_valid) = make_table(0), make_table(1)
    y[X["age"] > 58] = "yes"
    model = build_table_model()
    explainer = InfluenceExplainer(model, method=method).fit(X, y)
    slices = explainer.find_harmful_slices(X_valid, y_valid)

    assert list(slices.columns) == COLUMNS
    assert slices["condition"].tolist() == ["age > 58.5"]
    assert_conditions_select_rows(slices, X.assign(label=y))
    is_kept = (X["age"] <= 58).to_numpy()
    before = log_loss(y_valid, clone(model).fit(X, y).predict_proba(X_valid))
    after = log_loss(y_valid, clone(model).fit(X[is_kept], y[is_kept]).predict_proba(X_valid))
    assert slices["change_if_removed"][0] == pytest.approx(after - before, rel=1e-4)
    assert slices["p_value"][0] < 0.01


def test_weighted_slices_match_sklearn_refits():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    source = np.arange(TRAIN_COUNT) % 10
    y += 6 * (source == 3) + 4 * (source == 7)
    weights = np.random.default_rng(0).integers(0, 4, TRAIN_COUNT)
    explainer = InfluenceExplainer(Ridge()).fit(X, y, sample_weight=weights)
    slices = explainer.find_harmful_slices(X_valid, y_valid, metadata={"source": source})

    assert slices["condition"].tolist() == ["source == 3", "source == 7"]
    assert_conditions_select_rows(slices, pd.DataFrame({"source": source}))
    assert slices["p_value"].is_monotonic_increasing
    before = mean_squared_error(y_valid, explainer.predict(X_valid))
    for rows, change in zip(slices["rows"], slices["change_if_removed"], strict=True):
        refit = Ridge().fit(*(np.delete(values, rows, axis=0) for values in (X, y, weights)))
        assert change == pytest.approx(mean_squared_error(y_valid, refit.predict(X_valid)) - before)
    first = explainer.find_harmful_slices(
        X_valid, y_valid, metadata={"source": source}, max_slices=1
    )
    assert first["condition"].tolist() == ["source == 3"]


@pytest.mark.parametrize("input_kind", ["list", "column", "sparse"])
def test_word_rule_is_found(input_kind):
    (texts, y), (valid_texts, y_valid) = make_texts(0), make_texts(1)
    has_word = np.array(["Urgent" in text for text in texts])
    y[has_word] = "spam"
    X, X_valid, expected = texts, valid_texts, 'contains "urgent"'
    model = make_pipeline(CountVectorizer(), LogisticRegression())
    if input_kind == "column":
        X, X_valid = pd.DataFrame({"body": texts}), pd.DataFrame({"body": valid_texts})
        model.steps[0] = ("words", make_column_transformer((CountVectorizer(), "body")))
        expected = 'body contains "urgent"'
    if input_kind == "sparse":
        vectorizer, model = CountVectorizer().fit(texts), LogisticRegression()
        padding = sparse.csr_array((TRAIN_COUNT, 50))
        X, X_valid = (sparse.hstack([vectorizer.transform(t), padding]) for t in (X, X_valid))
        expected = f"x{vectorizer.vocabulary_['urgent']} "
    slices = InfluenceExplainer(model).fit(X, y).find_harmful_slices(X_valid, y_valid)
    assert slices["condition"][0].startswith(expected)
    np.testing.assert_array_equal(slices["rows"][0], np.flatnonzero(has_word))


def test_polars_input_matches_pandas_input():
    polars = pytest.importorskip("polars")
    (X, y), (X_valid, y_valid) = make_table(0), make_table(1)
    y[X["age"] > 58] = "yes"
    X, X_valid = (polars.DataFrame(frame.to_dict("list")) for frame in (X, X_valid))
    explainer = InfluenceExplainer(build_table_model()).fit(X, y)
    slices = explainer.find_harmful_slices(X_valid, y_valid, metadata=X.select("region"))
    assert slices["condition"].tolist() == ["age > 58.5"]


@pytest.mark.parametrize("name", ["unit price", "class"])
def test_column_names_survive_without_pipeline(name):
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    y[X[:, 1] > 1] -= 5
    X, X_valid = (pd.DataFrame(values, columns=["a", name, "c"]) for values in (X, X_valid))
    slices = InfluenceExplainer(Ridge()).fit(X, y).find_harmful_slices(X_valid, y_valid)
    assert slices["condition"][0].startswith(f"`{name}` > ")
    assert_conditions_select_rows(slices, X.assign(label=y))


def test_metadata_is_aligned_on_index():
    (X, y), validation = make_regression(0), make_regression(1)
    index = pd.Index(np.arange(TRAIN_COUNT)[::-1] + 50)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(TRAIN_COUNT) * 7, "h")
    metadata = pd.DataFrame({"created": times, "tags": [[1]] * TRAIN_COUNT}, index)
    y[times >= "2024-06-01"] += 4
    explainer = InfluenceExplainer(Ridge()).fit(X, pd.Series(y, index))
    shuffled = metadata.sample(frac=1, random_state=0)
    slices = explainer.find_harmful_slices(*validation, metadata=shuffled)

    assert slices["condition"].tolist() == ['created >= "2024-06-01"']
    assert_conditions_select_rows(slices, metadata)
    with pytest.raises(ValueError, match="metadata .* does not match the training rows"):
        explainer.find_harmful_slices(*validation, metadata=metadata.reset_index(drop=True))


def test_missing_metadata_is_a_condition():
    (X, y), validation = make_regression(0), make_regression(1)
    source = pd.Series(["a", "b", "c", "d", None] * (TRAIN_COUNT // 5), name="source")
    y[source.isna()] += 4
    explainer = InfluenceExplainer(Ridge()).fit(X, y)
    slices = explainer.find_harmful_slices(*validation, metadata=source)
    assert slices["condition"].tolist() == ["source is missing"]


def test_multioutput_rule_is_found():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    source = np.arange(TRAIN_COUNT) % 5
    explainer = InfluenceExplainer(Ridge()).fit(X, np.column_stack([y, y + 4 * (source == 2)]))
    slices = explainer.find_harmful_slices(X_valid, np.tile(y_valid, (2, 1)).T, metadata=source)
    assert slices["condition"].tolist() == ["metadata == 2"]


def test_clean_data_gives_empty_table():
    explainer = InfluenceExplainer(build_table_model()).fit(*make_table(0))
    slices = explainer.find_harmful_slices(*make_table(1))
    assert slices.empty
    assert list(slices.columns) == COLUMNS


def test_class_prior_shift_is_not_reported():
    (X, y), (X_valid, y_valid) = make_table(0), make_table(1, 900)
    is_kept = (y_valid == "no") | (np.arange(len(y_valid)) % 4 == 0)
    validation = X_valid[is_kept], y_valid[is_kept]
    metadata = pd.DataFrame({"batch": np.arange(TRAIN_COUNT) % 3}, X.index)
    explainer = InfluenceExplainer(build_table_model()).fit(X, y)
    is_innocent_slice = (metadata["batch"] == 0) & (y == "yes")
    effect = explainer.top_groups(*validation, [is_innocent_slice]).iloc[0]
    assert effect["change_if_removed"] < -3 * effect["standard_error"]
    assert explainer.find_harmful_slices(*validation, metadata=metadata).empty


def test_rule_with_small_loss_decrease_is_confirmed():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1, 150)
    source = np.arange(TRAIN_COUNT) % 10
    y += 1.5 * (source == 3)
    explainer = InfluenceExplainer(Ridge()).fit(X, y)
    changes = explainer.explain_groups(X_valid, y_valid, [source == 3])[:, 0]
    # A paired t-test of the losses does not detect this rule, even on all validation rows.
    assert ttest_1samp(changes, 0, alternative="less").pvalue > 0.05
    slices = explainer.find_harmful_slices(X_valid, y_valid, metadata={"source": source})
    assert slices["condition"].tolist() == ["source == 3"]


def test_source_with_other_class_proportions_is_not_reported():
    (X, y), (X_valid, y_valid) = make_table(0), make_table(1)
    is_source = np.random.default_rng(0).random(TRAIN_COUNT) < np.where(y == "yes", 0.5, 0.05)
    model = build_table_model().set_params(logisticregression__class_weight={"yes": 4, "no": 1})
    explainer = InfluenceExplainer(model).fit(X, y)
    effect = explainer.top_groups(X_valid, y_valid, [is_source]).iloc[0]
    assert effect["change_if_removed"] < -3 * effect["standard_error"]
    assert explainer.find_harmful_slices(X_valid, y_valid, metadata=is_source).empty


def test_region_without_validation_rows_is_not_reported():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    is_kept = X_valid[:, 1] < 0.7
    validation = X_valid[is_kept], (y_valid + X_valid[:, 1] ** 2)[is_kept]
    explainer = InfluenceExplainer(Ridge()).fit(X, y + X[:, 1] ** 2)
    effect = explainer.top_groups(*validation, [X[:, 1] > 1]).iloc[0]
    assert effect["change_if_removed"] < -3 * effect["standard_error"]
    assert explainer.find_harmful_slices(*validation).empty


def test_sentinel_target_is_described_by_label():
    (X, y), validation = make_regression(0), make_regression(1)
    y[::25] = 999
    slices = InfluenceExplainer(Ridge()).fit(X, y).find_harmful_slices(*validation)
    assert slices["condition"][0].startswith("label ")
    np.testing.assert_array_equal(slices["rows"][0], np.flatnonzero(y == 999))


@pytest.mark.parametrize(
    ("train_values", "validation_values", "expected"),
    [
        (list("abcde"), ["gold", "expert"], 'origin == "a"'),
        (list("abcde"), ["b", "b"], 'origin == "a"'),
        ([0.5, 1.5, 2.5, 3.5, 4.5], [7.5, 8.5], "origin <= 1"),
    ],
)
def test_column_that_validation_rows_do_not_cover_is_searched(
    train_values, validation_values, expected
):
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    y[::5] += 4
    X, X_valid = (
        pd.DataFrame(features, columns=list("abc")).assign(origin=np.resize(values, len(features)))
        for features, values in [(X, train_values), (X_valid, validation_values)]
    )
    model = make_pipeline(make_column_transformer((StandardScaler(), list("abc"))), Ridge())
    slices = InfluenceExplainer(model).fit(X, y).find_harmful_slices(X_valid, y_valid)
    assert slices["condition"].tolist() == [expected]


def test_date_condition_uses_local_dates_of_objects():
    (X, y), validation = make_regression(0), make_regression(1)
    times = [pd.Timestamp(2024, 1, day, tz="Asia/Tokyo") for day in range(1, 6)]
    times[:2] = None, pd.Timestamp(2024, 1, 2, tz="UTC")
    y[4::5] += 4
    created = pd.Series(times * (TRAIN_COUNT // 5), dtype=object, name="created")
    explainer = InfluenceExplainer(Ridge()).fit(X, y)
    slices = explainer.find_harmful_slices(*validation, metadata=created)
    assert slices["condition"].tolist() == ['created >= "2024-01-05"']


def test_word_with_combining_marks_is_not_split():
    (texts, y), (valid_texts, y_valid) = make_texts(0), make_texts(1)
    y[["Urgent" in text for text in texts]] = "spam"
    X, X_valid = ([text.replace("Urgent", "तुरंत") for text in t] for t in (texts, valid_texts))
    model = make_pipeline(CountVectorizer(analyzer=str.split), LogisticRegression())
    slices = InfluenceExplainer(model).fit(X, y).find_harmful_slices(X_valid, y_valid)
    assert slices["condition"][0].startswith('contains "तुरंत"')


def test_slice_never_removes_whole_class():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    source = np.arange(TRAIN_COUNT) % 5
    labels = np.where(source == 0, 2, y > 0)
    explainer = InfluenceExplainer(LogisticRegression()).fit(X, labels)
    slices = explainer.find_harmful_slices(X_valid, (y_valid > 0) * 1, metadata=source)
    assert all(set(np.delete(labels, rows)) == {0, 1, 2} for rows in slices["rows"])


def test_refit_method_stays_within_fit_budget(monkeypatch):
    (X, y), (X_valid, y_valid) = make_regression(0, 1000), make_regression(1)
    source = np.arange(len(y)) % 20
    y += np.where(source < 12, (source % 2) * (4 + source), 0)
    explainer = InfluenceExplainer(Ridge(), method="refit").fit(X, y)
    original_fit, fit_sizes = Ridge.fit, []

    def record_fit(self, X, y, sample_weight=None):
        if self.alpha == explainer.estimator.alpha:
            fit_sizes.append(len(y))
        return original_fit(self, X, y, sample_weight)

    monkeypatch.setattr(Ridge, "fit", record_fit)
    metadata = {"source": source.astype(str)}
    assert len(explainer.find_harmful_slices(X_valid, y_valid, metadata=metadata)) >= 2
    assert 0 < len(fit_sizes) <= 50


def test_search_is_deterministic_and_preserves_inputs():
    (X, y), (X_valid, y_valid) = make_regression(0), make_regression(1)
    metadata = pd.DataFrame({"source": np.arange(TRAIN_COUNT) % 4})
    labels = np.where(metadata["source"] == 1, y < 0, y > 0)
    explainer = InfluenceExplainer(GaussianNB(), method="refit", copy_X=False).fit(X, labels)
    inputs = X, labels, X_valid, metadata, explainer.estimator_.theta_
    snapshot = pickle.dumps(inputs)
    first, second = (
        explainer.find_harmful_slices(X_valid, y_valid > 0, metadata=metadata) for _ in range(2)
    )
    assert first["condition"].tolist() == ["source == 1"]
    pd.testing.assert_frame_equal(first, second)
    assert pickle.dumps(inputs) == snapshot


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (39, {}, "at least 40 validation rows.*X has 39"),
        (50, {"max_slices": 0}, "max_slices"),
        (50, {"metadata": np.zeros(50)}, "metadata has 50 rows, but there are 600"),
        (50, {"metadata": dict.fromkeys("ab", np.eye(600, 2))}, "several columns named metadata0"),
        (50, {"metadata": "source"}, "metadata must hold values for each training row"),
    ],
)
def test_invalid_arguments_raise(row_count, options, message):
    explainer = InfluenceExplainer(Ridge()).fit(*make_regression(0))
    with pytest.raises(ValueError, match=message):
        explainer.find_harmful_slices(*make_regression(1, row_count), **options)


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [(52, 53, 52.5), (0.981, 1.013, 1), (-3, 0.1, 0), (1930, 2088, 2000), (1, 1 + 2**-52, 1)],
)
def test_threshold_is_round_and_separates_values(lower, upper, expected):
    assert select_round_threshold(lower, upper) == expected


def test_excess_statistic_ignores_stratum_proportions():
    rng = np.random.default_rng(0)
    is_first = np.arange(300) < 200
    strata = (rng.random(300) < np.where(is_first, 0.7, 0.3)).astype(int)
    scores = [
        compute_excess_statistic(strata + rng.normal(size=300), is_first, ~is_first, strata)[0]
        for _ in range(400)
    ]
    assert np.mean(np.greater(scores, 1.645)) == pytest.approx(0.05, abs=0.03)
