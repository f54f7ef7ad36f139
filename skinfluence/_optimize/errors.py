"""Errors for an objective whose optimum does not exist or was not reached."""

from .optimum import Optimum


class NoOptimumError(ValueError):
    """The objective has no minimum, or the optimizer did not converge to it."""


class SeparationError(NoOptimumError):
    """A class is completely separable, so its predictions have no finite limit."""

    def __init__(self, optimum: Optimum) -> None:
        super().__init__(
            "There is no optimum: the model has no penalty and its classes are separable, "
            "so its coefficients diverge."
        )
        self.optimum = optimum

    def __reduce__(self) -> tuple[type, tuple[Optimum]]:
        return type(self), (self.optimum,)


def make_not_converged_error() -> NoOptimumError:
    return NoOptimumError(
        "The optimizer did not converge to the model's optimum, so influences cannot be computed. "
        "Scale the features, increase regularization (lower C or raise alpha), or fit with "
        "another solver."
    )
