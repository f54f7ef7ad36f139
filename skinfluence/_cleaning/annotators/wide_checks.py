"""Heuristics that detect tables that would be misread as one column per annotator.

None of them applies to a long table, which is therefore the remedy for a false positive. Arrays
with one entry per vote are in column-major order.
"""

import re
from typing import Any

import numpy as np

from ..._utils.typing import Array, IndexArray
from ..review.new_classes import is_placeholder
from .vote_classes import ABSTENTION_MESSAGE, factorize_labels

_ITEM_NAMES = frozenset({"item", "task", "id", "index", "unnamed: 0"})
_ANNOTATOR_NAMES = frozenset({"annotator", "worker", "rater", "coder", "labeler", "labeller"})
_LABEL_NAMES = frozenset({"label", "class", "vote", "answer", "rating", "annotation"})

# Heuristic sizes, below which valid votes show the same pattern by chance.
_MIN_LONG_ROW_COUNT = 12
_MIN_EXCLUSIVE_COUNT = 5
_MIN_COMPARED_COUNT = 30
_MIN_KEY_ROW_COUNT = 20
_MIN_ABSTENTION_ROW_COUNT = 20
# Heuristic bound on the votes of an identifier column that equal another vote on the same item.
_CHANCE_AGREEMENT_COUNT = 3
_CHANCE_AGREEMENT_RATE = 0.05

_LONG_FORM_REMEDY = (
    "A long table, with one row per vote, must be a DataFrame with the columns 'item', "
    "'annotator' and 'label'."
)
_ID_COLUMN_REMEDY = "Make that column the index if it identifies the items, and otherwise drop it."


def check_column_names(columns: Any, level_names: list[Any]) -> None:
    """Raise ValueError unless the names of the columns can be those of distinct annotators."""
    if columns.has_duplicates:
        raise ValueError(
            f"votes has several columns named {columns[columns.duplicated()].tolist()[0]!r}. A "
            "wide table has one column per annotator: merge or rename these columns."
        )
    column_names = {_normalize_name(name): name for name in columns}
    index_names = set(map(_normalize_name, level_names))
    names = index_names | set(column_names)
    if index_names & _ANNOTATOR_NAMES and _normalize_name(columns.name) in _ITEM_NAMES:
        raise ValueError("votes has one row per annotator and one column per item. Pass votes.T.")
    if names & _ANNOTATOR_NAMES and names & (_ITEM_NAMES | _LABEL_NAMES):
        raise ValueError(
            f"votes looks like a long table, but its columns are {columns[:10].tolist()}. "
            f"{_LONG_FORM_REMEDY} Rename them with votes.rename(columns=...)."
        )
    if item_names := sorted(_ITEM_NAMES.intersection(column_names)):
        raise ValueError(
            f"The column {column_names[item_names[0]]!r} of votes is named like an identifier, "
            f"not an annotator. {_ID_COLUMN_REMEDY} {_LONG_FORM_REMEDY}"
        )


def _normalize_name(name: Any) -> str:
    """Map names such as "WorkerId" and "worker_id" to "worker"."""
    return re.sub(r"(?<=.)[_ ]?id$", "", str(name).strip().casefold())


def check_not_long(label_codes: IndexArray, shape: tuple[int, int]) -> None:
    """Raise ValueError for three full columns, of which the first two form a composite key."""
    row_count, column_count = shape
    if column_count != 3 or len(label_codes) != 3 * row_count or row_count < _MIN_LONG_ROW_COUNT:
        return
    columns = label_codes.reshape(3, row_count)
    *key_value_counts, class_count = (len(np.unique(column)) for column in columns)
    if not class_count < max(key_value_counts) <= row_count / 2:
        return
    pair_keys = _combine_codes(columns[0], columns[1])
    if len(np.unique(pair_keys)) == row_count:
        raise ValueError(
            "votes looks like a long table: each pair of values in its first two columns occurs "
            f"once. {_LONG_FORM_REMEDY} Name its columns so, or, if they are three annotators, "
            "convert the votes to that form."
        )


def merge_spellings(label_codes: IndexArray, distinct_labels: Array) -> IndexArray:
    """Give one code to labels such as 1, 1.0 and "1", or "cat" and "Cat ".

    A column that spells the classes differently is then reported as such, not as metadata.
    """
    texts = [str(label).strip().casefold().removesuffix(".0") for label in distinct_labels]
    text_codes, _ = factorize_labels(np.array(texts, dtype=object))
    return text_codes[label_codes]


