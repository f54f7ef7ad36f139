"""The Display of LiSSA's error."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from .._explainer import InfluenceExplainer
from .._utils.typing import Array, Data
from ..solvers import LiSSA
from ._base import HELPFUL_COLOR, NEUTRAL_COLOR, BaseDisplay, build_view_for_plotting


class LiSSAErrorDisplay(BaseDisplay):
    """LiSSA's error against high-precision CG, by depth.

    Parameters
    ----------
    depths, errors : ndarray of shape (n_depths,)
    tol : float

    Attributes
    ----------
    line_, tol_line_ : Line2D
    ax_, figure_ : Axes, Figure

    See Also
    --------
    LiSSA : A stochastic iterative solver.
    InfluenceExplainer.check : Measure the solver's error.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from skinfluence import LiSSAErrorDisplay
    >>> depths, errors = np.array([10, 100]), np.array([0.2, 0.005])
    >>> display = LiSSAErrorDisplay(depths=depths, errors=errors, tol=0.01).plot()
    >>> display.line_.get_xdata().tolist()
    [10, 100]
    >>> plt.close(display.figure_)
    """

    def __init__(self, *, depths: Array, errors: Array, tol: float) -> None:
        self.depths, self.errors, self.tol = depths, errors, tol

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        y: Data,
        *,
        depths: Sequence[int] = (3, 10, 30, 100, 300, 1000),
        ax: Any = None,
    ) -> Self:
        """Run the explainer's LiSSA at several depths, and plot its relative error.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer whose solver is LiSSA.
        X, y : array-like
            Test rows and their labels.
        depths : sequence of int, default=(3, 10, 30, 100, 300, 1000)
        ax : matplotlib Axes, default=None

        Returns
        -------
        LiSSAErrorDisplay

        See Also
        --------
        InfluenceExplainer.check : Measure the solver's error.
        fidelity_score : Score a solver's accuracy in a grid search.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer, LiSSAErrorDisplay
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression(), solver="lissa", random_state=0)
        >>> explainer = explainer.fit(X, y)
        >>> display = LiSSAErrorDisplay.from_explainer(explainer, [[5]], [5], depths=[3, 30])
        >>> display.errors.shape
        (2,)
        >>> plt.close(display.figure_)
        """
        view = build_view_for_plotting(explainer)
        lissa = explainer.solver_
        if lissa is None:
            raise ValueError(
                "An explainer with method='refit' has no solver. Fit a linear model's explainer "
                "with solver='lissa'."
            )
        if not isinstance(lissa, LiSSA):
            raise ValueError(
                f"The explainer's solver is {type(lissa).__name__}, which has no depth. "
                "Fit it with solver='lissa'."
            )
        errors = view.compute_lissa_errors_by_depth(X, y, depths)
        return cls(depths=np.array(depths), errors=errors, tol=lissa.tol).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        (self.line_,) = ax.loglog(
            self.depths, self.errors, "o-", color=HELPFUL_COLOR, label="LiSSA"
        )
        self.tol_line_ = ax.axhline(self.tol, color=NEUTRAL_COLOR, linestyle="--", label="tol")
        ax.set(xlabel="Depth", ylabel="Relative error of the influences")
        ax.legend()
