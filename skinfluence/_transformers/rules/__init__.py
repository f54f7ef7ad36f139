"""One rule per transformer type: how dropping a row changes its state, and the effect of that."""

from ..._sklearn.pipeline.nodes import TransformerNode
from ..._sklearn.pipeline.scalers import is_affine_scaler
from .base import DataChange, TransformerRule
from .encoders import CategoricalEncoderRule
from .fallback import FallbackRule
from .finite_difference import FiniteDifferenceRule
from .imputers import SimpleImputerRule
from .pca import PCARule
from .scalers import FinalScalerRule, ScalerRule
from .selection import GenericSelectorRule, UnivariateSelectorRule
from .splines import SplineRule
from .target_encoder import TargetEncoderRule
from .target_encoder_folds import FixedFoldsEncoderRule
from .tfidf import TfidfRule

# The first class whose `supports_transformer` returns True is used.
RULE_CLASSES: tuple[type[TransformerRule], ...] = (
    ScalerRule,
    SimpleImputerRule,
    CategoricalEncoderRule,
    TargetEncoderRule,
    FixedFoldsEncoderRule,
    SplineRule,
    PCARule,
    TfidfRule,
    UnivariateSelectorRule,
    GenericSelectorRule,
    FallbackRule,
)


def build_transformer_rule(
    node: TransformerNode, feeds_linear_model: bool, is_last_scaler: bool
) -> TransformerRule:
    if is_last_scaler and not node.fixed_reason:
        return FinalScalerRule(node, feeds_linear_model)
    rule_class = _select_rule_class(node)
    if node.fixed_reason:
        return rule_class(node, feeds_linear_model)
    return rule_class(node, feeds_linear_model, _classify_input_change(node))


def _select_rule_class(node: TransformerNode) -> type[TransformerRule]:
    if node.fixed_reason:
        return FiniteDifferenceRule
    return next(rule_class for rule_class in RULE_CLASSES if rule_class.supports_transformer(node))


def _classify_input_change(node: TransformerNode) -> DataChange:
    """Propagate the change from dropping a row through the upstream nodes, in their order."""
    output_changes: dict[TransformerNode, DataChange] = {}

    def get_input_change(current_node: TransformerNode) -> DataChange:
        changes = (output_changes[upstream_node] for upstream_node in current_node.upstream_nodes)
        return max(changes, default=DataChange.NONE)

    for upstream_node in node.upstream_nodes:
        # A scaler is affine even on inputs for which `ScalerRule` has no derivative.
        is_scaler = is_affine_scaler(upstream_node.transformer) and not upstream_node.fixed_reason
        rule_class = ScalerRule if is_scaler else _select_rule_class(upstream_node)
        output_changes[upstream_node] = rule_class.classify_output_change(
            upstream_node, get_input_change(upstream_node)
        )
    return get_input_change(node)
