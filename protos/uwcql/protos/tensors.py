"""NumPy arrays to and from the wire."""

import math

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.errors import PolicyError, first_line
from uwcql.protos.packed_pb2 import PackedTensor

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]


def as_floats(values: object, name: str) -> Floats:
    if type(values) is np.ndarray and values.dtype == np.float32:
        return values
    if isinstance(values, dict):
        raise PolicyError(f"The {name} must be an array of numbers, not a dict.")
    try:
        with np.errstate(over="raise"):
            return np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise PolicyError(f"The {name} is not an array of numbers that fit float32: {first_line(error)}") from None


def write_tensor(tensor: PackedTensor, array: Floats) -> None:
    if array.ndim > 1:
        tensor.shape.extend(array.shape)
    tensor.values = array.tobytes()


def read_tensor(tensor: PackedTensor, name: str) -> Floats:
    try:
        values = np.frombuffer(tensor.values, np.float32)
    except ValueError:
        raise PolicyError(f"The values of the {name} are not a whole number of floats.") from None
    if not (axes := len(tensor.shape)):
        return values
    if axes > 2:
        raise PolicyError(f"The {name} has {axes} axes; send one row, or a batch of rows.")
    shape = tensor.shape[:]
    if math.prod(shape) != values.size:
        raise PolicyError(f"The {name} has {values.size} values, which do not fill its shape {tuple(shape)}.")
    return values.reshape(shape)
