"""The example rows and the chart that a report shows for a finding."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._audit.cells.columns import convert_to_frame
from .._utils.indexing import get_pandas_index
from .._utils.row_display import format_plain_text, format_row_names, get_row_values
from .._utils.typing import Data, IndexArray
from . import charts
from .findings import CELL_KIND_NAMES, Finding
from .repair import read_numbers

# Limits on what a reader is shown.
_EXAMPLE_COUNT = 6
_MAX_COLUMN_COUNT = 30
_MAX_VALUE_LENGTH = 300
_MAX_LISTED_LINES = 2000


class AuditedData(NamedTuple):
    X: Data
    # One label per training row; a tuple if there are several outputs.
    labels: Any
    # The pandas index of the training rows, or None.
    index: Any
    X_test: Data
    is_classifier: bool

    def get_row_names(self, positions: IndexArray) -> list[str]:
        return format_row_names(self.index, positions)


@dataclass(frozen=True, eq=False)
class Evidence:
    """A table of examples. Its first `key_count` columns describe the fault, the rest the row."""

    header: list[Any]
    rows: list[list[str]]
    key_count: int
    chart: charts.Chart | None
    # The first lines of the full list, which has those `key_count` columns, and its length.
    listing: list[list[str]]
    listing_count: int


class _Listing(NamedTuple):
    """The full list of a finding, by column, and the lines of it that serve as examples."""

    columns: dict[str, Any]
    example_offsets: IndexArray
    # The values of each example's row.
    example_values: list[list[Any]]


def build_evidence(finding: Finding, data: AuditedData) -> Evidence:
    chart: charts.Chart | None = None
    if finding.kind == "cells":
        listing, chart = _list_cells(finding, data), _plot_cells(finding, data)
    elif finding.kind == "labels":
        listing, chart = _list_labels(finding, data), _plot_labels(finding, data)
    elif finding.kind == "slice":
        listing, chart = _list_slice(finding, data), _plot_slice(finding, data)
    else:
        listing = _list_pairs(finding, data)
    lines = list(zip(*listing.columns.values(), strict=True))
    column_names, value_rows = _select_shown_values(data.X, listing.example_values)
    examples = zip(listing.example_offsets, value_rows, strict=True)
    return Evidence(
        header=[*listing.columns, *column_names],
        rows=[_format_values([*lines[offset], *values]) for offset, values in examples],
        key_count=len(listing.columns),
        chart=chart,
        listing=list(map(_format_values, lines[:_MAX_LISTED_LINES])),
        listing_count=len(lines),
    )


def _format_values(values: Iterable[Any]) -> list[str]:
    return [format_plain_text(value, _MAX_VALUE_LENGTH) for value in values]


def _select_shown_values(X: Data, rows: list[list[Any]]) -> tuple[list[Any], list[list[Any]]]:
    """Return column names and values; of a sparse matrix, each row's nonzero entries."""
    if sparse.issparse(X):
        texts = [
            ", ".join(f"{index}: {value:.3g}" for index, value in enumerate(row) if value)
            for row in rows
        ]
        return ["Nonzero columns"], [[text] for text in texts]
    column_count = min(map(len, rows))
    default_names = ["Value"] if column_count == 1 else range(column_count)
    shown_count = min(column_count, _MAX_COLUMN_COUNT)
    names = list(getattr(X, "columns", default_names))[:shown_count]
    return names, [row[:shown_count] for row in rows]


def _list_training_rows(
    data: AuditedData, positions: IndexArray, offsets: IndexArray, **columns: Any
) -> _Listing:
    values = [get_row_values(data.X, position) for position in positions[offsets].tolist()]
    return _Listing({"Row": data.get_row_names(positions), **columns}, offsets, values)


def _list_cells(finding: Finding, data: AuditedData) -> _Listing:
    """List the most suspect cells first. The examples take each kind of fault in turn."""
    cells = finding.details
    rank_in_kind = cells.groupby("kind").cumcount().to_numpy()
    return _list_training_rows(
        data,
        cells["position"].to_numpy(),
        np.argsort(rank_in_kind, kind="stable")[:_EXAMPLE_COUNT],
        Column=cells["column"],
        Value=cells["value"],
        Expected=cells["expected"],
        Fault=cells["kind"].map(CELL_KIND_NAMES),
    )


def _list_labels(finding: Finding, data: AuditedData) -> _Listing:
    issues = finding.details
    return _list_training_rows(
        data,
        issues["position"].to_numpy(),
        np.arange(min(len(issues), _EXAMPLE_COUNT)),
        Label=issues["label"],
        Suggested=issues["alternative"],
    )


