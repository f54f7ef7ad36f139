"""The rule for any transformer without a specific rule, whose effect only refits can measure."""

from .base import TransformerRule


class FallbackRule(TransformerRule):
    """Assumes nothing, so the engine refits every row or covers it by a group test."""
