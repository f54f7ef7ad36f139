"""Conditions on one column, their conjunctions, and their printed form."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from ..._utils.typing import Array
from .columns import Column, ColumnSource

Operator = Literal["==", "!=", ">", "<=", "contains", "is missing"]


@dataclass(frozen=True)
class Condition:
    """A test of one column. Equal conditions print the same text and select the same rows."""

    name: str
    source: ColumnSource
    operator: Operator
    value: Any = None
    # A threshold is evaluated on its column. Any other condition is one indicator of the index.
    column: Column | None = field(default=None, compare=False)
    indicator_index: int = field(default=-1, compare=False)

    def format_text(self) -> str:
        if self.operator == "is missing":
            return f"{self.name} is missing"
        if self.column is not None and self.column.kind == "date":
            # Comparing with the next midnight holds for any time of day.
            next_day = np.datetime64(int(np.floor(self.value)) + 1, "D")
            return f'{self.name} {">=" if self.operator == ">" else "<"} "{next_day}"'
        return f"{self.name} {self.operator} {_format_value(self.value)}".lstrip()

    def compare_with_threshold(self) -> Array:
        """Return the mask of a threshold condition, (N,). A missing value never matches."""
        assert self.column is not None
        if self.operator == ">":
            return self.column.values > self.value
        return self.column.values <= self.value


Conjunction: TypeAlias = tuple[Condition, ...]


def format_conjunction(conjunction: Conjunction) -> str:
    """Join the conditions by "and", with those on the label last."""
    ordered = sorted(conjunction, key=lambda term: (term.source == "label", term.format_text()))
    return " and ".join(term.format_text() for term in ordered)


def remove_label_conditions(conjunction: Conjunction) -> Conjunction:
    return tuple(term for term in conjunction if term.source != "label")


def select_round_threshold(lower: float, upper: float) -> float:
    """Return a number with few digits strictly between `lower` and `upper`, or else `lower`."""
    if lower < 0 < upper:
        return 0.0
    midpoint = lower / 2 + upper / 2
    # The margin keeps the threshold apart from both values after a conversion to float32.
    margin = (upper / 2 - lower / 2) / 50
    for digit_count in range(1, 18):
        threshold = float(f"{midpoint:.{digit_count}g}")
        if lower + margin < threshold < upper - margin:
            return threshold
    return float(lower)


def _format_value(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    if isinstance(value, int | float):
        return repr(value)
    return json.dumps(str(value), ensure_ascii=False)
