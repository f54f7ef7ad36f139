"""Detect duplicate rows, which would otherwise leak their labels into each other's predictions."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._sklearn.inputs import count_rows, take_rows
from .._utils.memory import generate_batches
from .._utils.typing import Array, Data, IndexArray, Matrix

# With few possible inputs, equal rows are independent observations and not copies. Heuristically,
# that is assumed if labels conflict in more than _MAX_CONFLICT_FRACTION of the repeated inputs, or
# more than _MAX_CONFLICTS_VS_CHANCE times as often as shuffled labels do, or if the median input
# occurs more than _MAX_DUPLICATE_COUNT times.
_MAX_CONFLICT_FRACTION = 0.25
_MAX_CONFLICTS_VS_CHANCE = 0.5
_MAX_DUPLICATE_COUNT = 10
# If at least this fraction of the rows are unique, equal inputs are unlikely to be chance.
_MIN_UNIQUE_FRACTION = 0.8
# The number of trailing mantissa bits that a transformer such as PCA may round differently in equal
# rows.
_IGNORED_MANTISSA_BITS = 20


class Duplicates(NamedTuple):
    # The index of the first copy of each row, ascending, and each row's index into that array,
    # (n,). Copies have equal model inputs and labels, and are scored once.
    first_row_indices: IndexArray
    inverse_indices: IndexArray
    # Ids, (n,), that are equal among rows with the same group and the same input before any
    # transformer. `copy_ids` also requires equal labels; `input_ids` does not.
    copy_ids: IndexArray
    input_ids: IndexArray

    @classmethod
    def from_row_count(cls, row_count: int) -> "Duplicates":
        """Return the result for `row_count` rows without any known duplicates."""
        return cls(*[np.arange(row_count)] * 4)


def find_duplicate_rows(matrix: Matrix, y: Array, X: Data, groups: IndexArray | None) -> Duplicates:
    """Find the rows that are copies of each other.

    `matrix`, (n, d), holds the numeric features that were derived from the raw input `X`, and `y`
    is (columns, n). Rows are copies if their hashes are equal and all rows with that hash have the
    same `y`. No rows are copies if equal inputs appear to occur by chance; see
    `_MAX_CONFLICT_FRACTION`. `groups`, (n,), affects only `copy_ids` and `input_ids`.
    """
    row_count = y.shape[1]
    _, first_indices, inverse, counts = np.unique(
        _compute_row_hashes(matrix), return_index=True, return_inverse=True, return_counts=True
    )
    is_repeated = counts > 1
    if not is_repeated.any() or np.median(counts) > _MAX_DUPLICATE_COUNT:
        return Duplicates.from_row_count(row_count)

    def compute_conflict_mask(labels: Array) -> Array:
        return np.bincount(inverse, (labels != labels[:, first_indices[inverse]]).any(axis=0)) > 0

    has_conflict = compute_conflict_mask(y)
    shuffled_y = np.random.default_rng(0).permutation(y, axis=1)
    chance_conflict_count = compute_conflict_mask(shuffled_y).sum()
    max_conflict_count = min(
        _MAX_CONFLICT_FRACTION * is_repeated.sum(), _MAX_CONFLICTS_VS_CHANCE * chance_conflict_count
    )
    are_copies = ~has_conflict & (has_conflict.sum() <= max_conflict_count)
    first_copy_indices = np.where(are_copies[inverse], first_indices[inverse], np.arange(row_count))

    shares_input = are_copies
    if np.sum(~is_repeated) >= _MIN_UNIQUE_FRACTION * row_count:
        shares_input = are_copies | (counts <= _MAX_DUPLICATE_COUNT)
    input_ids = np.arange(row_count)
    row_indices = np.flatnonzero((shares_input & is_repeated)[inverse])
    if len(row_indices):
        # A transformer can map different rows, such as texts of unknown words, to the same one.
        keys = [_compute_row_hashes(to_numeric_matrix(take_rows(X, row_indices)))]
        keys += [] if groups is None else [groups[row_indices]]
        input_ids[row_indices] = row_count + factorize_key_combinations(keys)
    copy_ids = factorize_key_combinations([input_ids, *y])
    return Duplicates(*np.unique(first_copy_indices, return_inverse=True), copy_ids, input_ids)


def factorize_key_combinations(keys: list[Array]) -> IndexArray:
    """Return ids, (n,), that are equal exactly where all `keys`, each (n,), are equal."""
    ids = np.zeros(len(keys[0]), np.intp)
    for key in keys:
        key_ids = np.unique(key, return_inverse=True)[1]
        ids = np.unique(ids * len(ids) + key_ids, return_inverse=True)[1]
    return ids


def to_numeric_matrix(data: Data) -> Matrix:
    """Encode any input, such as documents or a mixed frame, so that equal rows stay equal."""
    if sparse.issparse(data):
        return sparse.csr_array(data)
    array = np.asarray(data, object if isinstance(data, list | tuple) else None)
    array = array.reshape(count_rows(data), -1)
    if array.dtype.kind in "biuf":
        return array
    id_by_repr: dict[str, int] = {}
    return np.vectorize(lambda value: id_by_repr.setdefault(repr(value), len(id_by_repr)), [int])(
        array
    )


def _compute_row_hashes(X: Matrix) -> Array:
    """Hash each row in integer arithmetic, since float rounding depends on the row's position."""
    multipliers = np.random.default_rng(0).integers(
        2**64, size=X.shape[1], dtype=np.uint64
    ) | np.uint64(1)
    if sparse.issparse(X):
        return (
            sparse.csr_array((_round_to_leading_bits(X.data), X.indices, X.indptr), X.shape)
            @ multipliers
        )
    return np.concatenate(
        [
            _round_to_leading_bits(X[batch]) @ multipliers
            for batch in generate_batches(*X.shape, max_mib=1)
        ]
    )


def _round_to_leading_bits(values: Array) -> Array:
    # Adding zero turns -0.0 into 0.0.
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)
    return (bits + np.uint64(2 ** (_IGNORED_MANTISSA_BITS - 1))) >> np.uint64(
        _IGNORED_MANTISSA_BITS
    )
