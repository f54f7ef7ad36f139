"""`AuditReport`: the findings of `audit_data`, in order."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from .._audit.reports.base import HTMLReport
from .._utils.tables import import_optional_dependency
from .._utils.typing import Frame
from .effects import Effect, Status
from .evidence import Evidence
from .findings import Finding


@dataclass(frozen=True, eq=False)
class AuditEntry:
    """One row of the summary: a finding, or a check without one."""

    check: str
    effect: Effect
    notes: tuple[str, ...]
    finding: Finding | None = None
    evidence: Evidence | None = None

    def get_sort_key(self) -> tuple[float, int, int]:
        """Order by the change in loss; entries without one follow by status, then by size."""
        change = self.effect.change_if_removed
        size = 0 if self.finding is None else len(self.finding.rows)
        status_rank = get_args(Status).index(self.effect.status)
        return np.inf if np.isnan(change) else change, status_rank, -size


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport(HTMLReport):
    """The findings of `audit_data`, ranked by what they cost the model.

    It displays in a notebook, and `to_html` writes it to a file. Both show training rows.

    Attributes
    ----------
    label_issues, feature_issues, duplicates, slices : DataFrame or None
        The tables of `InfluenceExplainer.label_issues`, `find_feature_issues`, `find_duplicates`
        and `InfluenceExplainer.find_harmful_slices`. None if that check could not run.
    test_loss : float
        The model's mean loss on the compared test rows, or NaN if there are none.
    train_count, test_count : int
        The numbers of training rows and of compared test rows.
    fixed_steps : list of str
        The steps and settings that the refits hold fixed.
    notes : list of str
        What limits the comparison, such as test rows that are left out.
    entries : list
        The rows of `summary`, with the examples that are shown.

    See Also
    --------
    audit_data : Create this report.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from skinfluence import audit_data
    >>> X = np.random.default_rng(0).normal(size=(40, 2))
    >>> X[7] = X[3]
    >>> report = audit_data(Ridge(), X, X.sum(axis=1))
    >>> report.train_count
    40
    >>> report.duplicates[["position", "other_position"]].to_numpy().tolist()
    [[3, 7]]
    """

    template_name = "audit.html"

    label_issues: Frame | None
    feature_issues: Frame | None
    duplicates: Frame | None
    slices: Frame | None
    test_loss: float
    train_count: int
    test_count: int
    fixed_steps: list[str]
    notes: list[str]
    entries: list[AuditEntry] = field(repr=False)

    @property
    def title(self) -> str:
        """The heading of the report."""
        return "Audit of the training data"

    @property
    def summary(self) -> Frame:
        """One row per finding, most harmful first, and one for each check without a finding.

        Columns: ``check`` (the name of its table), ``finding``, ``size``, ``status``,
        ``change_if_removed`` (in the mean test loss, by an exact refit), ``change_low`` and
        ``change_high`` (its 95% interval), ``note``, and ``rows`` (the dropped positions).

        ``status`` is "harmful", "no harm shown" or "not measured" for a finding, and
        "nothing found", "inconclusive" or "not run" for a check without one. A slice whose harm
        is masked by suspect cells is "harmful after repair".
        """
        records = []
        for entry in self.entries:
            finding = entry.finding
            rows = np.zeros(0, np.intp) if finding is None else finding.rows.copy()
            records.append(
                {
                    "check": entry.check,
                    "finding": "" if finding is None else finding.description,
                    "size": len(rows),
                    **entry.effect._asdict(),
                    "note": " ".join(entry.notes),
                    "rows": rows,
                }
            )
        return import_optional_dependency("pandas").DataFrame(records)

    def __repr__(self) -> str:
        table = self.summary.drop(columns=["note", "rows"]).to_string(
            index=False, na_rep="", float_format="{:+.3g}".format
        )
        lines = [table, *self.notes]
        if self.test_count:
            lines.insert(1, f"The test loss is {self.test_loss:.4g}, on {self.test_count:,} rows.")
        checks_by_note: dict[str, dict[str, None]] = defaultdict(dict)
        for entry in self.entries:
            for note in entry.notes:
                checks_by_note[note][entry.check] = None
        lines += [f"{', '.join(checks)}: {note}" for note, checks in checks_by_note.items()]
        return "\n".join(lines)
