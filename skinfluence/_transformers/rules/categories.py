"""Category codes and counts, for the rules whose discrete state depends on counts."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from sklearn.preprocessing import OrdinalEncoder

from ..._objective.perturbation import build_indicator_matrix
from ..._utils.typing import Array, Data, Estimator, IndexArray, Matrix

_MISSING_CODE = -2


class CategoryCoder:
    """Maps each entry to its index in ``encoder.categories_``, or to −1 if it is unknown."""

    def __init__(self, encoder: Estimator, X_train: Data) -> None:
        self._ordinal_encoder = OrdinalEncoder(
            categories=encoder.categories_,
            handle_unknown="use_encoded_value",
            unknown_value=-1,
            encoded_missing_value=_MISSING_CODE,
        ).set_output(transform="default")
        # Fit on all rows: the categories are cast to a dtype that can depend on missing values.
        self._ordinal_encoder.fit(X_train)
        self.training_codes = self.compute_codes(X_train)

    def compute_codes(self, X: Data) -> IndexArray:
        codes = self._ordinal_encoder.transform(X).astype(np.intp)
        # NaN is the last category.
        last_codes = [len(categories) - 1 for categories in self._ordinal_encoder.categories_]
        return np.where(codes == _MISSING_CODE, last_codes, codes)


def count_categories_per_group(
    group_matrix: Matrix, codes: IndexArray, n_categories: int
) -> Matrix:
    """Count each group's rows per category, CSR (m, n_categories). Negative `codes` are skipped."""
    is_known = codes >= 0
    return sparse.csr_array(
        group_matrix[:, is_known] @ build_indicator_matrix(codes[is_known], n_categories)
    )


def evaluate_distinct_count_deltas(
    count_deltas: Matrix, size_deltas: Array, predicate: Callable[[Array, int], bool]
) -> Array:
    """Return ``predicate(count_deltas[g], size_deltas[g])`` for each group g, (m,).

    `count_deltas` is CSR, (m, C). The predicate gets a dense row, once per distinct pair.
    """
    results = np.zeros(len(size_deltas), bool)
    cache: dict[tuple[bytes, bytes, int], bool] = {}
    for group, size_delta in enumerate(size_deltas.astype(np.intp).tolist()):
        entries = slice(*count_deltas.indptr[group : group + 2])
        category_indices, deltas = count_deltas.indices[entries], count_deltas.data[entries]
        key = category_indices.tobytes(), deltas.tobytes(), size_delta
        if key not in cache:
            dense_deltas = np.zeros(count_deltas.shape[1], np.intp)
            dense_deltas[category_indices] = deltas
            cache[key] = predicate(dense_deltas, size_delta)
        results[group] = cache[key]
    return results