def check_columns_share_labels(
    row_indices: IndexArray,
    column_indices: IndexArray,
    label_codes: IndexArray,
    columns: Any,
    row_count: int,
) -> None:
    """Raise ValueError for a column of identifiers, texts or other metadata.

    A label is exclusive if one column uses it. A column is refused if it has more exclusive
    labels than the table has shared ones and almost never agrees with another column, or if it
    is full and has several labels, all exclusive.
    """

    def count_per_column(indices: IndexArray) -> IndexArray:
        return np.bincount(indices, minlength=len(columns))

    _, first_votes = np.unique(_combine_codes(column_indices, label_codes), return_index=True)
    columns_per_label = np.bincount(label_codes[first_votes])
    exclusive_votes = first_votes[columns_per_label[label_codes[first_votes]] == 1]
    distinct_counts = count_per_column(column_indices[first_votes])
    exclusive_counts = count_per_column(column_indices[exclusive_votes])
    vote_counts = count_per_column(column_indices)
    _check_no_key_column(distinct_counts, vote_counts, columns, row_count)
    if exclusive_counts.max() < 2:
        return

    is_compared = _mark_repeated(row_indices)
    is_agreeing = _mark_repeated(_combine_codes(row_indices, label_codes))
    compared_counts = count_per_column(column_indices[is_compared])
    agreeing_counts = count_per_column(column_indices[is_agreeing])
    shared_count = int(np.count_nonzero(columns_per_label > 1))

    is_identifier = exclusive_counts >= max(_MIN_EXCLUSIVE_COUNT, shared_count + 1)
    # In a small table of many classes, every column is mostly exclusive.
    is_identifier &= (compared_counts >= _MIN_COMPARED_COUNT) | (
        distinct_counts >= 2 * distinct_counts[distinct_counts > 0].min()
    )
    is_identifier &= (
        agreeing_counts <= _CHANCE_AGREEMENT_COUNT + _CHANCE_AGREEMENT_RATE * compared_counts
    )
    is_metadata = (exclusive_counts == distinct_counts) & (distinct_counts > 1)
    is_metadata &= vote_counts == row_count
    is_refused = (is_identifier | is_metadata) & (compared_counts >= _MIN_EXCLUSIVE_COUNT)
    if is_refused.any():
        column = np.argmax(np.where(is_refused, exclusive_counts, 0))
        raise ValueError(
            f"The column {columns.tolist()[column]!r} of votes looks like an identifier, a text "
            f"or a timestamp, not an annotator: {exclusive_counts[column]} of its "
            f"{distinct_counts[column]} distinct values occur in no other column. "
            f"{_ID_COLUMN_REMEDY} If it is an annotator, pass a long table. {_LONG_FORM_REMEDY}"
        )


def _check_no_key_column(
    distinct_counts: IndexArray, vote_counts: IndexArray, columns: Any, row_count: int
) -> None:
    """Refuse a column that is unique in every row, if another column repeats its labels.

    This detects two copies of an identifier, which share their values with each other.
    """
    is_key = distinct_counts == row_count
    has_repeats = (vote_counts >= _MIN_KEY_ROW_COUNT) & (vote_counts >= 3 * distinct_counts)
    if is_key.any() and has_repeats.any():
        raise ValueError(
            f"The columns {columns[is_key].tolist()} of votes look like identifiers, texts or "
            "timestamps, not annotators: they have a different value in every row. Drop them or "
            f"make them the index. If they are annotators, pass a long table. {_LONG_FORM_REMEDY}"
        )


def _combine_codes(first: IndexArray, second: IndexArray) -> Array:
    """Return one integer key for each pair of non-negative codes."""
    return first.astype(np.int64) * (int(second.max()) + 1) + second


def _mark_repeated(keys: Array) -> Array:
    _, key_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[key_indices] > 1


def check_no_placeholder(classes: Array) -> None:
    """Raise ValueError for a label such as "-" or "N/A", which spreadsheets use for no vote."""
    labels = [label for label in classes.tolist() if isinstance(label, str)]
    if "+" in labels:
        return
    if placeholders := list(filter(is_placeholder, labels)):
        raise ValueError(
            f"votes has the label {placeholders[0]!r}, which looks like a placeholder. If it means "
            "no vote, replace it with None, or list it in na_values when you read the file. If it "
            f"is a class, rename it or pass a long table. {_LONG_FORM_REMEDY}"
        )


def check_no_abstention_code(
    class_indices: IndexArray, classes: Array, shape: tuple[int, int]
) -> None:
    """Raise ValueError if -1 appears to mean no vote in a table with no missing value."""
    row_count, column_count = shape
    if len(class_indices) < row_count * column_count or classes[0] != -1:
        return
    is_abstention = classes[-1] > 1
    if classes.tolist() == [-1, 0, 1] and row_count >= _MIN_ABSTENTION_ROW_COUNT:
        is_abstention = _is_binary_with_abstention(class_indices.reshape(column_count, row_count))
    if is_abstention:
        raise ValueError(ABSTENTION_MESSAGE)


def _is_binary_with_abstention(class_indices: IndexArray) -> bool:
    """Tell abstention from sentiment, given indices into (-1, 0, 1) of shape (A, n).

    Labelling functions typically emit one class each, or agree on the class much more than on
    when to abstain. Annotators of sentiment agree on -1 as they do on 0 and 1.
    """
    column_count, row_count = class_indices.shape
    uses_zero = (class_indices == 1).any(axis=1)
    uses_one = (class_indices == 2).any(axis=1)
    one_class_counts = [np.sum(uses_zero & ~uses_one), np.sum(uses_one & ~uses_zero)]
    if min(one_class_counts) > 0 and sum(one_class_counts) >= column_count / 2:
        return True
    negative_counts, zero_counts, one_counts = (
        np.sum(class_indices == index, axis=0) for index in range(3)
    )
    abstention_kappa = _compute_kappa(negative_counts, zero_counts + one_counts)
    class_kappa = _compute_kappa(zero_counts, one_counts)
    # Heuristic margin: about two standard errors of kappa, which fall with both n and A.
    margin = 2.5 / np.sqrt(row_count * max(column_count - 1, 1))
    return abstention_kappa < class_kappa / 2 - margin


def _compute_kappa(first_counts: Array, second_counts: Array) -> float:
    """Compute 1 - observed / expected disagreement, over the pairs of votes on the same item.

    The arguments, (n,), count each item's votes for two outcomes. The result is NaN if no
    disagreement is expected.
    """
    other_vote_counts = first_counts + second_counts - 1
    first_total = float(first_counts @ other_vote_counts)
    second_total = float(second_counts @ other_vote_counts)
    if not first_total or not second_total:
        return np.nan
    expected = first_total * second_total / (first_total + second_total)
    return 1 - float(first_counts @ second_counts) / expected
