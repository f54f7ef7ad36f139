"""The number of components that ``PCA`` selects from the spectrum, without each row."""

from numbers import Real

import numpy as np
from scipy.special import gammaln

from ..._utils.typing import Array, Estimator, IndexArray
from .pca_eigenbasis import SECULAR_FLOPS_PER_ENTRY, downdate_eigenpairs

# The count of a row for which rounding errors could decide, or that is too expensive to compute.
UNCERTAIN_COUNT = -1
# A bound on the error of an eigenvalue, relative to the total variance with the dropped row.
_EIGENVALUE_RTOL = 1e-11
# Minka's log-likelihoods that differ by less than this, per row and column, are treated as tied.
_LOG_LIKELIHOOD_ATOL = 1e-8
# Minka's formula clips eigenvalues below 1e-15, and is sensitive to tiny relative eigengaps.
_MIN_MLE_EIGENVALUE = 1e-14
_MIN_MLE_RELATIVE_EIGENGAP = 1e3 * _EIGENVALUE_RTOL
# A heuristic limit on the FLOPs of all leave-one-out spectra.
_MAX_SPECTRA_FLOPS = 1e12


def has_learned_count(pca: Estimator) -> bool:
    """Return True if the number of components depends on the eigenvalues."""
    n_components = pca.n_components
    return n_components == "mle" or (isinstance(n_components, Real) and 0 < float(n_components) < 1)


def compute_loo_component_counts(
    pca: Estimator, X: Array, eigenvalues: Array, eigenvectors: Array, scale_ratios: Array | None
) -> IndexArray:
    """Compute ``n_components_`` without each row, or `UNCERTAIN_COUNT`, (n,).

    `X`, (n, d), is centered, and its scatter matrix ``S = XᵀX`` has the descending `eigenvalues`
    and the `eigenvectors`, (d, r). Without row i, the scatter matrix is

        M_i = D_i (S − x_i x_iᵀ n / (n − 1)) D_i,   D_i = diag(1 / scale_ratios[i]),

    where `scale_ratios`, (n, d), is from an upstream scaler; None means ones.
    """
    n, d = X.shape
    multipliers = np.ones((n, 1)) if scale_ratios is None else 1 / scale_ratios
    full_traces = (multipliers**2 * (X**2).sum(axis=0)).sum(axis=1)
    counts = np.full(n, UNCERTAIN_COUNT)
    if pca.n_components != "mle":
        is_unchanged = _find_unchanged_counts(
            pca, X, eigenvalues, eigenvectors, multipliers, full_traces
        )
        counts[is_unchanged] = pca.n_components_
        if scale_ratios is None:
            counts[~is_unchanged] = _count_by_secular_equation(
                pca, X[~is_unchanged] @ eigenvectors * np.sqrt(n / (n - 1)), eigenvalues
            )
    pending_indices = np.flatnonzero(counts == UNCERTAIN_COUNT)
    if 10.0 * len(pending_indices) * d * min(n, d) ** 2 > _MAX_SPECTRA_FLOPS:
        return counts
    scatter_matrix = X.T @ X if n > d else None
    for i in pending_indices:
        if scatter_matrix is None:
            kept_rows = (np.delete(X, i, axis=0) + X[i] / (n - 1)) * multipliers[i]
            loo_matrix = kept_rows @ kept_rows.T
        else:
            loo_matrix = scatter_matrix - np.outer(X[i], X[i]) * (n / (n - 1))
            loo_matrix *= np.outer(multipliers[i], multipliers[i])
        spectrum = np.linalg.eigvalsh(loo_matrix)[::-1]
        if pca.n_components != "mle":
            counts[i] = _count_by_variance(
                spectrum, pca.n_components * spectrum.sum(), full_traces[i]
            )
        elif n > d:
            counts[i] = _count_by_minka(spectrum / (n - 2), n - 1, full_traces[i] / (n - 2))
    return counts


def _find_unchanged_counts(
    pca: Estimator,
    X: Array,
    eigenvalues: Array,
    eigenvectors: Array,
    multipliers: Array,
    full_traces: Array,
) -> Array:
    """Return a mask of the rows that provably leave the count k of a variance fraction, (n,).

    With T_j the sum of the j largest eigenvalues and p_i the first k scores of row i,

        T_k(M_i) ≥ min(D_i²) (T_k(S) − ‖p_i‖² n / (n − 1)),   T_{k−1}(M_i) ≤ max(D_i²) T_{k−1}(S).

    Source: the theorems of Ky Fan, Weyl and Ostrowski.
    """
    k = pca.n_components_
    downdate_factor = len(X) / (len(X) - 1)
    traces = full_traces - downdate_factor * ((X * multipliers) ** 2).sum(axis=1)
    lower_sums = multipliers.min(axis=1) ** 2 * (
        eigenvalues[:k].sum() - downdate_factor * ((X @ eigenvectors[:, :k]) ** 2).sum(axis=1)
    )
    upper_sums = multipliers.max(axis=1) ** 2 * eigenvalues[: k - 1].sum()
    thresholds, errors = pca.n_components * traces, _EIGENVALUE_RTOL * full_traces
    return (lower_sums > thresholds + errors) & (upper_sums < thresholds - errors)


