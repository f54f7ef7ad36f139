"""What the front end shows for a review, and how its messages are read.

A message has an ``action`` ("label", "skip" or "undo"), and the ``step`` and ``position`` of the
screen on which it was made. A label also has ``values``, one for each column of y: None to keep the
given value, an integer for that index among the column's classes, or text that was typed.
"""

import math
from typing import Any

import numpy as np

from .._utils.row_display import format_plain_text, format_row_names
from .rendering import render_row_html, to_escaped_html
from .review_log import RowLabel
from .row_reader import RowReader
from .session import ReviewSession

# With up to this many classes, each has a fixed button and a digit key.
_DIGIT_KEYS = "1234567890"
_SUGGESTION_COUNT = 3


def describe_columns(session: ReviewSession) -> list[dict[str, Any]]:
    return [
        {"name": name, "classes": None if classes is None else list(map(_format_class, classes))}
        for name, classes in zip(_get_column_names(session), session.get_classes(), strict=True)
    ]


def describe_row(session: ReviewSession, row_reader: RowReader) -> dict[str, Any]:
    """Return the part of the screen that depends on the current row."""
    row_index = session.current_row_index
    if row_index is None:
        return {"questionHtml": "Every row has been seen.", "rowHtml": "", "choices": []}
    given_label = session.get_given_label(row_index)
    (row_name,) = format_row_names(session.index, np.array([row_index]))
    question = (
        f"Row <b>{to_escaped_html(row_name)}</b> is labelled "
        f"<b>{to_escaped_html(_format_label(session, given_label))}</b>"
    )
    if session.detector.encoding.classes is None:
        prediction = _format_label(session, session.get_suggested_label(row_index))
        question += f", and predicted {to_escaped_html(prediction)}"
    percentage = _format_percentage(session.compute_error_probability(row_index))
    return {
        "questionHtml": f"{question} · {percentage} likely to be wrong",
        "rowHtml": render_row_html(row_reader, row_index),
        "choices": _list_choices(session, row_index),
    }


def parse_label(session: ReviewSession, values: list[int | str | None]) -> RowLabel:
    """Convert a message's `values` to the current row's label; raise ValueError if invalid."""
    assert session.current_row_index is not None
    given_label = session.get_given_label(session.current_row_index)
    return tuple(map(_parse_value, values, given_label, session.get_classes()))


def _parse_value(value: int | str | None, given_value: Any, classes: list[Any] | None) -> Any:
    if value is None:
        return given_value
    if classes is None:
        return _parse_finite_float(str(value))
    if isinstance(value, int):
        return classes[value]
    classes_by_name = {_format_class(label): label for label in classes}
    if value in classes_by_name:
        return classes_by_name[value]
    if isinstance(given_value, str):
        return value
    if type(given_value) not in (int, float) or not value.removeprefix("-").isdecimal():
        raise ValueError(f"{value!r} is not a class of y, and cannot be one of its type.")
    return type(given_value)(value)


def _parse_finite_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(
            f"{text!r} is not a number. Enter a finite value such as 1234.5, without commas."
        )
    return number


def _list_choices(session: ReviewSession, row_index: int) -> list[dict[str, Any]]:
    """List the buttons: every class in a fixed order if there are few, or else the likeliest."""
    given_label = session.get_given_label(row_index)
    column_classes = session.get_classes()
    alternatives = session.rank_alternative_labels(row_index, _SUGGESTION_COUNT)
    labels, keys = [given_label, *alternatives], [""] * (1 + len(alternatives))
    if len(column_classes) == 1 and (classes := column_classes[0]) is not None:
        names = list(map(_format_class, classes))
        if len(classes) <= len(_DIGIT_KEYS):
            labels = [(label,) for label in classes]
        keys = _assign_keys(names, len(labels))
    return [
        {
            "verb": "Keep" if label == given_label else "Change to",
            "text": _format_label(session, label),
            "key": key,
            "isSuggested": label in alternatives[:1],
            "values": [
                None if classes is None else classes.index(value)
                for value, classes in zip(label, column_classes, strict=True)
            ],
        }
        for label, key in zip(labels, keys, strict=False)
    ]


def _assign_keys(class_names: list[str], button_count: int) -> list[str]:
    """Return each button's digit key, or "" if it has none."""
    if set(class_names) <= set(_DIGIT_KEYS):
        return class_names
    # Typing a class such as 17 must search for it, and not select the first button.
    if any(name[:1].isdigit() for name in class_names):
        return [""] * button_count
    # With many classes, the first button keeps the given label, and has Enter.
    return list(_DIGIT_KEYS) if button_count == len(class_names) else ["", *_DIGIT_KEYS]


def _get_column_names(session: ReviewSession) -> list[str]:
    names = session.target_column_names
    if names is None:
        return [f"y[{index}]" for index in range(len(session.get_classes()))]
    return list(map(format_plain_text, names))


def _format_class(label: Any) -> str:
    """Format a class. A float code keeps all its digits, so that two classes never look alike."""
    return format_plain_text(str(label).removesuffix(".0") if isinstance(label, float) else label)


def _format_label(session: ReviewSession, label: RowLabel) -> str:
    is_numeric = session.detector.encoding.classes is None
    texts = list(map(format_plain_text if is_numeric else _format_class, label))
    if len(texts) == 1:
        return texts[0]
    return ", ".join(map("{} = {}".format, _get_column_names(session), texts))


def _format_percentage(probability: float) -> str:
    """Format `probability` as a percentage that is never rounded to 0% or 100%."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"
