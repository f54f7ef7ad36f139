"""Every transformer of four libraries, with options that are read from its docstring."""

import ast
import inspect
import re
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import chi2, f_classif, f_regression
from sklearn.linear_model import Lasso, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators

LIBRARIES = ("sklearn", "skrub", "category_encoders", "feature_engine")
# They download a model.
EXCLUDED_NAMES = {"TextEncoder", "LLMEncoder"}
# These control the execution and not the result, or are set by the sweep.
UNVARIED_PARAMS = {"random_state", "n_jobs", "verbose", "memory", "max_process", "warm_start"}


def subtract_column_medians(X):
    return X - np.median(X, axis=0)


# Values that a docstring cannot supply, by parameter name.
OBJECT_VALUES = {
    "estimator": [Ridge(), Lasso(0.05), ExtraTreesRegressor(3, max_depth=3, random_state=0)],
    "score_func": [f_regression, f_classif, chi2],
    "func": [np.log1p, np.sign, subtract_column_medians],
    "transformer": [StandardScaler()],
    "ngram_range": [(1, 1), (1, 2)],
    "quantile_range": [(10.0, 90.0)],
    "feature_range": [(-1, 1)],
    "missing_values": [np.nan, None],
    "scoring": ["r2"],
}


@cache
def list_transformer_classes(library):
    """Return the public classes of `library` that have ``transform``, sorted by name."""
    if library == "sklearn":
        # The vectorizers are transformers, but not by their base class.
        classes = [cls for _, cls in all_estimators("transformer")]
        classes += [CountVectorizer, TfidfVectorizer]
    else:
        modules = [package := import_module(library)]
        if library == "feature_engine":
            names = (module.name for module in iter_modules(package.__path__) if module.ispkg)
            modules = [import_module(f"{library}.{name}") for name in names if name[0] != "_"]
        classes = [
            getattr(module, name) for module in modules for name in getattr(module, "__all__", ())
        ]
    transformer_classes = {
        cls
        for cls in classes
        if inspect.isclass(cls) and hasattr(cls, "transform") and cls.__name__ not in EXCLUDED_NAMES
    }
    return sorted(transformer_classes, key=lambda cls: cls.__name__)


def sample_transformer(cls, rng):
    """Build `cls` with up to three random options changed. The options may be invalid."""
    parameters = inspect.signature(cls).parameters
    values_by_name = {
        name: values
        for name, parameter in parameters.items()
        if name not in UNVARIED_PARAMS and (values := list_option_values(cls, parameter))
    }
    names = list(rng.permutation(list(values_by_name))[: rng.integers(4)])
    names += [
        name for name in values_by_name if parameters[name].default is inspect.Parameter.empty
    ]
    params = {
        str(name): values_by_name[name][rng.integers(len(values_by_name[name]))] for name in names
    }
    if "random_state" in parameters:
        params["random_state"] = 0
    return cls(**params)


def list_option_values(cls, parameter):
    """List values for `parameter`: the strings that its documentation quotes, and some numbers."""
    if parameter.name in OBJECT_VALUES:
        return OBJECT_VALUES[parameter.name]
    if isinstance(parameter.default, bool):
        return [not parameter.default]
    match = re.search(
        rf"^{parameter.name} ?:(.*)((?:\n(?: .*)?)*)", inspect.getdoc(cls) or "", re.MULTILINE
    )
    if match is None:
        return []
    type_line, description = match.groups()
    choices_text = type_line + (description if "str" in type_line else "")
    values = sorted(set(map(ast.literal_eval, re.findall(r"""['"][\w-]+['"]""", choices_text))))
    if re.search(r"\bint", type_line):
        values += [1, 2, 3, 5, 20]
    if "float" in type_line:
        values += [0.02, 0.1, 0.5, 0.9, 3.0]
    if "None" in type_line:
        values.append(None)
    return values