def _list_slice(finding: Finding, data: AuditedData) -> _Listing:
    offsets = charts.sample_evenly(np.arange(len(finding.rows)), _EXAMPLE_COUNT)
    labels = [data.labels[row] for row in finding.rows]
    return _list_training_rows(data, finding.rows, offsets, Label=labels)


def _list_pairs(finding: Finding, data: AuditedData) -> _Listing:
    """List each pair on two lines. The examples run from the closest pair to the most distant."""
    pairs = finding.details[["position", "other_position"]].to_numpy()
    is_test = (finding.details["other_split"] == "test").to_numpy()
    other_names, other_labels = np.full((2, len(pairs)), "", object)
    other_names[~is_test] = data.get_row_names(pairs[~is_test, 1])
    for offset in np.flatnonzero(~is_test):
        other_labels[offset] = data.labels[pairs[offset, 1]]
    # The other pairs are listed only to complete their clusters.
    is_example = np.ones(len(pairs), bool)
    X_other = data.X
    if finding.kind == "conflicts":
        is_example = finding.details["has_label_conflict"].to_numpy()
    elif finding.kind == "test_copies":
        is_example, X_other = is_test, _align_test_columns(data)
        test_names = format_row_names(get_pandas_index(X_other, None), pairs[is_test, 1])
        other_names[is_test] = [f"test row {name}" for name in test_names]
    columns = {
        "Pair": np.repeat(np.arange(1, len(pairs) + 1), 2),
        "Row": _interleave(data.get_row_names(pairs[:, 0]), other_names),
        "Label": _interleave([data.labels[row] for row in pairs[:, 0]], other_labels),
    }
    pair_offsets = charts.sample_evenly(np.flatnonzero(is_example), _EXAMPLE_COUNT // 2)
    values = [
        get_row_values(X, row)
        for pair in pairs[pair_offsets].tolist()
        for X, row in zip((data.X, X_other), pair, strict=True)
    ]
    return _Listing(columns, np.add.outer(2 * pair_offsets, [0, 1]).ravel(), values)


def _interleave(first: list[Any], second: Iterable[Any]) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _align_test_columns(data: AuditedData) -> Data:
    """Return the test rows, with their columns in the order of the training rows."""
    if hasattr(data.X_test, "columns") and list(data.X_test.columns) != list(data.X.columns):
        return data.X_test[list(data.X.columns)]
    return data.X_test


def _plot_cells(finding: Finding, data: AuditedData) -> charts.ScatterChart | None:
    """Plot a numeric column by row, which shows batches and codes."""
    cells = finding.details
    if cells["column"].nunique() != 1 or isinstance(cells["expected"].iloc[0], str):
        return None
    name, frame = cells["column"].iloc[0], convert_to_frame(data.X)
    column = frame.loc[:, [other == name for other in frame.columns]]
    if column.shape[1] != 1:
        return None
    values = read_numbers(column.iloc[:, 0])
    title = f"Column {format_plain_text(name, 80)}, by row"
    return charts.build_scatter_chart(title, values, finding.rows)


def _plot_targets(finding: Finding, data: AuditedData) -> charts.ScatterChart | None:
    if isinstance(data.labels[0], tuple):
        return None
    targets = np.asarray(data.labels, float)
    return charts.build_scatter_chart("The target, by row", targets, finding.rows)


def _plot_labels(finding: Finding, data: AuditedData) -> charts.Chart | None:
    if not data.is_classifier:
        return _plot_targets(finding, data)
    pairs = Counter(zip(finding.details["label"], finding.details["alternative"], strict=True))
    bars = [
        (f"{format_plain_text(label, 60)} → {format_plain_text(other, 60)}", count, f"{count:,}")
        for (label, other), count in pairs.most_common(_EXAMPLE_COUNT)
    ]
    return charts.BarChart("The most frequent changes, from label to suggestion", bars)


def _plot_slice(finding: Finding, data: AuditedData) -> charts.Chart | None:
    if not data.is_classifier:
        return _plot_targets(finding, data)
    inside = Counter(data.labels[row] for row in finding.rows)
    outside = Counter(data.labels) - inside
    bars = []
    for label, _ in inside.most_common(_EXAMPLE_COUNT // 2):
        for name, counts in (("these rows", inside), ("the others", outside)):
            share = counts[label] / counts.total()
            bars.append((f"{format_plain_text(label, 60)}, in {name}", share, f"{share:.0%}"))
    return charts.BarChart("The share of each label", bars)
