"""Run one step of the audit, and keep its refusal or its warnings for the report."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """The result of a step, which is None if it could not run, and what the reader must know."""

    result: Any
    notes: tuple[str, ...] = ()


def run_step(step: Callable[[], Any]) -> Outcome:
    """Call `step`. Its warnings become notes, as does the message with which it refuses."""
    with warnings.catch_warnings(record=True) as caught:
        # Only the warnings about a result are kept, however the user filters them.
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning)
        warnings.filterwarnings("ignore", module=r"(sklearn|scipy|numpy|pandas|joblib)\.")
        try:
            result = step()
        except (TypeError, ValueError) as error:
            return Outcome(None, (str(error),))
    return Outcome(result, tuple(dict.fromkeys(str(warning.message) for warning in caught)))
