"""What a user may name as data, where it is, and what messages call it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from uwcql.protos.errors import UwcqlError, first_line
from uwcql.support import defaults
from uwcql.support.out_of_memory import out_of_memory_cause
from uwcql.trainer.data.collecting import builtin_dataset
from uwcql.trainer.data.readers import lerobot, minari_folder, minari_ids, tables

# A path or an id, arrays by name, or a pandas, Polars or Arrow table.
OneSource = str | Path | Mapping[str, Any] | tables.Frame
# Or several of them, in a list or a tuple.
Source = OneSource | Sequence[OneSource]
_FRAME = "__arrow_c_stream__"


def listed(source: Source) -> list[OneSource]:
    if isinstance(source, str) or not isinstance(source, Sequence):
        return [source]
    if not source:
        raise UwcqlError("The list of datasets is empty.")
    is_plain_data = not any(isinstance(each, str | Path | Mapping) or hasattr(each, _FRAME) for each in source)
    return [cast(OneSource, source)] if is_plain_data else list(source)  # the reader says what is wrong with it


def has_columns(source: OneSource) -> bool:
    """Whether its columns can be given roles by name: it is a table, or LeRobot's folder of tables."""
    is_robots = isinstance(source, str | Path) and lerobot.root_folder(Path(source).expanduser())
    return bool(is_robots) or tables.is_table(source)


def labels(sources: Sequence[OneSource]) -> list[str]:
    """What to call each of several sources: its file's name if that tells it from the others, and else all of it."""
    full = [str(each) if isinstance(each, str | Path) else f"dataset {at}" for at, each in enumerate(sources, 1)]
    short = [Path(label).name or label for label in full]
    return short if len(set(short)) == len(set(full)) else full


def label(source: Source) -> str:
    first, *rest = sources = listed(source)
    if not rest:
        return str(first) if isinstance(first, str | Path) else "the data"
    names = labels(sources)
    return f"{names[0]} with {names[1] if len(rest) == 1 else f'the {len(rest):,} others'}"


@contextmanager
def errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except UwcqlError as error:
        raise UwcqlError(f"Cannot use {name}: {error}") from None
    except Exception as error:  # on damaged files, Minari, h5py and Arrow raise errors of every kind
        if out_of_memory_cause(error):
            raise MemoryError(f"Cannot read {name}: {first_line(error)}") from error
        raise UwcqlError(f"Cannot read {name}, which may be damaged or cut short: {first_line(error)}") from error


def locate(source: OneSource) -> OneSource:
    """The file or folder that a name stands for, collected or downloaded if need be. Data in memory is left as is."""
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    if path.name in (minari_folder.HDF5_FILE, "metadata.json") and minari_folder.data_folder(path.parent):
        return path.parent
    if path.exists():
        return path
    name = str(source).rstrip("/")
    folder = minari_ids.local_folder(name)
    if minari_folder.data_folder(folder):  # Minari opens any name that it has here, even one with no version
        return folder
    if name == defaults.BUILTIN_DATASET:
        return builtin_dataset()
    if not minari_folder.DATASET_ID.fullmatch(name):
        raise UwcqlError(
            f"There is no file or folder {source}, and it is not a Minari id like mujoco/hopper/medium-v0."
        )
    minari_ids.download(name)
    return folder