def _count_by_secular_equation(pca: Estimator, scores: Array, eigenvalues: Array) -> IndexArray:
    """Count the components of ``Λ − z zᵀ`` for each row z of `scores`, from k + 1 eigenvalues."""
    n_roots, trace = pca.n_components_ + 1, eigenvalues.sum()
    counts = np.full(len(scores), UNCERTAIN_COUNT)
    if (
        n_roots < len(eigenvalues)
        and (-np.diff(eigenvalues)[:n_roots] > _EIGENVALUE_RTOL * trace).all()
        and SECULAR_FLOPS_PER_ENTRY * n_roots * scores.size <= _MAX_SPECTRA_FLOPS
    ):
        for i, z in enumerate(scores):
            spectrum = downdate_eigenpairs(eigenvalues, z, n_roots)[0]
            counts[i] = _count_by_variance(spectrum, pca.n_components * (trace - z @ z), trace)
    return counts


def _count_by_variance(leading_eigenvalues: Array, threshold: float, full_trace: float) -> int:
    """Count the `leading_eigenvalues` up to the first at which their sum exceeds `threshold`."""
    margins = np.cumsum(leading_eigenvalues) - threshold
    if margins[-1] > 0 and np.abs(margins).min() > _EIGENVALUE_RTOL * full_trace:
        return int(np.count_nonzero(margins < 0)) + 1
    return UNCERTAIN_COUNT


def _count_by_minka(spectrum: Array, n: int, full_trace: float) -> int:
    """Return the rank k in 1, ..., d − 1 with the largest log evidence, for a `spectrum` λ, (d,).

    With v the mean of λ_j for j > k, ``m = d k − k (k + 1) / 2``, and λ̂_j = λ_j for j ≤ k and v
    otherwise, twice the log evidence is

        Σ_{i≤k} [2 log Γ((d − i + 1) / 2) − (d − i + 1) log π − 2 log 2 − n log λ_i]
        − n (d − k) log v + (m + k) log(2π / n) − Σ_{i≤k} Σ_{j>i} log[(λ_i − λ_j)(1/λ̂_j − 1/λ̂_i)].

    Source: Minka, "Automatic choice of dimensionality for PCA" (2000), as ``PCA`` implements it.
    """
    d = len(spectrum)
    min_gap = max(_MIN_MLE_EIGENVALUE, _MIN_MLE_RELATIVE_EIGENGAP * full_trace)
    if d < 2 or (-np.diff(spectrum, append=0)).min() <= min_gap:
        return UNCERTAIN_COUNT
    k = np.arange(1, d)
    tail_means = np.cumsum(spectrum[::-1])[::-1][1:] / (d - k)
    is_pair = np.triu(np.ones((d, d), bool), 1)

    def compute_pair_logs(first_values: Array, second_values: Array) -> Array:
        return np.log(np.where(is_pair, first_values - second_values, 1))

    inverses = 1 / spectrum
    terms_per_component = (
        2 * gammaln((d - k + 1) / 2)
        - (d - k + 1) * np.log(np.pi)
        - 2 * np.log(2)
        - n * np.log(spectrum[:-1])
        - compute_pair_logs(spectrum[:, None], spectrum).sum(axis=1)[:-1]
        - compute_pair_logs(inverses, inverses[:, None]).sum(axis=0)[:-1]
    )
    tail_logs = compute_pair_logs(np.append(0, 1 / tail_means), inverses[:, None]).sum(axis=0)[1:]
    log_evidences = (
        np.cumsum(terms_per_component)
        - (d - k) * (n * np.log(tail_means) + tail_logs)
        + (d * k - k * (k - 1) / 2) * np.log(2 * np.pi / n)
    )
    is_best = log_evidences >= log_evidences.max() - _LOG_LIKELIHOOD_ATOL * n * d
    return int(k[is_best][0]) if is_best.sum() == 1 else UNCERTAIN_COUNT
