"""`find_duplicates` against planted copies and a comparison of all pairs."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

from skinfluence import find_duplicates

COLUMNS = ["position", "other_position", "other_split", "distance", "has_label_conflict"]


def get_pair_set(pairs, split="train"):
    selected = pairs[pairs["other_split"] == split]
    return set(zip(selected["position"], selected["other_position"], strict=True))


def make_gaussian_rows(row_count=300, column_count=12):
    return np.random.default_rng(0).normal(size=(row_count, column_count))


def make_mixed_frame(row_count=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(make_gaussian_rows(row_count, 6)).add_prefix("x")
    frame["x0"] = frame["x0"].mask(rng.random(row_count) < 0.2)
    frame["count"] = pd.array(rng.choice([1, 2, 3, None], row_count), "Int64")
    frame["city"] = pd.Categorical(rng.choice(["Oslo", "Lima", None], row_count))
    frame["date"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=row_count), "D")
    frame["note"] = [" ".join(f"w{i}" for i in rng.integers(500, size=9)) for _ in range(row_count)]
    return frame


def test_no_copies_give_empty_table():
    pairs = find_duplicates(make_gaussian_rows(column_count=40))
    assert pairs.empty
    assert list(pairs.columns) == COLUMNS


@pytest.mark.parametrize("seed", range(5))
def test_exact_pairs_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    X, X_test = rng.choice([0.0, -0.0, 1.0, np.nan, np.inf], size=(2, 80, 4))
    y = rng.integers(2, size=80)
    pairs = find_duplicates(X, y, X_test=X_test)
    for split, other_rows in [("train", X), ("test", X_test)]:
        is_equal = np.isclose(other_rows[:, None], X, equal_nan=True).all(axis=2)
        expected = {(row.argmax(), index) for index, row in enumerate(is_equal) if row.any()}
        expected = {pair for pair in expected if split == "test" or pair[0] != pair[1]}
        assert get_pair_set(pairs[pairs["distance"] == 0], split) == expected
    differs = y[pairs["position"]] != y[pairs["other_position"]]
    assert list(pairs["has_label_conflict"]) == list(differs & (pairs["other_split"] == "train"))


@pytest.mark.parametrize("identifier", [np.arange(202), [f"c{i:x}" for i in range(202)]])
def test_mixed_frame_with_identifier(identifier):
    X = make_mixed_frame().iloc[[*range(200), 3, 7]].assign(customer=identifier)
    X.index = [f"row{i}" for i in range(202)]
    X.loc["row201", "x1"] += 0.01
    original = X.copy()
    pairs = find_duplicates(X, X_test=X.iloc[[50], ::-1])
    assert get_pair_set(pairs) == {(3, 200), (7, 201)}
    assert get_pair_set(pairs, "test") == {(50, 0)}
    assert list(pairs.index) == ["row3", "row50", "row7"]
    assert pairs.attrs["identifier_columns"] == ["customer"]
    pd.testing.assert_frame_equal(X, original)


@pytest.mark.parametrize("jitter", [0, 0.01])
@pytest.mark.parametrize("copy_count", [2, 9, 10, 11, 600])
def test_cluster_gives_one_pair_per_copy(copy_count, jitter):
    X = make_gaussian_rows()
    copies = X[5] + jitter * np.random.default_rng(1).normal(size=(copy_count, 12))
    y = np.arange(300 + copy_count) == 300
    pairs = find_duplicates(np.vstack([X, copies]), y)
    assert get_pair_set(pairs) == {(5, 300 + i) for i in range(copy_count)}
    assert pairs["has_label_conflict"].sum() == 1
    test_pairs = find_duplicates(X, X_test=copies)
    assert get_pair_set(test_pairs, "test") == {(5, i) for i in range(copy_count)}


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.coo_array, np.float32, pd.DataFrame])
@pytest.mark.parametrize("column_count", [20, 150])
def test_storage_does_not_change_result(convert, column_count):
    X = np.maximum(make_gaussian_rows(100, column_count) + np.linspace(-2, 1, column_count), 0)
    X = np.vstack([X, X[:2], X[2:4] * 1.01])
    expected = find_duplicates(X)
    assert get_pair_set(expected) == {(i, 100 + i) for i in range(4)}
    pd.testing.assert_frame_equal(find_duplicates(convert(X)), expected, atol=1e-5)


def test_polars_frame_matches_pandas():
    pl = pytest.importorskip("polars")
    X = make_mixed_frame().iloc[[*range(200), 3, 7]].reset_index(drop=True)
    X.loc[201, "x1"] += 0.01
    values = X.astype(object).where(X.notna(), None).to_dict("list")
    X_polars = pl.DataFrame(values).with_columns(
        pl.col("city").cast(pl.Categorical), pl.col("date").cast(pl.Date)
    )
    expected = find_duplicates(X, X_test=X[:5])
    assert len(expected) == 7
    pd.testing.assert_frame_equal(find_duplicates(X_polars, X_test=X_polars[:5]), expected)
    pd.testing.assert_frame_equal(find_duplicates(X, X_test=X_polars[:5]), expected)


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_raw_texts(container):
    texts = list(make_mixed_frame()["note"])
    X = container([*texts, texts[0], texts[1].upper(), texts[2] + " w7"])
    pairs = find_duplicates(X, X_test=container([texts[9], "unrelated words"]))
    assert get_pair_set(pairs) == {(0, 200), (1, 201), (2, 202)}
    assert get_pair_set(pairs, "test") == {(9, 0)}


def test_identifier_beside_single_text_column():
    texts = list(make_mixed_frame()["note"])
    pairs = find_duplicates(pd.DataFrame({"id": range(400), "text": texts * 2}))
    assert get_pair_set(pairs) == {(i, 200 + i) for i in range(200)}


def test_identifier_is_compared_in_discrete_table():
    X = pd.DataFrame(np.random.default_rng(0).integers(4, size=(200, 3))).assign(id=range(200))
    with pytest.warns(UserWarning, match=r"identifier columns \['id'\]"):
        pairs = find_duplicates(X.iloc[[*range(200), 4]])
    assert get_pair_set(pairs) == {(4, 200)}


@pytest.mark.parametrize(
    "values",
    [
        [2**60, 2**60 + 1, 2**60],
        pd.array([2**60, 2**60 + 1, 2**60], "Int64"),
        ["a\0b", "a\0c", "a\0b"],
        [1, "1", 1.0],
        [None, "nan", np.nan],
        [[1, 2], [2, 1], [1, 2]],
        pd.to_datetime([10**18, 10**18 + 1, 10**18], utc=True),
        pd.to_timedelta([1, 2, 1]),
        pd.period_range("2020", periods=2, freq="M")[[0, 1, 0]],
        pd.cut([1, 9, 1], 2),
        [1e300, -1e300, 1e300],
        [1j, 2j, 1j],
        [Decimal(10**19), Decimal(10**19 + 1), Decimal(10**19)],
        [np.array([1, np.nan]), np.ones(3), np.array([1, np.nan])],
    ],
)
def test_only_equal_values_are_exact_copies(values):
    assert get_pair_set(find_duplicates(pd.DataFrame({"value": values}))) == {(0, 2)}


def test_float32_test_rows_are_exact_copies():
    X = make_gaussian_rows(column_count=1)
    pairs = find_duplicates(X, X_test=X[:50].astype(np.float32))
    assert get_pair_set(pairs[pairs["distance"] == 0], "test") == {(i, i) for i in range(50)}


def test_sparse_input_with_repeated_entries_is_unchanged():
    X = sparse.csr_matrix(([1.0, 1.0, 0.0, 2.0, 3.0], [1, 1, 0, 1, 2], [0, 3, 4, 5]), (3, 3))
    assert get_pair_set(find_duplicates(X)) == {(0, 1)}
    assert X.data.tolist() == [1, 1, 0, 2, 3]


@pytest.mark.parametrize("zero_count", [0, 200])
def test_extreme_value_does_not_hide_column(zero_count):
    X = make_gaussian_rows(column_count=8)
    X[300 - zero_count :, 0] = 0
    X[0, 0] = 1e12
    X[1] = X[2] + 3 * np.eye(8)[0]
    assert (1, 2) not in get_pair_set(find_duplicates(X))


def test_identifier_is_ignored_if_every_row_is_frequent():
    X = pd.DataFrame(np.tile(make_gaussian_rows(50), (12, 1))).assign(id=range(600))
    assert get_pair_set(find_duplicates(X)) == {(i % 50, i) for i in range(50, 600)}


@pytest.mark.parametrize("column_count", [1, 2, 5])
@pytest.mark.parametrize("distribution", ["normal", "lognormal", "poisson"])
def test_independent_rows_are_rarely_near_copies(distribution, column_count):
    X = getattr(np.random.default_rng(0), distribution)(3, size=(1000, column_count))
    assert (find_duplicates(X)["distance"] > 0).sum() <= 10


def test_separated_groups_are_not_copies():
    X = make_gaussian_rows(600, 30) + 100 * np.repeat(np.eye(30)[:3], 200, axis=0)
    assert find_duplicates(X).empty


def test_trees_find_copies_in_large_table():
    X = make_gaussian_rows(8200, 30)
    copies = X[:200] + 0.03 * np.random.default_rng(1).normal(size=(200, 30))
    pairs = find_duplicates(X, X_test=copies)
    assert get_pair_set(pairs, "test") == {(i, i) for i in range(200)}
    assert len(pairs) == 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.eye(3), "y": [0, 1]}, "3 and 2 rows"),
        ({"X": np.eye(3), "X_test": np.eye(2)}, "X_test has 2 columns"),
        ({"X": np.zeros((0, 3))}, "at least one row"),
        ({"X": np.zeros((2, 3, 3))}, "reshape"),
        ({"X": [["a"], ["a", "b"]]}, "join"),
        ({"X": pd.DataFrame({"a": [1]}), "X_test": np.eye(1)}, "column names"),
        ({"X": pd.DataFrame({"a": [1]}), "X_test": pd.DataFrame({"b": [1]})}, r"Missing: \['a'\]"),
        (
            {"X": pd.DataFrame({"a": [1]}), "X_test": pd.DataFrame({"a": ["1"]})},
            "strings in X_test",
        ),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_duplicates(**arguments)


@pytest.mark.parametrize("copy_count", [2, 5, 10, 12])
def test_every_row_has_near_copies(copy_count):
    X = np.tile(make_gaussian_rows(100), (copy_count, 1))
    X += 0.01 * np.random.default_rng(1).normal(size=X.shape)
    assert get_pair_set(find_duplicates(X)) == {(i % 100, i) for i in range(100, len(X))}


def test_column_of_embeddings():
    embeddings = make_gaussian_rows(100, 30)
    X = pd.DataFrame({"embedding": [*embeddings, embeddings[4] + 0.01]})
    assert get_pair_set(find_duplicates(X)) == {(4, 100)}


def test_noise_in_constant_pixels_does_not_hide_copies():
    X = load_digits().data[:500]
    copies = X[:50] + 0.3 * np.random.default_rng(0).normal(size=(50, 64))
    assert get_pair_set(find_duplicates(X, X_test=copies), "test") == {(i, i) for i in range(50)}


def test_texts_from_one_template():
    texts = list(make_mixed_frame()["note"])
    pairs = find_duplicates([*texts, *(f"{texts[0]} ref{i}" for i in range(100))])
    assert get_pair_set(pairs) == {(0, 200 + i) for i in range(100)}


@pytest.mark.parametrize("container", [pd.Series, pd.DataFrame])
def test_reordered_labels_raise(container):
    X = pd.DataFrame({"value": [1.0, 2.0, 1.0]}, index=list("abc"))
    y = container(["yes", "no", "yes"], index=X.index)
    with pytest.raises(ValueError, match="another order"):
        find_duplicates(X, y.iloc[[1, 0, 2]])
    for accepted_y in [y, y.iloc[::-1], y.reset_index(drop=True)]:
        assert find_duplicates(X, accepted_y)["has_label_conflict"].tolist() == [False]


def test_small_table_of_identifiers_is_compared():
    X = pd.DataFrame({"user_id": [1, 2, 3, 1], "item_id": [4, 5, 6, 4]})
    with pytest.warns(UserWarning, match="identifier columns"):
        assert get_pair_set(find_duplicates(X)) == {(0, 3)}


def test_embeddings_with_missing_rows_integers_and_float32():
    embeddings = [[0, *row] for row in make_gaussian_rows(100, 30)]
    X = pd.DataFrame({"embedding": [*embeddings, np.add(embeddings[4], 0.01), None, None]})
    pairs = find_duplicates(X, X_test=pd.DataFrame({"embedding": [np.float32(embeddings[7])]}))
    assert get_pair_set(pairs) == {(4, 100), (101, 102)}
    assert get_pair_set(pairs[pairs["distance"] == 0], "test") == {(7, 0)}


@pytest.mark.parametrize("dtype", [str, object])
def test_numbers_with_placeholder_are_numeric_features(dtype):
    rows = make_gaussian_rows()
    X = pd.DataFrame(np.vstack([rows, rows[:5] + 0.01])).astype(dtype)
    X.iloc[100] = "?"
    pairs = find_duplicates(X)
    assert get_pair_set(pairs) == {(i, 300 + i) for i in range(5)}
    assert pairs.attrs["identifier_columns"] == []


@pytest.mark.parametrize(
    ("values", "test_values"),
    [
        ([b"a"], ["a"]),
        ([pd.Timestamp("2020", tz="Asia/Tokyo")], [pd.Timestamp("2020")]),
        ([pd.Period("2020-01-01")], [pd.Timestamp("2020")]),
    ],
)
def test_incomparable_dtypes_raise(values, test_values):
    with pytest.raises(ValueError, match="one dtype"):
        find_duplicates(pd.DataFrame(values), X_test=pd.DataFrame(test_values))


def test_time_zones_are_compared_as_instants():
    pl = pytest.importorskip("polars")
    X = pd.DataFrame({"time": pd.date_range("2020", periods=3, freq="h", tz="Asia/Tokyo")})
    X_test = pl.DataFrame({"time": [X["time"][1].tz_convert("UTC").to_pydatetime()]})
    assert get_pair_set(find_duplicates(X, X_test=X_test), "test") == {(1, 0)}


def test_masked_entries_are_missing():
    X = np.ma.array([[1, 2], [1, 3], [1, 2]], mask=[[0, 1], [0, 1], [0, 0]])
    assert get_pair_set(find_duplicates(X)) == {(0, 1)}


def test_one_dimensional_sparse_array_is_one_column():
    X = sparse.coo_array(np.array([1, 2, 1]))
    if X.ndim != 1:
        pytest.skip("This SciPy version has no 1-D sparse arrays.")
    assert get_pair_set(find_duplicates(X)) == {(0, 2)}


@pytest.mark.parametrize(("amount_count", "indicator_count"), [(12, 4), (3, 20), (3, 120)])
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_unit_of_mostly_zero_columns_does_not_change_distances(amount_count, indicator_count, unit):
    rng = np.random.default_rng(0)
    amounts = np.maximum(make_gaussian_rows(300, amount_count) - 0.3, 0)
    indicators = np.eye(indicator_count)[rng.integers(indicator_count, size=300)]
    amounts = np.vstack([amounts, 1.001 * amounts[:20]])
    indicators = np.vstack([indicators, indicators[:20]])
    expected = find_duplicates(np.hstack([amounts, indicators]))
    assert (expected["distance"] > 0).sum() >= 10
    pairs = find_duplicates(np.hstack([unit * amounts, indicators]))
    pd.testing.assert_frame_equal(pairs, expected)


@pytest.mark.parametrize("seed", range(3))
def test_step_in_mostly_zero_count_column_is_discrete(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.poisson(0.6, (600, 6)) * rng.integers(1, 12, (600, 6)))
    # A nullable column is never stored in the sparse block.
    pd.testing.assert_frame_equal(find_duplicates(X), find_duplicates(X.astype("Int64")))


@pytest.mark.parametrize("is_one_hot", [False, True])
@pytest.mark.parametrize(("category_count", "column_count"), [(3, 5), (250, 1)])
def test_shared_categories_are_not_near_copies(category_count, column_count, is_one_hot):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(category_count, size=(1000, column_count)).astype(str))
    X = (pd.get_dummies(X) if is_one_hot else X).assign(amount=rng.normal(size=1000))
    X_test = X[:5].assign(amount=X["amount"][:5] + 1e-5)
    pairs = find_duplicates(X, X_test=X_test)
    assert len(get_pair_set(pairs)) <= 10
    assert get_pair_set(pairs, "test") >= {(i, i) for i in range(5)}


def test_shared_zeros_are_not_near_copies():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(500, 20)) * (rng.random((500, 20)) < 0.1)
    # Twice the nominal rate of 1% of the rows.
    assert (find_duplicates(X)["distance"] > 0).sum() <= 10


@pytest.mark.parametrize(("row_count", "column_count"), [(6, 8), (20, 3), (100, 2)])
def test_near_copy_in_small_table(row_count, column_count):
    X = make_gaussian_rows(row_count, column_count)
    assert (0, row_count) in get_pair_set(find_duplicates(np.vstack([X, X[0] + 1e-4])))


@pytest.mark.parametrize("category_count", [30, 80])
@pytest.mark.parametrize("distribution", ["bimodal", "lognormal"])
def test_categories_are_not_large_clusters(category_count, distribution):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=1500)
    amounts = {"bimodal": noise + rng.choice([0, 50], 1500), "lognormal": np.exp(3 * noise)}
    categories = rng.integers(category_count, size=1500).astype(str)
    X = pd.DataFrame({"category": categories, "amount": amounts[distribution]})
    assert len(find_duplicates(X)) <= 15
