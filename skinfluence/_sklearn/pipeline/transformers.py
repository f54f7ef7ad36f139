"""List and apply the transformers of a pipeline, and compare their outputs."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline

from ..._utils.typing import Data, Estimator
from ..inputs import count_rows

# Heuristic: matrices that differ by this fraction of each column's mean absolute value are
# assumed to have the same influences.
_TABLE_RTOL = 1e-3


def get_pipeline_transformers(pipeline: Estimator) -> list[Estimator]:
    """Return the steps before the final estimator, with nested pipelines flattened."""
    return [
        transformer
        for _, step in pipeline.steps[:-1]
        for transformer in iter_supported_transformers(step)
    ]


def is_builtin_transformer(transformer: Estimator) -> bool:
    """Return True if the class of `transformer` is scikit-learn's own."""
    return type(transformer).__module__.startswith("sklearn.")


def is_resampling_step(step: Estimator) -> bool:
    """Return True if `step` is a resampler or a pipeline that contains one."""
    if isinstance(step, Pipeline):
        return any(is_resampling_step(inner) for _, inner in step.steps)
    return hasattr(step, "fit_resample")


def iter_supported_transformers(transformer: Estimator) -> Iterator[Estimator]:
    if hasattr(transformer, "fit_resample"):
        raise ValueError(
            f"{type(transformer).__name__} resamples the training rows, so influences cannot be "
            "attributed to the rows of X. Only transformers are supported: resample first and "
            "pass the result to fit, or use class_weight."
        )
    if isinstance(transformer, Pipeline):
        for _, inner in transformer.steps:
            yield from iter_supported_transformers(inner)
    elif transformer is not None and transformer != "passthrough":
        yield transformer


def apply_transformers(transformers: Sequence[Estimator], X: Data) -> Data:
    """Apply fitted `transformers` in order to a copy of X, which they could modify in place."""
    X = deepcopy(X) if transformers else X
    for transformer in transformers:
        inputs, X = X, transformer.transform(X)
        check_row_count_preserved(transformer, inputs, X)
    return X


def check_row_count_preserved(transformer: Estimator, inputs: Data, outputs: Data) -> None:
    if not isinstance(inputs, dict) and count_rows(outputs) != count_rows(inputs):
        raise ValueError(
            f"{type(transformer).__name__} turned {count_rows(inputs)} rows into "
            f"{count_rows(outputs)}, so results cannot be aligned with the rows of X. Drop those "
            "rows from X before the call."
        )


def are_tables_close(A: Data, B: Data, rtol: float = _TABLE_RTOL) -> bool:
    """Return True if ``mean|A − B| <= rtol * mean|B| + 1e-12`` in every column.

    NaN counts as zero in dense input. Non-numeric tables are compared as strings.
    """
    A, B = (M if sparse.issparse(M) else np.asarray(M) for M in (A, B))
    if A.shape != B.shape:
        return False
    try:
        A, B = (
            M.astype(np.float64) if sparse.issparse(M) else np.nan_to_num(M.astype(np.float64))
            for M in (A, B)
        )
    except (TypeError, ValueError):
        return bool((A.astype(str) == B.astype(str)).all())
    column_magnitudes = [np.asarray(abs(M).mean(axis=0)) for M in (A - B, B)]
    return bool((column_magnitudes[0] <= rtol * column_magnitudes[1] + 1e-12).all())
