"""LeRobot's folders, of version 2 and 3: Parquet files that `meta/info.json` describes."""

import glob
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.dataset import check_size
from uwcql.trainer.data.log import Log
from uwcql.trainer.data.readers import tables
from uwcql.trainer.data.readers.array_names import terminals_among
from uwcql.trainer.data.readers.arrow_columns import LONGEST_LIST, holds_lists
from uwcql.trainer.data.readers.cells import holds_numbers
from uwcql.trainer.data.reading import Reading
from uwcql.trainer.data.wording import first_few

_INFO, _USUAL_DATA_PATH = "meta/info.json", "data/{chunk}/{file}.parquet"
_EPISODE, _FRAME = "episode_index", "frame_index"
# For each role, the features of the first of these patterns that any matches.
_FEATURES = {
    "obs": (r"observation\.(environment_)?state", r"state", r"observation\..+"),
    "action": (r"action", r"actions", r"action\..+"),
    "reward": (r"next\.reward", r"reward"),
}


def root_folder(place: Path) -> Path | None:
    """The dataset's folder, if `place` is that or its `info.json`."""
    if place.match(_INFO):
        return place.absolute().parents[1]
    return place if (place / _INFO).is_file() else None


def read_lerobot(folder: Path, reading: Reading) -> Log:
    info = json.loads((folder / _INFO).read_text(encoding="utf-8"))
    if not isinstance(info, dict) or not isinstance(features := info.get("features"), dict):
        raise UwcqlError(f"its {_INFO} has no features. uwcql reads LeRobot's versions 2 and 3.")
    frames = _frames(_data_files(folder, info.get("data_path") or _USUAL_DATA_PATH))
    chosen = {role: _chosen(frames.column_names, patterns) for role, patterns in _FEATURES.items()}
    columns, names = dict[str, Any](), dict[str, list[str]]()
    for feature in frames.column_names:
        parts = _split(frames[feature], feature)
        names[feature] = _column_names(feature, features.get(feature, {}).get("names"), len(parts), [*columns])
        columns |= dict(zip(names[feature], parts, strict=True))

    def spelled_out(wanted: Sequence[str]) -> list[str]:
        return [name for each in wanted for name in (map(glob.escape, names[each]) if each in names else [each])]

    roles = {role: spelled_out(found) for role, found in chosen.items()}
    for role in ("obs", "action"):
        if not (roles[role] or reading.columns.get(role)):
            raise UwcqlError(
                f"it has no feature for {role} that is a row of numbers: it has {first_few([*features], ', ')}."
            )
    columns["terminated"], notes = _terminals(frames)
    roles |= {"episode": [_EPISODE], "step": [_FRAME] * (_FRAME in columns), "truncated": []}
    given = {role: each for role, each in roles.items() if each or role == "truncated"}
    given |= {role: spelled_out(wanted) for role, wanted in reading.columns.items()}
    log = tables.read_frame(pa.table(columns), folder.resolve().name, replace(reading, columns=given))

    if images := [name for name, each in features.items() if each.get("dtype") in ("video", "image")]:
        notes.append(f"Left out the images: {first_few(images, ', ')}")
    if isinstance(total := info.get("total_frames"), int) and total > len(frames):
        notes.append(f"Its files hold only {len(frames):,} of the {total:,} frames that {_INFO} counts")
    period = 1 / fps if isinstance(fps := info.get("fps"), int | float) and fps > 0 else log.rows.period
    return replace(log, rows=replace(log.rows, period=period), notes=(*notes, *log.notes))


def _data_files(folder: Path, data_path: str) -> list[Path]:
    pattern = "*".join(map(glob.escape, re.split(r"(?:\{[^{}]*\})+", data_path)))
    if PurePosixPath(pattern).is_absolute() or ".." in PurePosixPath(pattern).parts:
        raise UwcqlError(f"its data_path {data_path} leads out of its folder.")
    if not (files := sorted(folder.glob(pattern))):
        raise UwcqlError(f"it has no file that matches its data_path, {data_path}.")
    return files


def _frames(files: Sequence[Path]) -> pa.Table:
    """The columns that hold a number or a list of numbers, in the order of the episodes and their frames."""
    parts, values = list[pa.Table](), 0
    for path in files:
        with pyarrow.parquet.ParquetFile(path) as file:
            numeric = [
                field.name for field in file.schema_arrow if holds_numbers(field.type) or holds_lists(field.type)
            ]
            if _EPISODE not in numeric:
                raise UwcqlError(f"{path.name} has no column {_EPISODE}.")
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            values += sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
            check_size(values)
            parts.append(file.read(numeric))
    frames = pa.concat_tables(parts, promote_options="permissive")
    return frames.sort_by([(name, "ascending") for name in (_EPISODE, _FRAME) if name in frames.column_names])


def _chosen(features: Sequence[str], patterns: Sequence[str]) -> list[str]:
    matches = ([name for name in features if re.fullmatch(pattern, name)] for pattern in patterns)
    return sorted(next(filter(None, matches), []), key=lambda name: (name != "observation.state", name))


def _split(cells: pa.ChunkedArray, feature: str) -> list[pa.ChunkedArray]:
    if not holds_lists(cells.type):
        return [cells]
    lengths = pc.list_value_length(cells).drop_null().unique().to_pylist()
    if len(lengths) > 1:
        if any(_chosen([feature], patterns) for patterns in _FEATURES.values()):
            raise UwcqlError(
                f"its feature {feature} has {lengths[0]} values in some frames, and {lengths[1]} in others."
            )
        return []
    return [pc.list_element(cells, index) for index in range(sum(lengths))] if sum(lengths) <= LONGEST_LIST else []


def _column_names(feature: str, listed: Any, size: int, taken: Sequence[str]) -> list[str]:
    """The state's columns have their own names, as a robot reports them. The others' start with their feature's."""
    stem = re.sub(r"^(observation|next)\.|(?<=^action)s$", "", feature).replace(".", "_")
    if isinstance(listed, Mapping):  # as in {"motors": [...]}
        listed = [name for key, each in listed.items() for name in (each if isinstance(each, list) else [key])]
    if isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], list):
        listed = listed[0]
    options = [[stem]] if size == 1 else []
    if isinstance(listed, list) and len(listed) == size and (size > 1 or stem in ("state", "action")):
        options[:0] = [[f"{prefix}{name}" for name in listed] for prefix in ("", f"{stem}_")[stem != "state" :]]
    options += [[f"{prefix}_{index}" for index in range(size)] for prefix in (stem, feature)]
    reserved = {name.lower() for name in taken} | {"terminated"}
    return next(names for names in options if len({name.lower() for name in names} - reserved) == size)


def _terminals(frames: pa.Table) -> tuple[np.ndarray, list[str]]:
    """The last frames that `next.done` flags, but for time limits. It may flag the frames before too."""
    if "next.done" not in frames.column_names or not len(frames):
        return np.zeros(len(frames), bool), []
    episodes, dones = (_split(frames[name], name)[0] for name in (_EPISODE, "next.done"))
    ends = np.diff(episodes.to_numpy(), append=np.inf) != 0
    return terminals_among(dones.cast(pa.bool_()).fill_null(False).to_numpy() & ends, ends)
