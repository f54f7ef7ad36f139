"""The check of the numeric columns: fit, exclude the suspect cells, and fit again."""

import numpy as np

from ..._utils.typing import Array, IndexArray
from .batches import find_batches, find_change_points, is_consecutive, round_to_power_of_ten
from .columns import CategoricalColumn, TableColumns
from .density import create_density
from .digits import find_rescaled_group, fit_grid
from .finding import Finding
from .forest import fit_residual_forest
from .joint import compute_conditional_scale, compute_conditionals, fit_joint_model
from .marginal import find_scored_mask, fit_normalizer
from .mixture import score_cells
from .sentinels import find_sentinel_mask, has_code_pattern
from .swaps import Swap, find_swaps

MAX_TRAINING_ROWS = 3000
MAX_INDICATOR_COUNT = 40
MAX_FEATURE_VALUE = 100.0
SENTINEL_LOG_ODDS = 7.0
KIND_RANKS = {"unit_batch": 0, "unit": 1, "sentinel": 1, "inconsistent": 2}
# A swap replaces a single-cell finding of its row from these log odds on; a heuristic.
MIN_COMPETING_SWAP_LOG_ODDS = -5.0


def find_numeric_issues(columns: TableColumns) -> list[Finding]:
    """Return the suspect cells of all numeric columns."""
    if not columns.numeric:
        return []
    checker = NumericChecker(columns)
    findings = checker.check_marginals()
    findings = checker.check_conditionals(findings, use_forest=False)
    findings = checker.check_conditionals(findings, use_forest=True)
    column_indices = list(columns.numeric)
    return [item._replace(column_index=column_indices[item.column_index]) for item in findings]


