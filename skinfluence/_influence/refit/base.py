"""The interface through which the refinement loops obtain exact values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from ..._utils.typing import Array, IndexArray


class Refitter(ABC):
    """Computes the exact entries of one result, with one refit per perturbation.

    The last axis of a result indexes its m perturbations. Subclasses differ in what they refit.
    """

    @property
    @abstractmethod
    def refit_cost(self) -> float:
        """The estimated cost of one refit, in FLOPs."""

    @abstractmethod
    def iter_exact_values(
        self, perturbation_indices: IndexArray
    ) -> Iterator[tuple[IndexArray, Array]]:
        """Yield batches of the distinct `perturbation_indices`, each with its entries, (..., r).

        The batches may come in any order. Each preserves the order of `perturbation_indices`.
        """

    def compute_exact_values(self, perturbation_indices: IndexArray) -> Array:
        """Return the entries of at least one `perturbation_indices`, in that order, (..., r)."""
        unique_indices, inverse_indices = np.unique(perturbation_indices, return_inverse=True)
        index_batches, value_batches = zip(*self.iter_exact_values(unique_indices), strict=True)
        order = np.argsort(np.concatenate(index_batches))
        return np.concatenate(value_batches, axis=-1)[..., order[inverse_indices]]


class BudgetedRefitter(Refitter):
    """A refitter that is too expensive to run without a limit."""

    @property
    @abstractmethod
    def remaining_refit_count(self) -> int:
        """The number of further refits that the budget allows."""

    @property
    @abstractmethod
    def remaining_cheap_refit_count(self) -> int:
        """The number of further refits that may be spent on accuracy beyond the tolerance."""

    @abstractmethod
    def warn_budget_exceeded(self, relative_error: float | None = None) -> None:
        """Warn that the budget is exhausted. `relative_error` is None if it is unknown."""
