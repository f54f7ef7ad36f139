"""Tables of the transformer parameters that a closed-form update supports."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..._utils.typing import Estimator

# Maps each transformer type to its parameter names, and each name to its supported values. A class
# among the values also stands for its instances. The names cover all supported versions of
# scikit-learn, so a transformer may lack some.
OptionTable = Mapping[type, Mapping[str, tuple[Any, ...]]]

ANY_VALUE = (object,)
BOOLEAN = (False, True)


def has_supported_options(transformer: Estimator, option_table: OptionTable) -> bool:
    """Return True if `option_table` lists the exact type and every parameter of `transformer`."""
    options = option_table.get(type(transformer))
    return options is not None and all(
        any(_matches_option(value, option) for option in options.get(name, ()))
        for name, value in transformer.get_params(deep=False).items()
    )


def _matches_option(value: Any, option: Any) -> bool:
    if value is option:
        return True
    if isinstance(option, type):
        return isinstance(value, option)
    return isinstance(value, str | Real | np.bool_) and bool(value == option)
