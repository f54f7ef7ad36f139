"""Add classes that occur in the reviewed labels but not in y, and reject likely typing errors."""

import re
from difflib import SequenceMatcher
from numbers import Real
from typing import Any

import numpy as np

from ..._sklearn.target_encoding import (
    EncodedTargets,
    TargetEncoding,
    build_classification_encoding,
)
from ..._utils.typing import Array

# Names shorter than this are codes, such as "A" and "B", of which any two are similar.
_MIN_WORD_LENGTH = 3
# Names at least this long count as misspelt at an edit distance of two, and others at one.
_LONG_WORD_LENGTH = 8
# Placeholders that reviewers type for a missing value, after `_normalize_class_name`.
_PLACEHOLDER_PATTERN = re.compile(
    r"[?/]*|unsure|notsure|don'?tknow|idk|skip(ped)?|tbd|n/?a|nan|null"
)


def add_reviewed_classes(
    encoding: TargetEncoding, labels: EncodedTargets, reviewed_labels: Array
) -> TargetEncoding:
    """Return `encoding` with the new classes among `reviewed_labels`, (m, columns), appended.

    Only a single column of classes is extended. A label that seems to be an existing class in
    another spelling or type raises a ``ValueError``.
    """
    if encoding.classes is None or len(encoding.classes) > 1 or reviewed_labels.shape[1] > 1:
        return encoding
    classes = encoding.classes[0].tolist()
    known_count = len(classes)
    known_classes = set(classes)
    for label in dict.fromkeys(reviewed_labels[:, 0].tolist()):
        if label not in known_classes:
            classes.append(_validate_new_class(label, classes))
    if len(classes) == known_count:
        return encoding
    dtype = object if encoding.classes[0].dtype == object else None
    return build_classification_encoding(labels.original_y, [np.array(classes, dtype)])


def _validate_new_class(label: Any, classes: list[Any]) -> Any:
    """Return `label` in the type of `classes`, or raise if it cannot be a new class."""
    example_class = classes[0]
    if isinstance(example_class, str) and isinstance(label, str):
        similar_class = _find_misspelled_class(label, classes)
        if is_placeholder(label):
            hint = "seems to be a placeholder"
        elif similar_class is not None:
            hint = f"may be a misspelling of {similar_class!r}"
        else:
            return label
        raise ValueError(
            f"reviewed contains the unseen label {label!r}, which {hint}. Correct it, or pass None "
            "if you are unsure. If it is a new class, assign it to that row in y or votes."
        )
    is_number = isinstance(example_class, Real) and not isinstance(example_class, bool)
    if is_number and isinstance(label, Real) and float(label).is_integer():
        return type(example_class)(label)
    raise ValueError(
        f"reviewed contains the unseen label {label!r}, whose type is incompatible with classes "
        f"such as {example_class!r}. Pass each label in the type of y, or None if you are unsure."
    )


def is_placeholder(label: str) -> bool:
    """Return True for a text that stands for a missing value, such as "?" or "N/A"."""
    return bool(_PLACEHOLDER_PATTERN.fullmatch(_normalize_class_name(label)))


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def _find_misspelled_class(label: str, classes: list[str]) -> str | None:
    """Return the class of which `label` seems to be another spelling, if there is one."""
    similar_classes = [name for name in classes if _is_misspelling(label, name)]
    # "grade_C" continues the series of "grade_A" and "grade_B".
    stems = {name[:-1] for name in (label, *similar_classes)}
    is_distinct = _normalize_class_name(label) not in map(_normalize_class_name, similar_classes)
    if len(similar_classes) > 1 and len(stems) == 1 and is_distinct and label[-1].isalnum():
        return None
    return next(iter(similar_classes), None)


def _is_misspelling(label: str, class_name: str) -> bool:
    """Return True if `label` appears to be another spelling of `class_name`.

    Differences in case and separators, an abbreviation, a repeated last letter and a small edit
    distance all count. Names that contain different numbers are always distinct.
    """
    normalized_label, normalized_class = (
        _normalize_class_name(label),
        _normalize_class_name(class_name),
    )
    # "type 1" and "type 2" are distinct, and so are "1" and "-1".
    if re.findall(r"(?:^-)?\d+", label) != re.findall(r"(?:^-)?\d+", class_name):
        return False
    is_abbreviation = (
        normalized_class.startswith(normalized_label)
        and class_name[len(label) : len(label) + 1].isalpha()
    )
    has_repeated_letter = (
        len(normalized_class) > 1 and normalized_label == normalized_class + normalized_class[-1]
    )
    if normalized_label == normalized_class or is_abbreviation or has_repeated_letter:
        return True
    min_length, max_length = sorted([len(normalized_label), len(normalized_class)])
    if min_length < _MIN_WORD_LENGTH:
        return False
    if max_length - min_length > 1 and (
        normalized_label.endswith(normalized_class) or normalized_class.endswith(normalized_label)
    ):
        # A prefix makes another word, such as "irrelevant".
        return False
    blocks = SequenceMatcher(
        None, normalized_label, normalized_class, autojunk=False
    ).get_matching_blocks()
    edit_distance = max_length - sum(block.size for block in blocks)
    return edit_distance <= (2 if min_length >= _LONG_WORD_LENGTH else 1)
