"""The parameters of compiled dynamics: numbers and arrays that `env.kwargs` may change."""

import keyword
from collections.abc import Mapping
from typing import Any

import numpy as np

from pgrun.errors import UsageError, suggest

_KINDS = {"b": "true or false", "i": "a whole number", "f": "a number"}
_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


def with_changes(defaults: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Each value takes its default's type, so that changing it compiles nothing."""
    for name in changes.keys() - defaults.keys():
        known = suggest(name, defaults) if defaults else "It has none."
        raise UsageError(f"The environment has no parameter {name}. {known}")
    return {
        name: _like(name, default, changes.get(name, default)) for name, default in defaults.items()
    }


def _like(name: str, default: Any, value: Any) -> Any:
    example = np.asarray(default)
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(f"Rename the parameter {name!r}, which cannot be read as an attribute.")
    if example.dtype.kind not in _DTYPES:
        raise UsageError(f"The parameter {name} must be a number, a boolean or an array.")
    dtype: np.dtype[Any] = np.dtype(_DTYPES[example.dtype.kind])
    if example.ndim and dtype.kind == "b":  # Numba's records cannot hold an array of those
        dtype = np.dtype(np.int64)
    try:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            typed = given.astype(dtype)
        fits = given.dtype.kind in _DTYPES and given.ndim == example.ndim and (typed == given).all()
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        each = f"a {example.ndim}-dimensional list, each item " * bool(example.ndim)
        raise UsageError(
            f"env.kwargs.{name} must be {each}{_KINDS[dtype.kind]}, as its default is."
        )
    typed.flags.writeable = False
    return typed if typed.ndim else typed.item()


def as_record(values: Mapping[str, Any]) -> np.ndarray:
    """One NumPy record, whose fields compiled code reads as attributes."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    dtype = np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True)
    return np.array([tuple(arrays.values())], dtype)
