"""Simulated inputs in the formats that users hold, with ties, rare values and missing values.

Each builder returns X, and a numeric signal from which the target is drawn.
"""

import numpy as np
import pandas as pd
from scipy import sparse

TEST_ROW_COUNT = 6


def make_floats(rng, row_count):
    """Correlated columns, of which one is heavy-tailed and one is rounded to create ties."""
    X = rng.normal(size=(row_count, 5)) @ (np.eye(5) + 0.4 * rng.normal(size=(5, 5)))
    signal = X @ rng.normal(size=5)
    X[:, 0] = np.exp(X[:, 0])
    X[:, 1] = X[:, 1].round()
    return X, signal


def make_positive_floats(rng, row_count):
    X, signal = make_floats(rng, row_count)
    return np.abs(X) + 0.1, signal


def make_counts(rng, row_count):
    """Integers, in columns that range from dense to almost empty."""
    X = rng.poisson(np.geomspace(3, 0.01, 12), (row_count, 12))
    return X, X @ rng.normal(size=12)


def make_unsorted_sparse_counts(rng, row_count):
    X, signal = make_counts(rng, row_count)
    reversed_X = sparse.csr_matrix(X[:, ::-1])
    arrays = reversed_X.data, X.shape[1] - 1 - reversed_X.indices, reversed_X.indptr
    return sparse.csr_matrix(arrays, X.shape), signal


def mask_values(rng, shape):
    """Mark some values of the test rows as missing, and in most draws of the training rows too."""
    is_missing = rng.random(shape) < rng.choice([0, 0.005, 0.15])
    is_missing[-TEST_ROW_COUNT:] = rng.random((TEST_ROW_COUNT, *shape[1:])) < 0.25
    return is_missing


def make_floats_with_nan(rng, row_count):
    X, signal = make_floats(rng, row_count)
    return np.where(mask_values(rng, X.shape), np.nan, X), signal


def make_objects_with_none(rng, row_count):
    X, signal = make_floats(rng, row_count)
    return np.where(mask_values(rng, X.shape), None, X), signal


def build_frame(rng, columns):
    """Return a frame with string column names and a shuffled index."""
    frame = pd.DataFrame(columns).add_prefix("x")
    return frame.set_axis(rng.permutation(len(frame)) + 10)


def make_float_frame(rng, row_count):
    X, signal = (make_floats, make_positive_floats)[rng.integers(2)](rng, row_count)
    return build_frame(rng, X), signal


def make_integer_frame(rng, row_count):
    X, signal = make_counts(rng, row_count)
    return build_frame(rng, X[:, ::2]), signal


def make_nullable_frame(rng, row_count):
    X, signal = make_floats_with_nan(rng, row_count)
    frame = build_frame(rng, X)
    return frame.convert_dtypes() if rng.random() < 0.6 else frame, signal


def make_category_frame(rng, row_count):
    """Three columns of Zipf-distributed strings. One test row copies a row with a rare category."""
    columns, signal = {}, 0
    for index, category_count in enumerate([2, 6, 25]):
        frequencies = 1 / np.arange(1, category_count + 1) ** 1.7
        codes = rng.choice(category_count, row_count, p=frequencies / frequencies.sum())
        if index == 2 and rng.random() < 0.5:
            codes[-1] = codes[:-TEST_ROW_COUNT].max()
        columns[index] = rng.permutation([f"level {k:02}" for k in range(category_count)])[codes]
        signal = signal + rng.normal(size=category_count)[codes]
    frame = build_frame(rng, columns).astype(object)
    if rng.random() < 0.4:
        frame = frame.mask(mask_values(rng, frame.shape))
    return frame.astype(str(rng.choice(["object", "object", "category", "string"]))), signal


def make_mixed_frame(rng, row_count):
    frame, signal = make_category_frame(rng, row_count)
    X, numeric_signal = (make_floats, make_floats_with_nan)[rng.integers(2)](rng, row_count)
    return frame.assign(u=X[:, 0], v=X[:, 1]), signal + numeric_signal


def make_documents(rng, row_count):
    frequencies = 1 / np.arange(1, 101) ** 1.2
    word_ids = rng.choice(100, (row_count, 8), p=frequencies / frequencies.sum())
    documents = [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]
    return documents, rng.normal(size=100)[word_ids].sum(axis=1)


def make_text_series(rng, row_count):
    frame, signal = make_category_frame(rng, row_count)
    return frame["x2"], signal


def make_date_series(rng, row_count):
    days = rng.integers(0, 900, row_count)
    return pd.Series(
        pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"), name="day"
    ), days / 300


def make_date_frame(rng, row_count):
    dates, signal = make_date_series(rng, row_count)
    return dates.to_frame(), signal


def make_records(rng, row_count):
    frame, signal = make_category_frame(rng, row_count)
    return [
        {name: str(value) for name, value in row.items()} for row in frame.to_dict("records")
    ], signal


INPUT_BUILDERS = [value for name, value in dict(globals()).items() if name.startswith("make_")]
