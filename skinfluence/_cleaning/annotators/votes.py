"""Parse a wide or long table of annotators' votes into one entry per vote."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._utils import tables
from ..._utils.typing import Array, Data, Frame, IndexArray
from . import item_alignment, vote_columns, wide_checks
from .vote_classes import encode_classes, factorize_labels

_LONG_COLUMNS = ("item", "annotator", "label")


class Votes(NamedTuple):
    """The m votes of A annotators on n items, sorted by (item, annotator)."""

    item_indices: IndexArray  # (m,)
    annotator_indices: IndexArray  # (m,)
    class_indices: IndexArray  # (m,)
    items: Any  # pandas Index, (n,), including items with no vote
    annotators: Any  # pandas Index, (A,), including annotators with no vote
    classes: Array  # (C,), sorted; int, bool, or object for strings


def parse_votes(votes: Data, X: Data = None) -> Votes:
    """Parse a long table (item, annotator, label) or a wide one (items by annotators).

    If `X` is given, the items are its rows, in its order. Input that is ambiguous raises
    ValueError.
    """
    table = _convert_to_table(votes)
    names = [*getattr(table, "columns", []), *vote_columns.get_level_names(table)]
    is_long = set(_LONG_COLUMNS) <= set(names)
    parsed = _parse_long_table(table, X) if is_long else _parse_wide_table(table, X)
    return _sort_and_deduplicate(parsed)


def _convert_to_table(votes: Data) -> Data:
    """Return a pandas frame, a polars frame or a 2-D array."""
    pandas = tables.import_optional_dependency("pandas")
    if sparse.issparse(votes):
        raise ValueError(
            "votes is a scipy sparse matrix, in which 0 may be a class or no vote. Pass a long "
            "table: with coo = votes.tocoo(), pandas.DataFrame({'item': coo.row, 'annotator': "
            "coo.col, 'label': coo.data})."
        )
    if isinstance(votes, pandas.Series) and {"item", "annotator"} <= set(votes.index.names):
        return votes.to_frame("label")
    if isinstance(votes, pandas.DataFrame) or hasattr(votes, "get_columns"):
        return votes
    if hasattr(votes, "collect_schema"):
        return votes.collect()
    array = votes if isinstance(votes, np.ndarray) else np.asarray(votes, dtype=object)
    if array.ndim != 2:
        raise ValueError(
            f"votes must be a 2-D table, got a {array.ndim}-D {type(votes).__name__}. Pass a "
            "DataFrame with the columns 'item', 'annotator' and 'label', or a table with one row "
            "per item and one column per annotator, in which every row has the same length and "
            "None marks no vote."
        )
    return np.asarray(array) if isinstance(array, np.matrix) else array


def _parse_long_table(table: Frame, X: Data) -> Votes:
    item_column, annotator_column, label_column = (
        vote_columns.get_named_column(table, name) for name in _LONG_COLUMNS
    )
    row_indices, labels = vote_columns.read_labels(label_column)
    label_codes, distinct_labels = factorize_labels(labels)
    item_codes, items = vote_columns.encode_identifiers(item_column, "item")
    annotator_codes, annotators = vote_columns.encode_identifiers(annotator_column, "annotator")
    annotator_indices = annotator_codes[row_indices]
    class_indices, classes = encode_classes(
        label_codes, distinct_labels, annotator_indices, annotators
    )
    item_positions, items = item_alignment.align_long_items(items, X)
    item_indices = item_positions[item_codes[row_indices]]
    return Votes(item_indices, annotator_indices, class_indices, items, annotators, classes)


def _parse_wide_table(table: Data, X: Data) -> Votes:
    pandas = tables.import_optional_dependency("pandas")
    row_count, column_count = table.shape
    names = getattr(table, "columns", range(column_count))
    annotators = (
        table.columns.copy() if isinstance(table, pandas.DataFrame) else pandas.Index(names)
    )
    wide_checks.check_column_names(annotators, vote_columns.get_level_names(table))

    row_indices, annotator_indices, labels = vote_columns.read_wide_labels(table)
    label_codes, distinct_labels = factorize_labels(labels)
    wide_checks.check_not_long(label_codes, table.shape)
    merged_codes = wide_checks.merge_spellings(label_codes, distinct_labels)
    wide_checks.check_columns_share_labels(
        row_indices, annotator_indices, merged_codes, annotators, row_count
    )
    class_indices, classes = encode_classes(
        label_codes, distinct_labels, annotator_indices, annotators
    )
    wide_checks.check_no_placeholder(classes)
    wide_checks.check_no_abstention_code(class_indices, classes, table.shape)

    item_positions, items = item_alignment.align_wide_items(table, X)
    item_indices = item_positions[row_indices]
    return Votes(item_indices, annotator_indices, class_indices, items, annotators, classes)


def _sort_and_deduplicate(votes: Votes) -> Votes:
    """Sort by (item, annotator) and keep one vote per pair, whose votes must be equal."""
    pair_keys = votes.item_indices.astype(np.int64) * len(votes.annotators)
    pair_keys += votes.annotator_indices
    _, first_indices, pair_indices = np.unique(pair_keys, return_index=True, return_inverse=True)
    class_indices = votes.class_indices[first_indices]
    conflicts = np.flatnonzero(votes.class_indices != class_indices[pair_indices])
    if len(conflicts):
        vote = conflicts[0]
        item = votes.items.tolist()[votes.item_indices[vote]]
        annotator = votes.annotators.tolist()[votes.annotator_indices[vote]]
        labels = votes.classes[[class_indices[pair_indices[vote]], votes.class_indices[vote]]]
        raise ValueError(
            f"Annotator {annotator!r} has different votes on item {item!r}: {labels.tolist()}. "
            "Keep one vote per item and annotator, for example with "
            'votes.drop_duplicates(["item", "annotator"], keep="last"), or in polars '
            'votes.unique(["item", "annotator"], keep="last").'
        )
    return votes._replace(
        item_indices=votes.item_indices[first_indices],
        annotator_indices=votes.annotator_indices[first_indices],
        class_indices=class_indices,
    )
