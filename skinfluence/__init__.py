"""Influence functions and label cleaning for scikit-learn estimators."""

from ._audit.cells.feature_issues import find_feature_issues
from ._audit.duplicates.search import find_duplicates
from ._audit.reports.prediction import PredictionReport
from ._cleaning.annotators.aggregation import aggregate_labels
from ._cleaning.cleaned_model import CleanedModel
from ._cleaning.from_predictions import find_label_issues
from ._data_audit.audit import audit_data
from ._data_audit.report import AuditReport
from ._explainer import InfluenceExplainer
from ._explainer.solver import fidelity_score
from ._plot._features import FeatureInfluenceDisplay
from ._plot._issues import LabelIssuesDisplay
from ._plot._lissa import LiSSAErrorDisplay
from ._plot._refits import RemovalCurveDisplay, VerificationDisplay
from ._plot._rows import InfluenceDisplay
from ._trees.leaf_encoder import LeafEncoder
from ._widget.widget import ReviewWidget
from .solvers import Cholesky, ConjugateGradient, LiSSA

__all__ = [
    "AuditReport",
    "Cholesky",
    "CleanedModel",
    "ConjugateGradient",
    "FeatureInfluenceDisplay",
    "InfluenceDisplay",
    "InfluenceExplainer",
    "LabelIssuesDisplay",
    "LeafEncoder",
    "LiSSA",
    "LiSSAErrorDisplay",
    "PredictionReport",
    "RemovalCurveDisplay",
    "ReviewWidget",
    "VerificationDisplay",
    "aggregate_labels",
    "audit_data",
    "fidelity_score",
    "find_duplicates",
    "find_feature_issues",
    "find_label_issues",
]
