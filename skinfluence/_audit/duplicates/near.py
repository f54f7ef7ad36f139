"""Cluster the rows that are much closer to each other than to any other row.

Let r_1 ≤ r_2 ≤ ... be a row's neighbour distances. For independent rows with a locally constant
density in m dimensions, ``P(r_j / r_{j+1} < t) = t^(j m)`` (Levina and Bickel, 2004). The first j
neighbours are near copies if that ratio is below the t at which ``t^m`` is the significance level.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..._utils.typing import Array, IndexArray, Matrix
from .chance import estimate_chance_matches
from .columns import StackedRows
from .exact import find_first_rows
from .features import compute_pair_distances, generate_numeric_columns
from .neighbors import find_neighbors
from .significance import MIN_LEVEL, compute_significance_levels

# All of these constants are heuristics, chosen on simulated tables and on the tuning data of
# benchmarks/duplicates.py.
_NEIGHBOR_COUNT = 10
# In many dimensions, a ratio near 1 is already improbable, but means a related row, not a copy.
_MAX_DISTANCE_RATIO = 0.5
# Smaller ratios for j > 1 are attributed to clusters when the dimension is estimated.
_MIN_CHANCE_RATIO = 0.2
# Two outliers are far from all other rows without being copies, so r_{j+1} is capped at this
# multiple of its median.
_MAX_REFERENCE_FACTOR = 3
# Smaller distances are rounding errors of the neighbour search.
_MIN_DISTANCE = 1e-6
# Neighbours are in one dense region if their distance is within this factor of both rows' r_k.
_MAX_DENSITY_RATIO = 2
# A pair is a coincidence if this many independent rows are expected to match as well.
_MAX_CHANCE_MATCHES = 0.01
# So is a large cluster if they are expected to make up this fraction of it.
_MAX_CHANCE_FRACTION = 0.03


def cluster_near_copies(features: Matrix, rows: StackedRows, row_indices: IndexArray) -> IndexArray:
    """Return cluster ids, (n,), for the distinct rows `row_indices`, with `features`, (n, d)."""
    row_count = features.shape[0]
    if row_count < 4:
        return np.arange(row_count)
    distances, indices = find_neighbors(features, min(_NEIGHBOR_COUNT, row_count - 1))
    distances = np.maximum(distances, _MIN_DISTANCE)
    inverse_dimension = _estimate_inverse_dimension(distances)
    max_ratios = np.full(distances.shape, _MAX_DISTANCE_RATIO)
    if MIN_LEVEL**inverse_dimension < _MAX_DISTANCE_RATIO:
        levels = compute_significance_levels(generate_numeric_columns(rows, row_indices), indices)
        max_ratios = np.minimum(max_ratios, levels**inverse_dimension)
    is_copy = _find_copies_before_gap(distances, max_ratios)
    first, ranks = np.nonzero(is_copy)
    chance_matches = estimate_chance_matches(rows, row_indices, first, indices[first, ranks])
    is_copy[first, ranks] = chance_matches < _MAX_CHANCE_MATCHES
    is_copy |= _find_copies_in_large_clusters(features, distances, indices, rows, row_indices)
    return _find_components(indices, is_copy)


def _estimate_inverse_dimension(distances: Array) -> float:
    """Estimate 1/m from the neighbour distances, (n, k).

    Each ``j log(r_{j+1} / r_j)`` is exponential with mean 1/m. Copies inflate the term j = 1
    and those below `_MIN_CHANCE_RATIO`, which are left out.
    """
    ranks = np.arange(2, distances.shape[1])
    ratios = distances[:, 1:-1] / distances[:, 2:]
    log_gaps = np.where(ratios < _MIN_CHANCE_RATIO, 0, -ranks * np.log(ratios))
    return float(np.median(log_gaps.mean(axis=1)))


def _find_copies_before_gap(distances: Array, max_ratios: Array) -> Array:
    """Return a mask, (n, k), of the neighbours up to each row's last improbable gap."""
    max_reference = _MAX_REFERENCE_FACTOR * np.median(distances[:, -1])
    references = np.minimum(distances[:, 1:], max_reference)
    precedes_gap = distances[:, :-1] < max_ratios[:, :-1] * references
    copy_radii = np.max(distances[:, :-1], axis=1, where=precedes_gap, initial=_MIN_DISTANCE)
    return distances <= copy_radii[:, None]


