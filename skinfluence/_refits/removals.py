"""Which rows can be dropped without leaving a class, or the training set, empty."""

import numpy as np

from .._objective.weights import exclude_last_row_per_stratum
from .._utils.indexing import RowGroups
from .._utils.typing import Array, IndexArray
from .edits import Removal
from .state import RefitProblem


def build_group_removals(problem: RefitProblem, groups: RowGroups) -> list[Removal]:
    """Build one removal per group; raise ValueError if one holds every weighted row of a class."""
    has_weight = _compute_weight_mask(problem)
    class_indices = problem.targets.class_indices
    class_sizes = [np.bincount(column, has_weight) for column in class_indices]
    for group_index, row_indices in enumerate(groups.row_indices):
        weighted_indices = row_indices[has_weight[row_indices]]
        if len(weighted_indices) == has_weight.sum():
            raise groups.make_empty_refit_error(group_index)
        for column, sizes in enumerate(class_sizes):
            dropped_counts = np.bincount(class_indices[column, weighted_indices], None, len(sizes))
            emptied_classes = np.flatnonzero((dropped_counts == sizes) & (sizes > 0))
            if len(emptied_classes):
                assert problem.encoding.classes is not None
                label = problem.encoding.classes[column].tolist()[emptied_classes[0]]
                raise groups.make_lost_class_error(group_index, label)
    return list(map(Removal, groups.row_indices))


def compute_removable_mask(problem: RefitProblem) -> Array:
    """Return a mask of the rows whose removal leaves no class empty, (n,)."""
    has_weight = _compute_weight_mask(problem)
    class_sizes = [np.bincount(col, has_weight)[col] for col in problem.targets.class_indices]
    return (np.min(class_sizes, axis=0) > 1) | ~has_weight


def exclude_last_row_per_class(problem: RefitProblem, removal_order: IndexArray) -> IndexArray:
    """Return `removal_order` without zero-weight rows and the last row of each class."""
    has_weight = _compute_weight_mask(problem)
    return exclude_last_row_per_stratum(removal_order, has_weight, problem.targets.class_indices)


def _compute_weight_mask(problem: RefitProblem) -> Array:
    weights = problem.training_set.sample_weight
    return np.ones(problem.n_samples, bool) if weights is None else weights > 0
