"""NumPy, imported on first use, and the types of its arrays.

A check of a model without data does no arithmetic on arrays, and importing NumPy would be a fifth of its time. The
modules that it loads take `np` from here. All others import NumPy as usual.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Flags", "Floats", "Indices", "np"]

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float64]
    Indices = NDArray[np.intp]
    Flags = NDArray[np.bool_]
else:

    class _NumPy:
        def __getattr__(self, name):
            value = vars(self)[name] = getattr(import_module("numpy"), name)
            return value

    np, Floats, Indices, Flags = _NumPy(), Any, Any, Any
