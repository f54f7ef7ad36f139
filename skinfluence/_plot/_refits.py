"""Displays of exact refits."""

from numbers import Integral
from typing import Any, Literal, Self

from sklearn.utils import check_random_state, check_scalar

from .._explainer import InfluenceExplainer
from .._utils.typing import Array, Data
from .._utils.validation import check_finite_scalar
from ._base import HARMFUL_COLOR, HELPFUL_COLOR, NEUTRAL_COLOR, BaseDisplay, build_view_for_plotting


class VerificationDisplay(BaseDisplay):
    """Predicted against actual changes in test loss.

    Parameters
    ----------
    predicted, actual : ndarray of shape (n_test, n_rows)
    r2 : float

    Attributes
    ----------
    scatter_ : PathCollection
    line_ : Line2D
        Where the two are equal.
    ax_, figure_ : Axes, Figure

    See Also
    --------
    InfluenceExplainer.verify : Compare the estimates with exact refits.
    RemovalCurveDisplay : Plot the test loss as harmful rows are dropped.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from skinfluence import VerificationDisplay
    >>> predicted, actual = np.array([[1.0, 2.1, 2.9]]), np.array([[1.0, 2.0, 3.0]])
    >>> display = VerificationDisplay(predicted=predicted, actual=actual, r2=0.99).plot()
    >>> len(display.scatter_.get_offsets())
    3
    >>> plt.close(display.figure_)
    """

    def __init__(self, *, predicted: Array, actual: Array, r2: float) -> None:
        self.predicted, self.actual, self.r2 = predicted, actual, r2

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        y: Data,
        *,
        rows: Data = None,
        refit: Literal["model", "pipeline"] = "model",
        sample_weight: Data = None,
        ax: Any = None,
    ) -> Self:
        """Plot the result of ``explainer.verify``.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        X, y : array-like
            Test rows and their labels.
        rows : array-like of int, default=None
            Training positions; by default the 50 most helpful and 50 most harmful.
        refit : {"model", "pipeline"}, default="model"
            What is refitted without each row, as in ``verify``.
        sample_weight : array-like of shape (n_test,), default=None
            Weights of the test rows in the mean loss that selects the default rows.
        ax : matplotlib Axes, default=None

        Returns
        -------
        VerificationDisplay

        See Also
        --------
        InfluenceExplainer.verify : Compare the estimates with exact refits.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer, VerificationDisplay
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> display = VerificationDisplay.from_explainer(explainer, [[5]], [5])
        >>> round(float(display.r2), 2)
        1.0
        >>> plt.close(display.figure_)
        """
        build_view_for_plotting(explainer)
        result = explainer.verify(X, y, rows=rows, refit=refit, sample_weight=sample_weight)
        return cls(predicted=result.predicted, actual=result.actual, r2=result.r2).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        self.line_ = ax.axline((0, 0), slope=1, color=NEUTRAL_COLOR, linewidth=0.8, zorder=0)
        self.scatter_ = ax.scatter(
            self.actual, self.predicted, s=14, color=HELPFUL_COLOR, alpha=0.7
        )
        ax.text(0.04, 0.95, f"R² = {self.r2:.4f}", va="top", transform=ax.transAxes)
        ax.set(xlabel="Actual change in test loss", ylabel="Predicted change")
        ax.locator_params(nbins=6)

    def _get_figure_size(self) -> tuple[float, float]:
        return 4.6, 4.2


