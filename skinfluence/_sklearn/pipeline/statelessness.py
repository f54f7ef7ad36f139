"""Decide by their behavior whether a transformer or a column selector depends on other rows.

Each test runs on a few small batches, so a pretrained network costs a fixed number of short calls.
A test that cannot be completed counts as failed, which is always safe: refits then rerun the step.
"""

import warnings
from collections.abc import Callable
from itertools import islice
from numbers import Number
from typing import Any
from zlib import crc32

import joblib
import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.kernel_approximation import (
    AdditiveChi2Sampler,
    PolynomialCountSketch,
    RBFSampler,
    SkewedChi2Sampler,
)
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    SplineTransformer,
)
from sklearn.random_projection import BaseRandomProjection

from ..._utils.arrays import safe_divide
from ..._utils.object_state import iter_stored_values
from ..._utils.typing import Array, Data, Estimator, IndexArray
from ..._utils.warning_filters import preserve_warning_filters
from ..inputs import count_rows, take_rows
from .proxies import RefitProxy, TransformRecord
from .transformers import is_builtin_transformer

# All constants in this module are heuristics.
# The number of probe rows of each kind, and the size of a batch.
_PROBE_BATCH_SIZE = 16
_SINGLE_ROW_PROBE_COUNT = 12
# Outputs are equal if they differ by less than the sum of these fractions of the column's standard
# deviation and of its largest magnitude. That allows for a network's float32 rounding.
_STD_TOLERANCE = 1e-4
_MAGNITUDE_TOLERANCE = 1e-5
_TYPES_WITHOUT_LEARNED_STATE = (
    AdditiveChi2Sampler,
    Binarizer,
    FeatureHasher,
    FunctionTransformer,
    HashingVectorizer,
    Normalizer,
    PolynomialCountSketch,
    PolynomialFeatures,
    SkewedChi2Sampler,
)
_MISSING_TEXTS = frozenset({"None", "nan", "<NA>", "NaT"})