def _find_copies_in_large_clusters(
    features: Matrix,
    distances: Array,
    indices: IndexArray,
    rows: StackedRows,
    row_indices: IndexArray,
) -> Array:
    """Return a mask, (n, k), of the neighbours in clusters whose gap is beyond the k-th neighbour.

    Each region of similar density that is narrow beside the distances of random pairs is replaced
    by its first row. It is a cluster of copies if its radius is below `_MAX_DISTANCE_RATIO` times
    that row's distance to the remaining rows, capped as for `_MAX_REFERENCE_FACTOR`, and if
    chance explains less than `_MAX_CHANCE_FRACTION` of its rows.
    """
    outer_distances = distances[:, -1]
    max_link_distances = _MAX_DENSITY_RATIO * np.minimum(
        outer_distances[:, None], outer_distances[indices]
    )
    is_linked = distances <= max_link_distances
    region_ids = _find_components(indices, is_linked)
    first_rows = find_first_rows(region_ids)
    row_radii = compute_pair_distances(features, np.arange(len(region_ids)), first_rows[region_ids])
    descending_rows = np.argsort(-row_radii, kind="stable")
    farthest_rows = descending_rows[find_first_rows(region_ids[descending_rows])]
    radii = row_radii[farthest_rows]
    region_sizes = np.bincount(region_ids)
    random_rows = np.random.default_rng(0).permutation(len(region_ids))
    random_distances = compute_pair_distances(features, np.arange(len(region_ids)), random_rows)
    max_radius = _MAX_DISTANCE_RATIO * np.quantile(random_distances, 0.9)
    is_candidate = (region_sizes > distances.shape[1]) & (radii < max_radius)
    is_kept = ~is_candidate[region_ids]
    is_kept[first_rows] = True
    kept_rows = np.flatnonzero(is_kept)
    if not is_candidate.any() or len(kept_rows) <= _NEIGHBOR_COUNT:
        return np.zeros_like(is_linked)
    gaps = np.zeros(len(region_ids))
    gaps[kept_rows] = find_neighbors(features[kept_rows], 1)[0][:, 0]
    references = np.minimum(gaps[first_rows], _MAX_REFERENCE_FACTOR * np.median(gaps[kept_rows]))
    is_cluster = is_candidate & (radii < _MAX_DISTANCE_RATIO * references)
    # A cluster's own rows would make its values look common, so only two of them are sampled.
    sampled_rows = np.union1d(kept_rows, farthest_rows[is_cluster])
    pairs = np.searchsorted(sampled_rows, [first_rows[is_cluster], farthest_rows[is_cluster]])
    chance_matches = estimate_chance_matches(rows, row_indices[sampled_rows], *pairs)
    chance_sizes = chance_matches * len(region_ids) / len(sampled_rows)
    is_cluster[np.flatnonzero(is_cluster)] = (
        chance_sizes < _MAX_CHANCE_FRACTION * region_sizes[is_cluster]
    )
    return is_linked & is_cluster[region_ids][:, None]


def _find_components(indices: IndexArray, is_linked: Array) -> IndexArray:
    """Return the component ids, (n,), if row i is linked to `indices[i, is_linked[i]]`."""
    row_count = len(indices)
    edges = (np.nonzero(is_linked)[0], indices[is_linked])
    graph = sparse.csr_matrix((np.ones(len(edges[0])), edges), (row_count, row_count))
    return connected_components(graph, directed=False)[1].astype(np.intp)
