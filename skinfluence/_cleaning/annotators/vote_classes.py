"""Convert the labels of votes to sorted classes of one type."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..._utils import tables
from ..._utils.typing import Array, IndexArray

NO_VOTES_MESSAGE = "votes contains no votes: it is empty, or every label is missing."
MULTI_LABEL_MESSAGE = (
    "votes has cells that hold several labels, such as lists or sets. Each vote must be one "
    "class. For multi-label data, aggregate each label separately, with True or False as votes."
)
ABSTENTION_MESSAGE = (
    "The label -1 in votes looks like Snorkel's code for abstention. If -1 means no vote, pass "
    "numpy.where(votes == -1, numpy.nan, votes), or votes.mask(votes == -1) in pandas, or drop "
    "those rows of a long table. If -1 is a class, pass the labels as strings."
)
# Heuristic: -1 means no vote if it is most of the labels, and more than this fraction of the
# annotators use only one other label.
_MAX_ONE_CLASS_FRACTION = 0.7
_MIN_ABSTENTION_COUNT = 30
_MISSING_VALUE_STRINGS = frozenset({"", "nan", "NaN", "None", "<NA>"})
# Heuristic: case can be meaningful in labels up to this length, as in "Co" and "CO".
_MAX_CASE_SENSITIVE_LENGTH = 2


def factorize_labels(labels: Array) -> tuple[IndexArray, Array]:
    """Return the code of each label and the distinct labels, in order of appearance."""
    if not len(labels):
        raise ValueError(NO_VOTES_MESSAGE)
    try:
        return tables.import_optional_dependency("pandas").factorize(labels)
    except TypeError as error:
        raise ValueError(MULTI_LABEL_MESSAGE) from error


def encode_classes(
    label_codes: IndexArray, distinct_labels: Array, annotator_indices: IndexArray, annotators: Any
) -> tuple[IndexArray, Array]:
    """Validate the output of `factorize_labels`; return the class indices and the classes."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in distinct_labels]

    def describe_label(code: int) -> str:
        annotator_index = annotator_indices[np.argmax(label_codes == code)]
        return f"{labels[code]!r} (annotator {annotators.tolist()[annotator_index]!r})"

    for code, label in enumerate(labels):
        if problem := _find_label_problem(label):
            raise ValueError(f"votes has the label {describe_label(code)}, {problem}")

    is_string = np.array([isinstance(label, str) for label in labels])
    if is_string.all():
        _check_spelling(labels)
        values = np.array(labels, dtype=object)
    elif is_string.any():
        raise ValueError(
            f"votes has labels of mixed types: {describe_label(int(is_string.argmin()))} and "
            f"{describe_label(int(is_string.argmax()))}. Convert the labels to one type, mark no "
            "vote with None, and drop any column that is not an annotator."
        )
    elif all(isinstance(label, bool) for label in labels):
        values = np.array(labels)
    else:
        values = np.array(list(map(int, labels)))
    classes, class_indices = np.unique(values, return_inverse=True)
    class_indices = class_indices[label_codes]
    if len(classes) > 2 and classes[0] == -1:
        _check_not_one_class_rules(class_indices, annotator_indices)
    return class_indices, classes


def _check_not_one_class_rules(class_indices: IndexArray, annotator_indices: IndexArray) -> None:
    """Raise ValueError if class 0, the label -1, is how one-class rules seem to abstain."""
    is_other = class_indices > 0
    if np.count_nonzero(~is_other) < max(_MIN_ABSTENTION_COUNT, len(class_indices) / 2):
        return
    class_count = class_indices.max() + 1
    pair_ids = np.unique((annotator_indices * class_count + class_indices)[is_other])
    other_label_counts = np.unique(pair_ids // class_count, return_counts=True)[1]
    if np.mean(other_label_counts == 1) > _MAX_ONE_CLASS_FRACTION:
        raise ValueError(ABSTENTION_MESSAGE)


def _find_label_problem(label: Any) -> str | None:
    """Return why `label` is not a class, as the end of an error message."""
    if isinstance(label, str):
        if label.strip() not in _MISSING_VALUE_STRINGS:
            return None
        return (
            "which looks like a missing value that was converted to a string, as by astype(str). "
            "Replace it with None if it means no vote, or rename it if it is a class."
        )
    if isinstance(label, Integral):
        return None
    if isinstance(label, Real):
        if float(label).is_integer():
            return None
        return (
            "which is not a finite integer. Votes are classes, not scores or probabilities: "
            "round or bin the values, or convert them to strings if each one is a class."
        )
    if isinstance(label, Collection) and not isinstance(label, bytes):
        return f"which is not a single class: {MULTI_LABEL_MESSAGE}"
    return (
        f"of type {type(label).__name__}. Convert the labels to strings, integers or booleans, "
        "and drop any column that is not an annotator."
    )


def _check_spelling(labels: list[str]) -> None:
    """Raise ValueError if two labels differ only by surrounding whitespace or by case."""
    spellings: dict[str, str] = {}
    for label in labels:
        key = label.strip()
        if len(key) > _MAX_CASE_SENSITIVE_LENGTH:
            key = key.casefold()
        first_spelling = spellings.setdefault(key, label)
        if first_spelling != label:
            raise ValueError(
                f"The labels {first_spelling!r} and {label!r} in votes differ only by case or "
                "surrounding whitespace. Normalize them, for example with "
                ".str.strip().str.lower(), or rename one if they are different classes."
            )
