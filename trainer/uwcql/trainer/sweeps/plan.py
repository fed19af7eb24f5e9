"""From a sweep's TOML file to its jobs. docs/sweeps.md describes the file."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from uwcql.evaluator.environments import given_references
from uwcql.evaluator.evaluation import MAX_EPISODES
from uwcql.protos.errors import UwcqlError
from uwcql.support import defaults
from uwcql.trainer.algorithms import PRESETS
from uwcql.trainer.algorithms.recipes import ALGORITHMS, algorithms_that_read, parse_config, used_settings
from uwcql.trainer.data.readers.lerobot import root_folder
from uwcql.trainer.data.readers.minari_folder import DATASET_ID, data_folder
from uwcql.trainer.data.sources import has_columns
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.settings.parsing import parse_fields, plain_keys, read_settings
from uwcql.trainer.sweeps.job import Job

MAX_RUNS = 10_000
DATASET_FILES = (".hdf5", ".h5", ".npz", ".parquet", ".pq", ".csv", ".csv.gz", ".tsv", ".tsv.gz")
# The settings whose value is a table or a list. For any other, a list is taken for an attempt at a grid, and refused.
COMPOUND_SETTINGS = ("columns", "references", "limits", "max_moves")

type OneOrMore[Item] = Annotated[
    list[Item], BeforeValidator(lambda given: given if isinstance(given, list) else [given]), Field(min_length=1)
]


class Grid(BaseModel):
    """The datasets and seeds to run. The plan sets them, and a variant may set its own."""

    model_config = ConfigDict(extra="forbid")

    datasets: OneOrMore[Annotated[str, Field(min_length=1)]]
    seeds: list[int] = Field([defaults.SEED], min_length=1)  # only a list: `seeds = 3` could mean one or three


class Plan(Grid):
    algorithms: OneOrMore[str] = []
    episodes: int = Field(defaults.EVALUATION_EPISODES, ge=1, le=MAX_EPISODES)
    evaluation_seed: int = Field(defaults.SEED, ge=0)
    settings: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}


def read_jobs(path: Path, out: Path, data: Path, env: str | None) -> list[Job]:
    """The jobs of the plan at `path`. Raises for every mistake that shows without reading a dataset."""
    plan = _parse(Plan, read_settings(path), path)
    shared = plain_keys(plan.settings, path)
    variants = {_plain_name(name): plain_keys(settings, path) for name, settings in plan.variants.items()}
    if len(variants) < len(plan.variants):
        raise UwcqlError(f"{path} gives one variant twice, in different spellings.")
    names = list(dict.fromkeys([*map(_plain_name, plan.algorithms), *variants])) or [parse_config({}).algo]

    rows: list[tuple[str, str, int, dict[str, Any]]] = []
    unread = set(shared)
    for name in names:
        own = variants.get(name, {})
        grid = _parse(Grid, {key: own.pop(key, getattr(plan, key)) for key in Grid.model_fields}, path)
        settings = _settings(name, shared, own, name in variants)
        unread -= settings.keys()
        datasets = dict.fromkeys(source for entry in grid.datasets for source in _sources(entry, data))
        if len(rows) + len(datasets) * len(grid.seeds) > MAX_RUNS:
            raise UwcqlError(f"{path} asks for more than the limit of {MAX_RUNS:,} runs.")
        rows += [(name, source, seed, settings) for source in datasets for seed in dict.fromkeys(grid.seeds)]

    if unread:
        raise UwcqlError(f"{path}: none of its algorithms reads the setting {min(unread)}. Leave it out.")
    given_columns = {source for _, source, _, settings in rows if settings.get("columns")}
    if given_columns and not any(map(has_columns, given_columns)):
        raise UwcqlError(f"{path}: none of the datasets that are given `columns` is a table. Leave it out.")
    labels = _labels({source for _, source, _, _ in rows})
    return [
        Job(
            dataset=labels[source],
            algorithm=name,
            folder=out.resolve() / "runs" / labels[source] / name / f"seed-{seed}",
            settings=_run_settings(settings, source, seed),
            env=env,
            episodes=plan.episodes,
            evaluation_seed=plan.evaluation_seed,
            data_changed=Path(source).stat().st_mtime_ns if Path(source).is_absolute() else None,
        )
        for name, source, seed, settings in rows
    ]


def _run_settings(settings: dict[str, Any], source: str, seed: int) -> dict[str, Any]:
    config = parse_config({"threads": 1, **settings, "dataset": source, "seed": seed})
    given_references(config.references)  # raises if they are in the wrong order
    if config.columns and not has_columns(source):  # a plan may mix tables with other datasets
        config = config.model_copy(update={"columns": None})
    return used_settings(config)


def _parse[Table: Grid](model: type[Table], table: dict[str, Any], path: Path) -> Table:
    if misplaced := table.keys() & TrainConfig.model_fields.keys() - {"dataset", "seed", "algo"}:
        raise UwcqlError(
            f"{path}: {min(misplaced)} is a setting of a run, so it belongs under [settings] or a variant."
        )
    return parse_fields(model, table, path)


def _plain_name(name: str) -> str:
    """The name in lower case or, for an algorithm, in its usual spelling: `TD3+BC` becomes `td3bc`."""
    recipes = {recipe.replace("-", ""): recipe for recipe in ALGORITHMS}
    return recipes.get(re.sub(r"[-+_ ]", "", name.lower()), name.lower())


def _settings(name: str, shared: dict[str, Any], own: dict[str, Any], is_variant: bool) -> dict[str, Any]:
    """A variant's own settings, over the shared ones that its recipe reads."""
    if name not in ALGORITHMS and not is_variant:
        raise UwcqlError(
            f"There is no algorithm {name!r}. Choose from {', '.join(ALGORITHMS)}, or add [variants.NAME]."
        )
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise UwcqlError(f"The variant {name!r} names a folder, so use up to 100 letters, digits and . + - _ only.")
    for key, value in (shared | own).items():
        if key in ("dataset", "seed", *Plan.model_fields):
            listed = key if key in Plan.model_fields else f"{key}s"
            raise UwcqlError(f"{key} is not a setting of a run. Put `{listed}` above the first [table] of the plan.")
        if isinstance(value, dict | list) and key not in COMPOUND_SETTINGS:
            raise UwcqlError(
                f"In {name}, {key} must be one value. Give each value a variant, and quote a name that has a dot, "
                'as in [variants."rate-0.001"].'
            )
    if choosers := shared.keys() & {"algo", "preset"}:
        raise UwcqlError(f"{min(choosers)} cannot be set for all runs. List `algorithms`, or set it in a variant.")
    if name in ALGORITHMS:
        own = {"preset" if name in PRESETS else "algo": name} | own
    recipe = parse_config(own).recipe
    if name in ALGORITHMS and recipe != name:
        raise UwcqlError(f"The variant {name} is set to train {recipe}, which would mislabel it. Give it another name.")
    return {key: value for key, value in shared.items() if recipe in algorithms_that_read(key)} | own


