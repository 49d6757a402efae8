"""The few operations that NumPy and torch spell differently."""

import sys
from typing import Any

import numpy as np

from tokmap._errors import InputError
from tokmap.pooling.arrays import dtype_name, is_tensor
from tokmap.text.ragged import Array


def library_of(array: Any) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


def zeros(like: Any, shape: tuple[int, ...]) -> Any:
    return like.new_zeros(shape) if is_tensor(like) else np.zeros(shape, like.dtype)


def beside(like: Any, array: Array) -> Any:
    """A NumPy array in the library and on the device of `like`."""
    return library_of(like).as_tensor(array, device=like.device) if is_tensor(like) else array


def cast(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def sum_dtype(array: Any) -> Any:
    library = library_of(array)
    return library.float64 if dtype_name(array.dtype) == "float64" else library.float32


def host_array(name: str, values: Any) -> Array:
    """A NumPy array from an array, a list, or a tensor on any device, with or without gradients."""
    if is_tensor(values):
        values = values.detach().cpu()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        values = values.float() if is_narrow else values  # NumPy has no bfloat16
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be one array or tensor: {error}") from error
