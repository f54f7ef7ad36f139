"""Type aliases shared by all modules."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
IndexArray: TypeAlias = NDArray[np.intp]
RowIndexer: TypeAlias = IndexArray | list[int] | slice

# A NumPy array or a CSR array.
Matrix: TypeAlias = Any
# Any input that the wrapped estimator accepts: arrays, frames, sparse matrices, documents.
Data: TypeAlias = Any
# scikit-learn and pandas provide no type annotations.
Estimator: TypeAlias = Any
Frame: TypeAlias = Any