def encode_indicators(columns: list[CategoricalColumn], row_count: int) -> list[Array]:
    """Return standardized indicators of the most frequent levels."""
    levels = []
    for column in columns:
        counts = np.bincount(column.codes[column.codes >= 0])
        codes = np.argsort(-counts, kind="stable")[1:]
        levels += [(counts[code], code, column) for code in codes if counts[code] >= 10]
    levels.sort(key=lambda level: -level[0])
    levels = levels[: min(MAX_INDICATOR_COUNT, row_count // 20)]
    return [standardize_discrete(1.0 * (column.codes == code)) for _, code, column in levels]


def standardize_discrete(values: Array) -> Array:
    """Center `values` and scale them into the range that the joint model does not clip."""
    if np.isnan(values).all():
        return values
    centered = values - np.nanmean(values)
    scale = max(np.nanstd(values), np.nanmax(np.abs(centered)) / 4)
    return centered / scale if scale > 0 else centered


class NumericChecker:
    """The numeric columns as arrays. Findings index these q columns, not those of the table.

    `values`, (n, q), is NaN where a cell is not scored. `features`, (n, p), holds the q
    normalized columns without their sentinels, followed by indicators of categories.
    """

    def __init__(self, columns: TableColumns) -> None:
        self.raw = np.column_stack(list(columns.numeric.values()))
        self.is_sentinel = np.column_stack([find_sentinel_mask(column) for column in self.raw.T])
        self.raw[self.is_sentinel] = np.nan
        is_scored = np.column_stack([find_scored_mask(column) for column in self.raw.T])
        self.values = np.where(is_scored, self.raw, np.nan)
        self.normalizers = {}
        self.grids = {}
        features = []
        for column, raw in enumerate(self.raw.T):
            if not is_scored[:, column].any():
                features.append(standardize_discrete(raw))
                continue
            self.normalizers[column] = fit_normalizer(raw[is_scored[:, column]])
            self.grids[column] = fit_grid(raw[is_scored[:, column]])
            normalized = self.normalizers[column].transform(raw)
            limit = np.where(is_scored[:, column], MAX_FEATURE_VALUE, 4.0)
            features.append(np.clip(normalized, -limit, limit))
        categorical = list(columns.categorical.values())
        self.features = np.column_stack(features + encode_indicators(categorical, len(self.raw)))
        self.category_codes = [column.codes for column in categorical]
        self.is_change = find_change_points(np.column_stack([*features, *self.category_codes]))
        self.row_order = np.random.default_rng(0).permutation(len(self.raw))

    def select_training_rows(self, is_eligible: np.ndarray) -> IndexArray:
        return self.row_order[is_eligible[self.row_order]][:MAX_TRAINING_ROWS]

    def check_marginals(self) -> list[Finding]:
        """Score each column on its own."""
        mean = np.zeros(len(self.raw))
        scale = np.ones(len(self.raw))
        return [item for j in self.normalizers for item in self.check_column(j, mean, scale)]

    def check_conditionals(self, suspects: list[Finding], *, use_forest: bool) -> list[Finding]:
        """Score each cell given its row, with models that are fitted without the `suspects`."""
        trusted = self.features.copy()
        for suspect in suspects:
            trusted[suspect.position, suspect.column_index] = np.nan
        model = fit_joint_model(trusted[self.row_order[:MAX_TRAINING_ROWS]])
        conditionals = compute_conditionals(model, self.features)
        scales = compute_conditional_scale(conditionals)
        completed = np.where(np.isnan(self.features), conditionals.mean, self.features)
        predictors = np.column_stack([completed, *self.category_codes]).astype(np.float32)
        is_suspect_row = np.zeros(len(trusted), dtype=bool)
        is_suspect_row[[int(suspect.position) for suspect in suspects]] = True

        findings = []
        for column in range(self.raw.shape[1]):
            mean = conditionals.mean[:, column]
            scale = scales[:, column]
            if column in self.normalizers and use_forest:
                is_eligible = ~np.isnan(self.values[:, column]) & ~is_suspect_row
                shift, relative_scale = fit_residual_forest(
                    np.delete(predictors, column, axis=1),
                    (self.features[:, column] - mean) / scale,
                    self.select_training_rows(is_eligible),
                )
                mean = mean + shift * scale
                scale = scale * relative_scale
            if column in self.normalizers:
                findings += self.check_column(column, mean, scale)
            if use_forest:
                findings += self.describe_sentinels(column, mean)
        swaps = find_swaps(model, conditionals, self.features, self.values, self.normalizers)
        return self.select_explanations(findings, swaps)

    def check_column(self, column: int, mean: Array, scale: Array) -> list[Finding]:
        """Return the suspect cells of `column`, given its normalized prediction."""
        rows = np.flatnonzero(~np.isnan(self.values[:, column]))
        values = self.values[rows, column]
        density = create_density(self.normalizers[column], values, mean[rows], scale[rows])
        scores = score_cells(density, values)
        medians = density.compute_median()
        findings = {}
        for cell in np.flatnonzero(scores.log_odds > 0):
            expected, kind = values[cell] / scores.factor[cell], "unit"
            if has_code_pattern(values[cell]):
                expected, kind = medians[cell], "sentinel"
            elif np.isnan(expected):
                expected, kind = medians[cell], "inconsistent"
            findings[cell] = Finding(rows[cell], column, expected, kind, scores.log_odds[cell])
        for batch in find_batches(density, values, self.find_boundaries(column, rows)):
            for cell in np.arange(len(rows))[batch.cells]:
                expected = values[cell] / round_to_power_of_ten(batch.factor)
                findings[cell] = Finding(rows[cell], column, expected, "unit_batch", batch.log_odds)
        grid = self.grids[column]
        for factor in reversed(grid.factors):
            group = find_rescaled_group(scores.density, values, grid, factor)
            if group is None:
                continue
            kind = "unit_batch" if is_consecutive(group.cells) else "unit"
            for cell in group.cells:
                expected = values[cell] / group.factor
                log_odds = max(group.log_odds, findings[cell].log_odds if cell in findings else 0)
                findings[cell] = Finding(rows[cell], column, expected, kind, log_odds)
        return list(findings.values())

    def find_boundaries(self, column: int, rows: IndexArray) -> np.ndarray:
        """Mark the gaps around `rows` that end the table, or in which another column changes."""
        is_change = np.delete(self.is_change, column, axis=1).any(axis=1)
        change_counts = np.cumsum(is_change)[rows]
        return np.concatenate([[True], np.diff(change_counts) > 0, [True]])

    def describe_sentinels(self, column: int, mean: Array) -> list[Finding]:
        """Return the sentinels of `column`; a discrete column expects its median."""
        rows = np.flatnonzero(self.is_sentinel[:, column])
        if len(rows) == 0:
            return []
        observed = self.raw[:, column]
        if column in self.normalizers:
            expected = self.normalizers[column].inverse_transform(mean[rows])
            expected = np.clip(expected, np.nanmin(observed), np.nanmax(observed))
        else:
            expected = np.full(len(rows), np.nanquantile(observed, 0.5, method="lower"))
        return [
            Finding(row, column, value, "sentinel", SENTINEL_LOG_ODDS)
            for row, value in zip(rows, expected, strict=True)
        ]

    def rank_explanation(self, finding: Finding) -> tuple[int, float]:
        """Return the sort key of rival findings in one row, the likeliest first.

        A wrong cell also makes the cells that are predicted from it look wrong, but only it can
        be atypical for its column. That, and a kind that names a repair, take precedence.
        """
        normalized = np.nan_to_num(self.features[finding.position, finding.column_index])
        return KIND_RANKS[finding.kind], -finding.log_odds - normalized**2 / 2

    def select_explanations(self, findings: list[Finding], swaps: list[Swap]) -> list[Finding]:
        """Keep the sentinels, and for each row its likeliest cell or swap."""
        sentinels = []
        by_row: dict[int | np.integer, list[Finding]] = {}
        for finding in sorted(findings, key=self.rank_explanation):
            if self.is_sentinel[finding.position, finding.column_index]:
                sentinels.append(finding)
            else:
                by_row.setdefault(finding.position, [finding])
        for row, first, second, log_odds in swaps:
            if row in by_row and log_odds > MIN_COMPETING_SWAP_LOG_ODDS:
                rival = by_row[row][0]
                if rival.kind == "unit_batch" and log_odds < 0:
                    continue
                log_odds = max(log_odds, rival.log_odds)
            if log_odds > 0:
                by_row[row] = [
                    Finding(row, first, self.values[row, second], "swap", log_odds),
                    Finding(row, second, self.values[row, first], "swap", log_odds),
                ]
        return sentinels + [finding for group in by_row.values() for finding in group]
