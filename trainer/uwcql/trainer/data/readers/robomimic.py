"""robomimic's HDF5 files, which have a group for each demonstration, and an array for each quantity observed."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import h5py
import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ObservationField
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers.flat_arrays import from_arrays
from uwcql.trainer.data.readers.hdf5 import join_episodes, read_array
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.wording import first_few


def demo_names(file: h5py.File) -> list[str]:
    """The groups `data/demo_N`, in the order of N."""
    names = file["data"] if isinstance(file.get("data"), h5py.Group) else ()
    numbers = {f"data/{name}": int(match[1]) for name in names if (match := re.fullmatch(r"demo_(\d+)", name))}
    return sorted(numbers, key=numbers.__getitem__)


def read_robomimic(file: h5py.File, name: str, reading: Reading) -> Log:
    """`dones` is not read: it marks success, after which a demonstration goes on, or else merely its last row."""
    demos = [demo for demo in demo_names(file) if len(_stored(file, f"{demo}/actions"))]
    if not demos:
        raise UwcqlError("it has no steps.")
    fields, notes = _observed(file, demos[0])
    arrays = join_episodes(_episodes(file, demos, fields))
    if "rewards" not in arrays and any(f"{demo}/rewards" in file for demo in demos):
        raise UwcqlError(f"{next(demo for demo in demos if f'{demo}/rewards' not in file)} lacks the array rewards.")
    starts = np.flatnonzero(np.roll(arrays["timeouts"], 1))

    def place(row: int) -> str:
        demo = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{demos[demo].removeprefix('data/')} row {row - starts[demo]}"

    log = from_arrays(arrays, name, reading, observation_fields=tuple(fields), period=_period(file["data"]))
    return replace(log, notes=(*notes, *log.notes), place=place)


def _observed(file: h5py.File, demo: str) -> tuple[list[ObservationField], list[str]]:
    """The entries of `obs` that have a row of numbers a step, in sorted order. None if there is only `states`."""
    if not isinstance(group := file.get(f"{demo}/obs"), h5py.Group):
        return [], [] if group else ["It has no obs, so the observations are the simulator's states"]
    entries: dict[str, h5py.Dataset | h5py.Group] = {}
    group.visit_links(lambda path: entries.update({path: group[path]}))
    stored = {path: entries[path] for path in sorted(entries) if isinstance(entries[path], h5py.Dataset)}
    fields = [
        ObservationField(path=path.split("/"), size=math.prod(array.shape[1:]))
        for path, array in stored.items()
        if array.ndim in (1, 2) and array.size and array.dtype.kind in "biuf"
    ]
    others = first_few(sorted(stored.keys() - {"/".join(field.path) for field in fields}), ", ")
    if not fields:
        raise UwcqlError(f"it observes only {others or 'nothing'}. uwcql needs one row of numbers a step, not images.")
    return fields, [f"Left out the observations that are not a row of numbers, such as images: {others}"] * bool(others)


def _episodes(
    file: h5py.File, demos: Sequence[str], fields: Sequence[ObservationField]
) -> Iterator[dict[str, np.ndarray]]:
    entries, widths = ["/" + "/".join(field.path) for field in fields] or [""], dict[str, int]()

    def read(demo: str, key: str, steps: int) -> np.ndarray:
        shape = _stored(file, f"{demo}/{key}").shape
        wanted = steps, widths.setdefault(key.removeprefix("next_"), math.prod(shape[1:]))
        if len(shape) > 2 or (shape[0], math.prod(shape[1:])) != wanted:
            raise UwcqlError(f"{demo}/{key} has shape {shape}, where {wanted} would fit the rest.")
        return read_array(file, f"{demo}/{key}").reshape(wanted)

    for demo in demos:
        keys = {"actions": ["actions"], "observations": [f"obs{entry}" for entry in entries]}
        if not fields and f"{demo}/obs" not in file:
            keys["observations"] = ["states"]
        optional = {"rewards": ["rewards"], "next_observations": [f"next_obs{entry}" for entry in entries]}
        keys |= {name: parts for name, parts in optional.items() if all(f"{demo}/{key}" in file for key in parts)}
        steps = len(file[f"{demo}/actions"])
        yield {name: np.hstack([read(demo, key, steps) for key in parts]) for name, parts in keys.items()}


def _stored(file: h5py.File, key: str) -> h5py.Dataset:
    if not isinstance(array := file.get(key), h5py.Dataset) or not array.shape:
        raise UwcqlError(f"it lacks the array {key}.")
    return array


def _period(data: h5py.Group) -> float:
    """The seconds between steps, if robosuite recorded its rate, and else 0."""
    try:
        return max(0.0, 1 / float(json.loads(data.attrs["env_args"])["env_kwargs"]["control_freq"]))
    except LookupError, TypeError, ValueError, ZeroDivisionError:
        return 0.0
