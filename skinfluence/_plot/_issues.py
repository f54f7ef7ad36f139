"""The Display of label issues."""

from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils import check_scalar

from .._explainer import InfluenceExplainer
from .._utils.typing import Array
from ._base import (
    HARMFUL_COLOR,
    NEUTRAL_COLOR,
    PLAIN_TEXT_KWARGS,
    BaseDisplay,
    build_view_for_plotting,
    format_truncated_label,
)


class LabelIssuesDisplay(BaseDisplay):
    """The rows of a table of issues, with the flagged ones marked.

    It shows leave-one-out loss against leverage if the table has those, as it does with
    ``influence=True``, and otherwise each row's score against its rank.

    Parameters
    ----------
    issues : DataFrame
        From ``label_issues``, ``find_label_issues`` or ``CleanedModel.issues_``, or any
        rows of such a table. Only ``score`` and ``is_issue`` are needed.
    n_named : int, default=5
        Number of highest-scoring rows to annotate, flagged or not.

    Attributes
    ----------
    scatter_, issues_scatter_ : PathCollection
        The rows without a flag, and those with one.
    texts_ : list of Annotation
    ax_, figure_ : Axes, Figure

    See Also
    --------
    InfluenceExplainer.label_issues : Rank the training rows by the probability of a wrong label.
    find_label_issues : Find wrong labels from out-of-fold predictions.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import pandas as pd
    >>> from skinfluence import LabelIssuesDisplay
    >>> issues = pd.DataFrame({"score": [0.9, 0.2, 0.1], "is_issue": [True, False, False]})
    >>> display = LabelIssuesDisplay(issues=issues).plot()
    >>> len(display.issues_scatter_.get_offsets())
    1
    >>> plt.close(display.figure_)
    """

    def __init__(self, *, issues: Any, n_named: int = 5) -> None:
        self.issues, self.n_named = issues, n_named

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        *,
        n_named: int = 5,
        reviewed: Any = None,
        noise: Literal["any", "random"] = "any",
        influence: bool = False,
        ax: Any = None,
    ) -> Self:
        """Plot the result of ``explainer.label_issues``.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        n_named : int, default=5
            Number of highest-scoring rows to annotate, flagged or not.
        reviewed : dict or Series, default=None
            Confirmed labels or targets of some rows.
        noise : {"any", "random"}, default="any"
            The kind of errors to expect.
        influence : bool, default=False
            Whether to compute and show leave-one-out loss against leverage, which takes longer.
        ax : matplotlib Axes, default=None

        Returns
        -------
        LabelIssuesDisplay

        See Also
        --------
        InfluenceExplainer.label_issues : Rank the training rows by the probability of a wrong
            label.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer, LabelIssuesDisplay
        >>> X, y = [[i] for i in range(20)], [*range(19), 500]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> display = LabelIssuesDisplay.from_explainer(explainer)
        >>> len(display.issues_scatter_.get_offsets())  # the number of flagged rows
        1
        >>> plt.close(display.figure_)
        """
        build_view_for_plotting(explainer)
        check_scalar(n_named, "n_named", Integral, min_val=0)
        issues = explainer.label_issues(reviewed, noise=noise, influence=influence)
        return cls(issues=issues, n_named=n_named).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        issues = self.issues
        if not {"score", "is_issue"} <= set(getattr(issues, "columns", ())):
            raise ValueError(
                "issues must be a table with the columns 'score' and 'is_issue', as "
                "returned by label_issues and find_label_issues."
            )
        # A table that was saved or merged may have other dtypes.
        scores = issues["score"].astype(float)
        if {"leverage", "loo_loss"} <= set(issues.columns) and issues["loo_loss"].notna().any():
            points = issues[["leverage", "loo_loss"]].to_numpy(float, na_value=np.nan)
            ax.set(xlabel="Leverage", ylabel="Leave-one-out loss")
        else:
            ranks = scores.rank(method="first", ascending=False)
            points = np.column_stack([ranks, scores])
            ax.set(xscale="log", xlabel="Rank", ylabel="Probability that the label is wrong")

        is_flagged = issues["is_issue"].to_numpy(bool, na_value=False)
        self.scatter_ = ax.scatter(
            *points[~is_flagged].T,
            label=f"not flagged ({np.sum(~is_flagged):,})",
            s=8,
            color=NEUTRAL_COLOR,
            alpha=0.4,
            linewidths=0,
        )
        self.issues_scatter_ = ax.scatter(
            *points[is_flagged].T,
            label=f"flagged ({is_flagged.sum():,})",
            s=22,
            color=HARMFUL_COLOR,
            marker="x",
        )
        # Extend the y range, so that the legend overlaps neither the points nor a title.
        bottom, top = ax.get_ylim()
        ax.set_ylim(bottom, top + 0.1 * (top - bottom))
        ax.legend(loc="upper left", ncols=2, frameon=False)
        top_indices = np.argsort(-scores.to_numpy(), kind="stable")[: self.n_named]
        self.texts_ = _annotate_points(ax, issues.index[top_indices], points[top_indices])


def _annotate_points(ax: Any, point_labels: Any, coordinates: Array) -> list[Any]:
    """Annotate the points at `coordinates`, (n, 2), with `point_labels`; return the Annotations.

    High-scoring points lie close together, so the labels are stacked in a right margin, in
    order of decreasing y. The x range is extended to make room for that margin.
    """
    texts = [format_truncated_label(name) for name in point_labels]
    margin = max(0.13, 0.04 + 0.012 * max(map(len, texts))) if texts else 0
    ax.margins(x=0.03)
    x_transform = ax.xaxis.get_transform()
    left, right = x_transform.transform(np.array(ax.get_xlim()))
    ax.set_xlim(
        x_transform.inverted().transform(np.array([left, left + (right - left) / (1 - margin)]))
    )
    style = {"fontsize": 8, "arrowprops": {"arrowstyle": "-", "color": NEUTRAL_COLOR, "lw": 0.5}}
    return [
        ax.annotate(
            texts[point_index],
            coordinates[point_index],
            (1.01 - margin, 0.87 - min(0.05, 0.85 / len(texts)) * rank),
            textcoords="axes fraction",
            **style,
            **PLAIN_TEXT_KWARGS,
        )
        for rank, point_index in enumerate(np.argsort(-coordinates[:, 1], kind="stable"))
    ]
