"""Group the tables of the four checks into findings: sets of training rows with one cause."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .._utils.row_display import format_plain_text
from .._utils.typing import Frame, IndexArray

FindingKind = Literal["labels", "cells", "repeats", "conflicts", "test_copies", "slice"]

# Each finding costs a refit, so the columns with fewer suspect cells form one finding.
_MAX_COLUMN_FINDINGS = 8
CELL_KIND_NAMES = {
    "sentinel": "missing-value code",
    "unit": "wrong unit",
    "unit_batch": "batch in another unit",
    "swap": "swapped with another column",
    "inconsistent": "implausible for its row",
    "spelling": "spelling variant",
}


@dataclass(frozen=True, eq=False)
class Finding:
    kind: FindingKind
    description: str
    # The sorted positions of the training rows whose removal is measured.
    rows: IndexArray
    # The part of the check's table that describes those rows.
    details: Frame

    @property
    def is_about_copies(self) -> bool:
        return self.kind in ("repeats", "conflicts", "test_copies")


def list_label_findings(label_issues: Frame) -> list[Finding]:
    flagged = label_issues[label_issues["is_issue"].to_numpy()]
    if flagged.empty:
        return []
    return [Finding("labels", "Suspect labels", np.unique(flagged["position"]), flagged)]


def list_cell_findings(cell_issues: Frame) -> list[Finding]:
    """Return one finding per column, since faults in one column mask each other's effect."""
    column_ids, column_names = cell_issues["column"].factorize(use_na_sentinel=False)
    ranked_ids = np.argsort(-np.bincount(column_ids), kind="stable")
    id_sets = np.split(ranked_ids, range(1, min(len(ranked_ids), _MAX_COLUMN_FINDINGS)))
    findings = []
    for ids in filter(len, id_sets):
        cells = cell_issues[np.isin(column_ids, ids)]
        location = f"{len(ids)} other columns"
        if len(ids) == 1:
            location = f"column {format_plain_text(column_names[ids[0]], 80)}"
        kinds = ", ".join(CELL_KIND_NAMES[kind] for kind in cells["kind"].value_counts().index)
        description = f"Suspect cells in {location} ({kinds})"
        findings.append(Finding("cells", description, np.unique(cells["position"]), cells))
    return findings


def list_duplicate_findings(pairs: Frame, train_count: int) -> list[Finding]:
    """Return the redundant copies, the clusters with several labels, and copies of test rows."""
    positions, others = pairs["position"].to_numpy(), pairs["other_position"].to_numpy()
    is_test = (pairs["other_split"] == "test").to_numpy()
    edges = (np.ones(np.sum(~is_test)), (positions[~is_test], others[~is_test]))
    cluster_ids = connected_components(
        sparse.coo_matrix(edges, shape=(train_count, train_count)), directed=False
    )[1]

    def get_cluster_rows(is_selected_pair: np.ndarray) -> IndexArray:
        return np.flatnonzero(np.isin(cluster_ids, cluster_ids[positions[is_selected_pair]]))

    has_conflict = pairs["has_label_conflict"].to_numpy()
    conflict_rows = get_cluster_rows(has_conflict)
    leaked_rows = get_cluster_rows(is_test)
    is_in_conflict = ~is_test & np.isin(positions, conflict_rows)
    is_repeat = ~is_test & ~is_in_conflict
    findings = [
        Finding(
            "repeats", "Copies of earlier rows", np.unique(others[is_repeat]), pairs[is_repeat]
        ),
        Finding("conflicts", "Copies with different labels", conflict_rows, pairs[is_in_conflict]),
        Finding(
            "test_copies",
            "Copies of test rows",
            leaked_rows,
            pairs[np.isin(positions, leaked_rows)],
        ),
    ]
    return [finding for finding in findings if len(finding.rows)]


def list_slice_findings(slices: Frame) -> list[Finding]:
    return [
        Finding("slice", f"Slice: {condition}", np.asarray(rows), slices.iloc[[index]])
        for index, (condition, rows) in enumerate(slices[["condition", "rows"]].to_numpy())
    ]