def _sources(entry: str, data: Path) -> list[str]:
    """The datasets that one entry of `datasets` stands for: absolute paths, or a Minari id."""
    path = data.expanduser() / Path(entry).expanduser()
    if path.is_dir() and not _is_dataset(path):
        paths = list(filter(_is_dataset, path.iterdir()))
    elif path.exists():
        paths = [path]
    elif named := [file for suffix in DATASET_FILES if (file := Path(f"{path}{suffix}")).is_file()]:
        paths = named
    elif DATASET_ID.fullmatch(entry):
        return [entry]
    else:
        matches = glob.glob(str(Path(entry).expanduser()), root_dir=data.expanduser())  # noqa: PTH207 (may be absolute)
        paths = [data.expanduser() / match for match in matches]
    if not paths:
        raise UwcqlError(f"No dataset matches {path}. Paths start from --data, or else from the working folder.")
    return sorted(os.path.abspath(path) for path in paths)  # noqa: PTH100 (a link keeps its own name)


def _is_dataset(path: Path) -> bool:
    """Whether `path` is a Minari or LeRobot folder, or a file with a dataset's suffix.

    Hidden files do not count: macOS leaves a `._log.csv` beside `log.csv` on other systems' disks.
    """
    if path.is_dir():
        return bool(data_folder(path) or root_folder(path))
    return path.name.lower().endswith(DATASET_FILES) and not path.name.startswith(".")


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _labels(sources: set[str]) -> dict[str, str]:
    """Each source's name in the tables: a file's stem, a folder's name, or the Minari id itself."""
    owners: dict[str, str] = {}
    for source in sorted(sources):
        path = Path(source)
        label = source if not path.is_absolute() else _stem(path) if path.is_file() else path.name
        if label in owners:
            raise UwcqlError(f"{owners[label]} and {source} would share the name {label}. Rename or link one of them.")
        owners[label] = source
    return {source: label for label, source in owners.items()}
