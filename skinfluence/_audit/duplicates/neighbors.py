"""Nearest neighbours: exact for few rows, and from random projection trees for many."""

from collections.abc import Iterator

import numpy as np
from sklearn import config_context, get_config
from sklearn.neighbors import NearestNeighbors

from ..._utils.typing import Array, IndexArray, Matrix

# Heuristics. Up to _MAX_EXACT_ROW_COUNT rows, comparing all pairs costs no more than the trees.
_TREE_COUNT = 8
_MAX_LEAF_SIZE = 1000
_MAX_EXACT_ROW_COUNT = _TREE_COUNT * _MAX_LEAF_SIZE


def find_neighbors(features: Matrix, neighbor_count: int) -> tuple[Array, IndexArray]:
    """Return the ascending distances and indices, (n, neighbor_count), of each row's neighbours.

    Many rows are compared only within the leaves of random projection trees (Dasgupta and Freund,
    2008), in O(n log n) time. Rows that are much closer than others rarely miss each other.
    """
    row_count = features.shape[0]
    if row_count <= _MAX_EXACT_ROW_COUNT:
        return _find_exact_neighbors(features, neighbor_count)
    rng = np.random.default_rng(0)
    distances = np.full((row_count, neighbor_count), np.inf)
    indices = np.full((row_count, neighbor_count), -1)
    for _ in range(_TREE_COUNT):
        for leaf, leaf_features in _generate_leaves(features, np.arange(row_count), rng):
            new_distances, leaf_indices = _find_exact_neighbors(leaf_features, neighbor_count)
            new_indices = leaf[leaf_indices]
            is_known = (new_indices[:, :, None] == indices[leaf][:, None, :]).any(axis=2)
            new_distances[is_known] = np.inf
            merged_distances = np.hstack([distances[leaf], new_distances])
            merged_indices = np.hstack([indices[leaf], new_indices])
            order = np.argsort(merged_distances, axis=1, kind="stable")[:, :neighbor_count]
            distances[leaf] = np.take_along_axis(merged_distances, order, axis=1)
            indices[leaf] = np.take_along_axis(merged_indices, order, axis=1)
    return distances, indices


def _find_exact_neighbors(features: Matrix, neighbor_count: int) -> tuple[Array, IndexArray]:
    with config_context(working_memory=min(get_config()["working_memory"], 32)):
        return (
            NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
            .fit(features)
            .kneighbors()
        )


def _generate_leaves(
    features: Matrix, row_indices: IndexArray, rng: np.random.Generator
) -> Iterator[tuple[IndexArray, Matrix]]:
    """Halve the rows along random directions; yield each leaf's indices and features."""
    if len(row_indices) <= _MAX_LEAF_SIZE:
        yield row_indices, features
        return
    order = np.argsort(features @ rng.standard_normal(features.shape[1]), kind="stable")
    for half in np.array_split(order, 2):
        yield from _generate_leaves(features[half], row_indices[half], rng)
