"""The checks of a request's arrays, which a local policy and the server share."""

import numpy as np

from uwcql.protos import limits
from uwcql.protos.errors import PolicyError
from uwcql.protos.tensors import Floats


def as_rows(array: Floats, name: str, size: int) -> Floats:
    """Check that `array` is one row or a batch of `size` finite values a row, and return it as a batch."""
    if array.ndim not in (1, 2) or array.shape[-1] != size or not array.size:
        raise PolicyError(f"The {name} has shape {array.shape}, but the model takes ({size},) or (rows, {size}).")
    if array.size > limits.MAX_ROWS * size:
        raise PolicyError(
            f"The request has {len(array)} rows, and the limit is {limits.MAX_ROWS}.", "RESOURCE_EXHAUSTED"
        )
    if not all_finite(array):
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        kind = "NaN" if np.isnan(array[*index]) else "infinity"
        raise PolicyError(f"The {name} has {kind} at index {index}; every value must be finite.")
    return array if array.ndim == 2 else array[None]


def actions_for(observations: Floats, actions: Floats, name: str, size: int) -> Floats:
    """Check `actions` like `as_rows`, and that there is one for each row of `observations`."""
    rows = as_rows(actions, name, size)
    if len(rows) != len(observations):
        raise PolicyError(f"Each observation needs one {name}, but there are {len(observations)} and {len(rows)}.")
    return rows


def all_finite(array: Floats) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # on one row, several times faster than `all`
