"""Parsing of wide and long tables of votes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from skinfluence._cleaning.annotators.votes import parse_votes

LONG_COLUMNS = ["item", "annotator", "label"]
NAMES = ["ann", "bob", "cy"]
CLASS_PAIRS = [["cat", "dog"], [3, 7], [False, True]]


def make_rows(classes=("cat", "dog")):
    """Item 2 has no vote, and the last annotator has one."""
    first, second = classes
    return [[second, first, None], [first, None, first], [None] * 3, [None, second, None]]


def make_wide(rows=None, **kwargs):
    return pd.DataFrame(rows or make_rows(), columns=NAMES, **kwargs)


def make_long(rows):
    return pd.DataFrame(rows, columns=LONG_COLUMNS)


def melt(wide):
    return wide.rename_axis("item").reset_index().melt("item", None, "annotator", "label")


def make_polars(frame, **kwargs):
    columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
    return pytest.importorskip("polars").DataFrame(columns, **kwargs)


def simulate_votes(row_count=100, column_count=3, class_count=3, accuracy=0.75, seed=0):
    rng = np.random.default_rng(seed)
    shape = (row_count, column_count)
    true_classes = rng.integers(class_count, size=(row_count, 1))
    return np.where(
        rng.random(shape) < accuracy, true_classes, rng.integers(class_count, size=shape)
    )


def list_votes(votes):
    items = votes.items[votes.item_indices]
    annotators = votes.annotators[votes.annotator_indices]
    return list(zip(items, annotators, votes.classes[votes.class_indices], strict=True))


def make_masked(rows):
    frame = make_wide(rows, dtype=object)
    filled = [[rows[0][0] if label is None else label for label in row] for row in rows]
    return np.ma.array(filled, mask=frame.isna().to_numpy())


CONTAINERS = {
    "list": lambda rows: rows,
    "object array": lambda rows: np.array(rows, dtype=object),
    "masked array": make_masked,
    "pandas": make_wide,
    "nullable": lambda rows: make_wide(rows).convert_dtypes(),
    "categorical": lambda rows: make_wide(rows).astype("category"),
    "sparse": lambda rows: make_wide(rows).astype(pd.SparseDtype(object)),
    "empty string": lambda rows: [["" if x is None else x for x in row] for row in rows],
    "polars": lambda rows: make_polars(make_wide(rows, dtype=object)),
    "polars from floats": lambda rows: make_polars(make_wide(rows)).fill_null(np.nan),
    "long": lambda rows: melt(make_wide(rows)),
    "long shuffled": lambda rows: melt(make_wide(rows)).sample(frac=1, random_state=0),
    "long repeated": lambda rows: pd.concat([melt(make_wide(rows))] * 2),
    "long extra column": lambda rows: melt(make_wide(rows)).assign(seconds=0.5),
    "long nullable": lambda rows: melt(make_wide(rows)).convert_dtypes(),
    "long categorical": lambda rows: melt(make_wide(rows)).astype("category"),
    "long levels": lambda rows: melt(make_wide(rows)).set_index(["item", "annotator"]),
    "long series": lambda rows: melt(make_wide(rows)).set_index(["item", "annotator"])["label"],
    "long polars": lambda rows: make_polars(melt(make_wide(rows, dtype=object))),
    "long lazy": lambda rows: make_polars(melt(make_wide(rows))).lazy(),
}


@pytest.mark.parametrize("classes", CLASS_PAIRS, ids=["str", "int", "bool"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_equal_votes(container, classes):
    table = CONTAINERS[container](make_rows(classes))
    votes = parse_votes(table)
    assert votes.item_indices.tolist() == [0, 0, 1, 1, 3]
    assert votes.annotator_indices.tolist() == [0, 1, 0, 2, 1]
    assert votes.class_indices.tolist() == [1, 0, 0, 0, 1]
    assert {indices.dtype for indices in votes[:3]} == {np.dtype(np.intp)}
    assert votes.items.tolist() == [0, 1, 2, 3]
    is_unnamed = isinstance(table, list | np.ndarray)
    assert votes.annotators.tolist() == ([0, 1, 2] if is_unnamed else NAMES)
    assert repr(votes.classes.tolist()) == repr(classes)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(list("baab"), name="document"),
        pd.MultiIndex.from_product([["y", "x"], [1, 0]]),
        pd.date_range("2020", periods=4),
    ],
)
def test_wide_index_and_empty_column_are_kept(index):
    table = make_wide(index=index).assign(absent=np.nan)
    original = table.copy()
    votes = parse_votes(table)
    pd.testing.assert_index_equal(votes.items, index)
    assert votes.annotators.tolist() == [*NAMES, "absent"]
    pd.testing.assert_frame_equal(table, original)


def test_column_dtypes_unify_by_value():
    table = pd.DataFrame(
        {"a": [0, 1], "b": [1.0, None], "c": [True, False], "d": pd.Categorical([1, 0], [9, 1, 0])}
    )
    votes = parse_votes(table)
    assert repr(votes.classes.tolist()) == "[0, 1]"
    assert votes.class_indices.tolist() == [0, 1, 1, 1, 1, 0, 0]


def test_identifiers_of_mixed_types_ignore_row_order():
    table = make_long([["x", 2, 0], [1, "ann", 1], [2.5, 2, 1], [(1, 2), 2, 0]])
    assert list_votes(parse_votes(table)) == list_votes(parse_votes(table[::-1]))
    assert set(list_votes(parse_votes(table))) == set(table.itertuples(index=False, name=None))


def make_snorkel_matrix(is_one_class):
    rng = np.random.default_rng(0)
    labels = simulate_votes(200, 6, 2)
    is_vote = rng.random(labels.shape) < 0.5
    if is_one_class:
        is_vote &= labels == np.arange(6) % 2
    return np.where(is_vote, labels, -1)


WIDE = pd.DataFrame(simulate_votes(), columns=NAMES)
LONG = melt(WIDE)
SQUARE_LONG = melt(pd.DataFrame(simulate_votes(10, 10)))

REFUSED_TABLES = {
    "conflict": (
        make_long([["x", "ann", 0], ["x", "bob", 0], ["x", "ann", 1]]),
        r"'ann' has different votes on item 'x': \[0, 1\].*drop_duplicates",
    ),
    "missing item": (make_long([[None, "a", 0], [1, "a", 1]]), "'item' column.*missing in 1"),
    "empty annotator": (make_long([[0, "", 0], [1, "a", 1]]), "'annotator' column.*missing"),
    "list item": (make_long([[[0], "a", 0]]), "hashable identifier"),
    "item types": (make_long([[1, "a", 0], ["1", "b", 1]]), "both 1 and '1'"),
    "repeated label column": (LONG[[*LONG_COLUMNS, "label"]], "2 columns named 'label'"),
    "repeated annotator": (WIDE[["ann", "bob", "ann"]], "several columns named 'ann'"),
    "crowd-kit": (LONG[:2].set_axis(["task", "worker", "label"], axis=1), "Rename"),
    "class column": (LONG.rename(columns={"label": "class"}), "Rename"),
    "upper case": (LONG.rename(columns=str.title), "Rename"),
    "unknown names": (LONG.set_axis(list("xyz"), axis=1), "long table"),
    "long array": (LONG.to_numpy(), "long table"),
    "square long array": (SQUARE_LONG.to_numpy(), "looks like a long table"),
    "transposed": (LONG.pivot(index="annotator", columns="item", values="label"), r"votes\.T"),
    "named id": (WIDE[:2].reset_index(), "'index'.*identifier"),
    "integer id": (WIDE[:10].assign(key=range(10)), "'key'.*identifier"),
    "text": (WIDE.assign(body=[f"text {i}" for i in range(100)]), "'body'.*texts"),
    "timestamp": (WIDE.assign(at=pd.date_range("2020", periods=100)), "'at'.*timestamp"),
    "constant timestamp": (WIDE.assign(at=pd.Timestamp("2020")), "'at'.*type Timestamp"),
    "timestamp array": (np.array([["2020"]], dtype="datetime64[ns]"), "type Timestamp"),
    "batch": (WIDE.assign(batch=[10, 11] * 50), "'batch'.*no other column"),
    "two ids": (WIDE.assign(key=range(100), row=range(100)), r"\['key', 'row'\].*identifiers"),
    "repeated id": (WIDE.assign(key=np.arange(100) // 2), "'key'.*no other column"),
    "string column": (WIDE.astype({"ann": str}), "mixed types.*'ann'"),
    "upper-case column": ([["cat", "CAT"], ["dog", "DOG"]] * 5, "differ only by case"),
    "fraction": ([[0.5, 1]], r"0.5 \(annotator 0\).*finite integer"),
    "infinity": ([[np.inf, 1]], "finite integer"),
    "mixed types": ([[1, "1"]], "mixed types"),
    "whitespace": ([["a", "a "]], "whitespace"),
    "case": ([["cat", "Cat"]], "'cat' and 'Cat'"),
    "nan string": (np.array([["cat", np.nan]]), r"astype\(str\)"),
    "NA string": ([["cat", "<NA>"]], r"astype\(str\)"),
    "list cell": (make_long([[0, 0, ["a", "b"]]]), "multi-label"),
    "tuple cell": (make_long([[0, 0, ("a", "b")]]), "multi-label"),
    "array cell": (make_long([[0, 0, np.arange(2)], [1, 0, np.arange(3)]]), "multi-label"),
    "one-class functions": (make_snorkel_matrix(True), "Snorkel.*no vote.*is a class"),
    "two-class functions": (make_snorkel_matrix(False), "Snorkel"),
    "multiclass functions": ([[-1, 0], [2, 1]], "Snorkel"),
    "scipy sparse": (sparse.csr_array(np.eye(2)), "0 may be a class"),
    "zero fill value": (WIDE.astype(pd.SparseDtype(int, 0)), "fill_value=0"),
    "1-D": (WIDE["ann"], "1-D Series"),
    "ragged": ([[0, 1], [0]], "same length"),
    "all missing": ([[None, ""]], "no votes"),
    "empty wide": (pd.DataFrame(), "no votes"),
    "empty long": (make_long([]), "no votes"),
}


@pytest.mark.parametrize("case", REFUSED_TABLES)
def test_error_names_cause(case):
    table, message = REFUSED_TABLES[case]
    with pytest.raises(ValueError, match=message):
        parse_votes(table)


ACCEPTED_TABLES = {
    "one-class function": WIDE.assign(rule=[9, None] * 50),
    "many classes": simulate_votes(200, 3, 1000, accuracy=0.6),
    "many classes, two annotators": simulate_votes(200, 2, 1000, accuracy=0.5),
    "many classes, few items": np.column_stack([range(12), [0, 1, 2, *range(20, 29)]]),
    "one annotator": simulate_votes(50, 1, 20),
    "tiny": [["a", "b"], ["c", "d"]],
    "short labels": [["a", "A"], ["CO", "Co"]],
    "signs": 2 * simulate_votes(class_count=2) - 1,
    "sentiment": simulate_votes() - 1,
    "mostly negative sentiment": np.vstack([simulate_votes() - 1, np.full((200, 3), -1)]),
    "symmetric scale": simulate_votes(class_count=5) - 2,
    "-1 beside missing values": [[-1, 0], [2, None]],
}


@pytest.mark.parametrize("case", ACCEPTED_TABLES)
def test_valid_wide_table_equals_long_form(case):
    table = ACCEPTED_TABLES[case]
    expected = parse_votes(melt(pd.DataFrame(table)))
    assert list_votes(parse_votes(table)) == list_votes(expected)


def test_abstention_remedies():
    table = pd.DataFrame(make_snorkel_matrix(True))
    assert parse_votes(table.mask(table == -1)).classes.tolist() == [0, 1]
    assert parse_votes(table.astype(str)).classes.tolist() == ["-1", "0", "1"]


def make_features(index):
    return pd.DataFrame({"feature": 0.0}, index=list(index))


@pytest.mark.parametrize(
    ("vote_index", "X", "expected_items", "expected_positions"),
    [
        ("aab", make_features("aab"), "aab", [0, 1, 2]),
        ("abc", make_features("cxab"), "cxab", [2, 3, 0]),
        (range(3), make_features([2, 0, 1]), [2, 0, 1], [1, 2, 0]),
        (range(3), make_features([7, 0, 1]), [7, 0, 1], [0, 1, 2]),
        ("cab", make_features(range(3)), "cab", [0, 1, 2]),
        ("cab", sparse.eye(3), "cab", [0, 1, 2]),
        (None, make_features("cab")["feature"], "cab", [0, 1, 2]),
        (None, ["one", "two", "three"], range(3), [0, 1, 2]),
    ],
)
def test_wide_alignment(vote_index, X, expected_items, expected_positions):
    table = [[0], [1], [2]]
    if vote_index is not None:
        table = pd.DataFrame(table, index=list(vote_index))
    votes = parse_votes(table, X)
    assert votes.items.tolist() == list(expected_items)
    assert votes.item_indices[np.argsort(votes.class_indices)].tolist() == expected_positions
    assert (np.diff(votes.item_indices) > 0).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (make_features("abcx"), "does not match the index of X"),
        (make_features("abcdd"), "must be unique"),
        (make_features(range(5)), "does not match the index of X"),
        (np.eye(5), "4 rows and X has 5"),
    ],
)
def test_wide_alignment_errors(X, message):
    with pytest.raises(ValueError, match=message):
        parse_votes(make_wide(index=list("abcd")), X)


@pytest.mark.parametrize(
    ("items", "X"),
    [
        ("ab", make_features("bxa")),
        ([2, 0], np.eye(3)),
        ([2.0, 0.0], ["one", "two", "three"]),
        ([("a", 1), ("b", 0)], pd.Series(0, pd.MultiIndex.from_arrays([list("baa"), [0, 0, 1]]))),
    ],
)
def test_long_alignment(items, X):
    votes = parse_votes(make_long([[items[0], "ann", 0], [items[1], "ann", 1]]), X)
    assert len(votes.items) == 3
    assert votes.item_indices.tolist() == [0, 2]
    assert list_votes(votes) == [(items[1], "ann", 1), (items[0], "ann", 0)]


@pytest.mark.parametrize(
    ("items", "X", "message"),
    [
        ("az", make_features("ab"), r"labels of X.index.*\['z'\]"),
        ("ab", make_features("abb"), "X.index has duplicates"),
        ([1, 2], np.eye(2), "from 0 to 1.*subtract 1"),
        ([-1, 0], np.eye(2), r"\[-1\]"),
        ("ab", np.eye(2), "indexed by item"),
    ],
)
def test_long_alignment_errors(items, X, message):
    with pytest.raises(ValueError, match=message):
        parse_votes(make_long([[item, "ann", 0] for item in items]), X)


def test_sparse_columns_are_not_densified():
    row_count = 1_000_000
    values = np.full(row_count, np.nan)
    values[[5, 70]] = [0, 1]
    table = pd.DataFrame(dict.fromkeys(range(50), pd.arrays.SparseArray(values)))
    tracemalloc.start()
    try:
        votes = parse_votes(table)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert votes.item_indices.tolist() == [5] * 50 + [70] * 50
    assert peak_bytes < 2 * values.nbytes
