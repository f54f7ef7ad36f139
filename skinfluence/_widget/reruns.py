"""Find the widget that an earlier run of the current notebook cell made."""

from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

from .._utils.tables import import_optional_dependency


class _Registration(NamedTuple):
    execution_id: str
    widget: Any


# For each cell, its widgets by their order of creation.
_registrations: dict[str, dict[int, _Registration]] = defaultdict(dict)


def replace_cell_widget(widget: Any) -> Any:
    """Register `widget`, and return the one that it replaces, or None.

    The k-th widget of a run replaces the k-th of the same cell's earlier run. Outside a notebook's
    kernel, no widget replaces another.
    """
    shell = import_optional_dependency("IPython").get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else None
    if not request:
        return None
    # A front end that sends no cell id still sends the cell's code.
    cell = request["metadata"].get("cellId") or request["content"].get("code")
    execution_id = request["header"]["msg_id"]
    registrations = _registrations[cell]
    ordinal = next(
        k
        for k in count()
        if k not in registrations or registrations[k].execution_id != execution_id
    )
    previous = registrations.get(ordinal)
    registrations[ordinal] = _Registration(execution_id, widget)
    return None if previous is None else previous.widget