class RemovalCurveDisplay(BaseDisplay):
    """Test loss as the most harmful rows are dropped, compared with dropping random rows.

    Parameters
    ----------
    n_dropped : ndarray of shape (n_steps,)
    loss : ndarray of shape (n_steps,)
        Mean loss after an exact refit without that many of the most harmful rows.
    random_loss : ndarray of shape (n_random, n_steps)
        The same for random rows.

    Attributes
    ----------
    line_, random_line_ : Line2D
    band_ : PolyCollection
        The range of the random runs.
    ax_, figure_ : Axes, Figure

    See Also
    --------
    InfluenceExplainer.refit_without : Fit the estimator without some rows.
    VerificationDisplay : Plot estimated against actual changes.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from skinfluence import RemovalCurveDisplay
    >>> display = RemovalCurveDisplay(
    ...     n_dropped=np.array([0, 1, 2]),
    ...     loss=np.array([4.0, 2.0, 1.5]),
    ...     random_loss=np.array([[4.0, 4.1, 4.0]]),
    ... ).plot()
    >>> display.line_.get_ydata().tolist()
    [4.0, 2.0, 1.5]
    >>> plt.close(display.figure_)
    """

    def __init__(self, *, n_dropped: Array, loss: Array, random_loss: Array) -> None:
        self.n_dropped, self.loss, self.random_loss = n_dropped, loss, random_loss

    @classmethod
    def from_explainer(
        cls,
        explainer: InfluenceExplainer,
        X: Data,
        y: Data,
        *,
        X_test: Data = None,
        y_test: Data = None,
        max_fraction: float = 0.05,
        n_steps: int = 10,
        n_random: int = 3,
        random_state: Any = None,
        sample_weight: Data = None,
        sample_weight_test: Data = None,
        ax: Any = None,
    ) -> Self:
        """Rank the training rows on one set, and plot the loss as they are dropped.

        Parameters
        ----------
        explainer : InfluenceExplainer
            A fitted explainer.
        X, y : array-like
            The rows whose mean loss ranks the training rows.
        X_test, y_test : array-like, default=None
            Separate rows on which to report the loss. Without them it is reported on
            X, which biases the result optimistically.
        max_fraction : float, default=0.05
            The largest fraction of the training rows to drop.
        n_steps : int, default=10
        n_random : int, default=3
            Number of random removal orders to compare with.
        random_state : int, RandomState or None, default=None
        sample_weight, sample_weight_test : array-like, default=None
            Weights of the rows of X, and of X_test, in their mean loss.
        ax : matplotlib Axes, default=None

        Returns
        -------
        RemovalCurveDisplay

        See Also
        --------
        InfluenceExplainer.refit_without : Fit the estimator without some rows.

        Examples
        --------
        >>> import matplotlib.pyplot as plt
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer, RemovalCurveDisplay
        >>> X, y = [[i] for i in range(20)], [*range(19), 500]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> display = RemovalCurveDisplay.from_explainer(explainer, [[20]], [20], random_state=0)
        >>> display.n_dropped.tolist()
        [0, 1]
        >>> display.loss.round().tolist()
        [9254.0, 0.0]
        >>> plt.close(display.figure_)
        """
        view = build_view_for_plotting(explainer)
        check_finite_scalar(
            max_fraction, "max_fraction", min_val=0, max_val=1, include_boundaries="neither"
        )
        check_scalar(n_steps, "n_steps", Integral, min_val=1)
        check_scalar(n_random, "n_random", Integral, min_val=1)
        if (X_test is None) != (y_test is None):
            raise ValueError("Pass both X_test and y_test, or neither.")
        if X_test is None and sample_weight_test is not None:
            raise ValueError(
                "sample_weight_test needs X_test; sample_weight weights the rows of X."
            )
        ranking_data = X, y, sample_weight
        evaluation_data = ranking_data if X_test is None else (X_test, y_test, sample_weight_test)
        rng = check_random_state(random_state)
        curve = view.compute_removal_curve(
            ranking_data, evaluation_data, max_fraction, n_steps, n_random, rng
        )
        return cls(**curve._asdict()).plot(ax)

    def _draw_artists(self, ax: Any) -> None:
        x, random_loss = self.n_dropped, self.random_loss
        (self.line_,) = ax.plot(x, self.loss, "o-", color=HARMFUL_COLOR, label="most harmful first")
        (self.random_line_,) = ax.plot(
            x, random_loss.mean(axis=0), "--", color=NEUTRAL_COLOR, label="at random"
        )
        self.band_ = ax.fill_between(
            x, random_loss.min(axis=0), random_loss.max(axis=0), color=NEUTRAL_COLOR, alpha=0.2
        )
        ax.set(xlabel="Training rows dropped", ylabel="Mean test loss after refitting")
        ax.locator_params(axis="x", integer=True)
        ax.legend()
