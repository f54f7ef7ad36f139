"""The public check of a table's cells."""

from typing import Any

import numpy as np
from scipy import special

from ..._utils.indexing import SORTED_TABLE_ATTR
from ..._utils.tables import import_optional_dependency
from ..._utils.typing import Frame
from .columns import convert_to_frame, read_columns
from .finding import Finding
from .numeric import find_numeric_issues
from .spelling import find_spelling_variants


def find_feature_issues(X: Any) -> Frame:
    """List the cells of a table that are probably wrong.

    Each numeric cell is compared with a prediction from the rest of its row, and each
    category with the other spellings in its column. The result is deterministic.

    Parameters
    ----------
    X : pandas or polars DataFrame, or array-like of shape (n_samples, n_features)
        The table before encoding and scaling, with at least 20 rows and at most 200 columns.
        Missing values, dates, free text and identifiers are skipped. It is not modified.

    Returns
    -------
    issues : pandas.DataFrame
        One row for each suspect cell, most suspect first, under the index of `X`:

        - ``position``: the row's position in `X`.
        - ``column``: the column's name, or its index in an array.
        - ``value``: the cell's value.
        - ``expected``: the repaired value, or else the prediction from the row.
        - ``kind``: "sentinel", "unit", "unit_batch", "swap", "inconsistent" or "spelling".
        - ``score``: from 0.5 to 1. It ranks the cells, and is not a calibrated probability.

    Raises
    ------
    TypeError
        If `X` is sparse.
    ValueError
        If `X` has too few rows, too many columns, or no column that can be checked.

    See Also
    --------
    find_label_issues : Find wrong labels.

    Examples
    --------
    >>> import numpy as np
    >>> from skinfluence import find_feature_issues
    >>> X = np.random.default_rng(0).normal([170, 70], [8, 9], size=(300, 2))
    >>> X[5, 0] /= 100
    >>> X[9, 1] = -999
    >>> find_feature_issues(X).sort_index()[["column", "kind"]]
      column      kind
    5      0      unit
    9      1  sentinel
    """
    frame = convert_to_frame(X)
    columns = read_columns(frame)
    findings = find_numeric_issues(columns)
    for column_index, column in columns.categorical.items():
        findings += find_spelling_variants(column, column_index)
    findings.sort(key=lambda item: (-item.log_odds, item.position, item.column_index))
    return build_issue_table(frame, findings)


def build_issue_table(frame: Frame, findings: list[Finding]) -> Frame:
    """Build the result, whose dtypes do not depend on what was found."""
    pandas = import_optional_dependency("pandas")
    positions = np.array([item.position for item in findings], dtype=np.intp)
    names, dtypes = list(frame.columns), list(frame.dtypes)
    cells = {
        index: frame.iloc[:, index].to_numpy(dtype=object)
        for index in {item.column_index for item in findings}
    }
    object_columns = {
        "column": [names[item.column_index] for item in findings],
        "value": [cells[item.column_index][item.position] for item in findings],
        "expected": [round_expected(item.expected, dtypes[item.column_index]) for item in findings],
        "kind": [item.kind for item in findings],
    }
    table = pandas.DataFrame({"position": positions})
    for name, entries in object_columns.items():
        table[name] = pandas.Series(entries, dtype=object)
    table["score"] = special.expit(np.array([item.log_odds for item in findings], dtype=float))
    table.attrs[SORTED_TABLE_ATTR] = True
    return table.set_axis(frame.index.take(positions))


def round_expected(expected: Any, dtype: Any) -> Any:
    """Round a number to an integer if `dtype` is one, or else to single precision's 6 digits."""
    if isinstance(expected, str):
        return expected
    return round(expected) if dtype.kind in "iu" else float(f"{expected:.6g}")