def is_stateless_and_rowwise(
    unfitted_transformer: Estimator, record: TransformRecord, y: Data, fit_params: dict[str, Array]
) -> bool:
    """Return True if a row's output depends on no other row, in ``fit`` or in ``transform``.

    `record` holds the training inputs and outputs. The transformer must pass three tests:

    1. Fits on different pairs of rows store the same data. This detects a state that the training
       rows never use, such as an imputer's if no value is missing.
    2. Those fits, and ``fit_transform`` on a batch, reproduce the recorded outputs of that batch.
    3. So does ``transform`` on further batches, and on single rows.
    """
    if is_builtin_transformer(unfitted_transformer) and _has_learned_state(unfitted_transformer):
        return False
    X, outputs = record
    probe_indices = _select_probe_rows(X, outputs)
    batches = np.array_split(probe_indices, -(-len(probe_indices) // _PROBE_BATCH_SIZE))

    def fit_on_rows(row_indices: IndexArray) -> tuple[RefitProxy, Data]:
        params = {name: values[row_indices] for name, values in fit_params.items()}
        y_subset = None if y is None else take_rows(y, row_indices)
        proxy = RefitProxy(unfitted_transformer, y_subset, params)
        return proxy, proxy.fit_transform(take_rows(X, row_indices))

    def run_tests() -> bool:
        # The reversed pair detects codes that are assigned in order of appearance.
        pairs = np.take(probe_indices, [[0, 1], [1, 0], [2, 3], [4, 5]], mode="wrap")
        pair_fits = [fit_on_rows(pair)[0] for pair in pairs]
        state_hashes = [_hash_stored_data(fit.transformer) for fit in pair_fits]
        # If equal fits store different data, such as a timestamp, the hashes mean nothing.
        if len(set(state_hashes)) > 1 and state_hashes[0] == _hash_stored_data(
            fit_on_rows(pairs[0])[0].transformer
        ):
            return False
        are_outputs_equal = _build_output_comparison(outputs)
        single_rows = probe_indices[:_SINGLE_ROW_PROBE_COUNT, None]
        return are_outputs_equal(fit_on_rows(batches[0])[1], batches[0]) and all(
            are_outputs_equal(pair_fits[k % len(pairs)].transform(take_rows(X, rows)), rows)
            for k, rows in enumerate([*batches, *single_rows])
        )

    return _run_probe(run_tests)


def is_selection_independent_of_values(select_columns: Callable[[Data], Any], X: Data) -> bool:
    """Return True if `select_columns` returns the same for X as for its halves and single rows."""
    single_rows = _select_probe_rows(X, None)[:, None]
    halves = np.array_split(np.arange(count_rows(X)), 2)

    def run_tests() -> bool:
        expected = np.asarray(select_columns(X))
        return all(
            np.array_equal(np.asarray(select_columns(take_rows(X, row_indices))), expected)
            for row_indices in [*single_rows, *halves]
        )

    return _run_probe(run_tests)


def _run_probe(run_tests: Callable[[], bool]) -> bool:
    with preserve_warning_filters():
        warnings.simplefilter("ignore")
        try:
            return run_tests()
        # The user's code may raise anything on so few rows.
        except Exception:
            return False


def _has_learned_state(transformer: Estimator) -> bool:
    """Return True if a scikit-learn transformer is known to learn from X, given its parameters.

    It is then not probed. Probes cannot see a state that only new rows would change, such as the
    categories of a constant column.
    """
    if isinstance(transformer, OneHotEncoder | OrdinalEncoder):
        return (
            isinstance(transformer.categories, str)
            or transformer.min_frequency is not None
            or transformer.max_categories is not None
        )
    if isinstance(transformer, SplineTransformer):
        return isinstance(transformer.knots, str)
    if isinstance(transformer, RBFSampler):
        return transformer.gamma == "scale"
    if isinstance(transformer, BaseRandomProjection):
        return transformer.n_components == "auto"
    if type(transformer) is CountVectorizer:
        return transformer.vocabulary is None
    return not isinstance(transformer, _TYPES_WITHOUT_LEARNED_STATE)


def _select_probe_rows(X: Data, outputs: Data) -> IndexArray:
    """Return distinct random and unusual rows, alternating between the kinds of row."""
    n_samples = count_rows(X)
    random_indices = np.random.default_rng(0).choice(
        n_samples, min(n_samples, _PROBE_BATCH_SIZE), replace=False
    )
    input_columns, output_columns = _split_into_columns(X), _split_into_columns(outputs)
    index_lists = [
        random_indices.tolist(),
        *_find_unusual_rows(input_columns),
        *_find_unusual_rows(output_columns),
        _find_modified_rows(input_columns, output_columns),
    ]
    interleaved = (
        indices[k] for k in range(_PROBE_BATCH_SIZE) for indices in index_lists if k < len(indices)
    )
    return np.array(list(islice(dict.fromkeys(interleaved), 4 * _PROBE_BATCH_SIZE)))


def _split_into_columns(table: Data) -> list[Array]:
    """Return the columns of a dense table or vector, as floats or else as hashes of their text.

    A missing value is NaN in both. Other data, such as images, has no columns.
    """
    ndim = len(getattr(table, "shape", ()))
    if sparse.issparse(table) or ndim not in (1, 2):
        return []
    if ndim == 1:
        columns = [table]
    elif hasattr(table, "iloc"):
        columns = [table.iloc[:, c] for c in range(table.shape[1])]
    else:
        columns = list(np.asarray(table).T)
    return [
        _hash_values(column) if (values := _to_floats(column)) is None else values
        for column in columns
    ]


def _hash_values(column: Data) -> Array:
    """Return a hash of each value. The dtype is complex, which distinguishes it from a number."""
    texts = map(str, column)
    return np.array(
        [
            np.nan if text in _MISSING_TEXTS else crc32(text.encode(errors="replace"))
            for text in texts
        ],
        complex,
    )


def _find_unusual_rows(columns: list[Array]) -> tuple[list[int], list[int]]:
    """Return each column's first row with NaN, and its row with the most extreme or rarest value.

    The latter are sorted by descending ``|value − mean| / std``; rare categories come first.
    """
    missing_indices = []
    scored_indices = []
    for values in columns:
        is_finite = np.isfinite(values)
        missing_indices += np.flatnonzero(~is_finite)[:1].tolist()
        if np.iscomplexobj(values):
            _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
            scored_indices.append((np.inf, int(counts[codes].argmin())))
        elif is_finite.any():
            deviations = np.where(is_finite, np.abs(values - values[is_finite].mean()), 0)
            score = float(safe_divide(deviations.max(), values[is_finite].std()))
            scored_indices.append((score, int(deviations.argmax())))
    return missing_indices, [index for _, index in sorted(scored_indices, reverse=True)]


def _find_modified_rows(input_columns: list[Array], output_columns: list[Array]) -> list[int]:
    """Return the first row at which each output column differs from that input column."""
    return [
        index
        for inputs, outputs in zip(input_columns, output_columns, strict=False)
        for index in np.flatnonzero((inputs != outputs) & np.isfinite(outputs))[:1].tolist()
    ]


def _to_floats(data: Data) -> Array | None:
    """Convert dense `data` to float64; None if it is not numeric."""
    try:
        if hasattr(data, "iloc"):
            return data.to_numpy(np.float64, na_value=np.nan)
        return np.asarray(data, np.float64)
    except (TypeError, ValueError):
        return None


def _build_output_comparison(outputs: Data) -> Callable[[Data, IndexArray], bool]:
    """Return a function that tests whether a table equals the given rows of `outputs`."""
    values = None if sparse.issparse(outputs) else _to_floats(outputs)
    tolerances = 0.0
    if values is not None:
        values = np.nan_to_num(values, posinf=0, neginf=0)
        magnitudes = np.maximum(values.max(axis=0), -values.min(axis=0))
        tolerances = _STD_TOLERANCE * values.std(axis=0) + _MAGNITUDE_TOLERANCE * magnitudes

    def are_outputs_equal(actual: Data, row_indices: IndexArray) -> bool:
        expected = take_rows(outputs, row_indices)
        if sparse.issparse(expected):
            actual, expected = (sparse.csr_array(M, dtype=np.float64) for M in (actual, expected))
            return abs(actual - expected).max() <= _MAGNITUDE_TOLERANCE * abs(expected).max()
        if values is None:
            actual, expected = (np.asarray(table, object).ravel() for table in (actual, expected))
            return list(map(str, actual)) == list(map(str, expected))
        expected = np.asarray(_to_floats(expected))
        # A network may squeeze the row axis of a single row.
        actual = np.asarray(_to_floats(actual)).reshape(expected.shape)
        is_equal = (np.abs(actual - expected) <= tolerances) | (actual == expected)
        return bool((is_equal | (np.isnan(actual) & np.isnan(expected))).all())

    return are_outputs_equal


def _hash_stored_data(transformer: Estimator) -> str:
    """Hash the numbers, strings, arrays and tables that `transformer` stores, at any depth."""
    return joblib.hash(
        [
            value
            for value in iter_stored_values(transformer)
            if isinstance(value, Number | str | np.generic | np.ndarray)
            or hasattr(type(value), "to_numpy")
        ]
    )
