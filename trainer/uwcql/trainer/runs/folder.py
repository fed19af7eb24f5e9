"""Finding, locking, writing and reading a run's folder."""

import json
import logging
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import tomli_w
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from uwcql.protos.card import card_from_json, card_to_json
from uwcql.protos.errors import UwcqlError, first_line
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.support import defaults
from uwcql.support.atomic_files import is_free, staged
from uwcql.support.out_of_memory import raise_if_out_of_memory
from uwcql.trainer.algorithms.agent import Agent
from uwcql.trainer.algorithms.recipes import ALGORITHMS, algorithms_that_read, parse_config, used_settings
from uwcql.trainer.runs.kept_data import KeptData
from uwcql.trainer.runs.last_trained import is_of_a_sweep, last_trained, note_trained
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.settings.parsing import FORMAT_KEY, read_settings

logger = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 3
# For each version, the settings that it added, with the values that runs of earlier versions behave by.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"history": 0},
    3: {"one_route": False, "model_share": 0.0, "imagined_share": 0.0},
}

CONFIG = defaults.RUN_SETTINGS
CARD = "card.json"
KEPT_DATA = "sample.safetensors"
CHECKPOINT = "checkpoint.safetensors"
DYNAMICS = "dynamics.safetensors"
ENSEMBLE = "ensemble"
JUDGEMENT = "judgement.json"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
DIVERGED = "diverged.txt"
LOCK = ".uwcql.lock"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    seconds: float
    tensors: dict[str, Tensor]

    def load_into(self, module: nn.Module, prefix: str = "") -> None:
        """Fill `module` from the tensors whose names are its own, after `prefix`."""
        try:
            module.load_state_dict({name: self.tensors[prefix + name] for name in module.state_dict()})
        except KeyError, RuntimeError:
            raise UwcqlError(f"The run's checkpoint does not match its {CONFIG} and {CARD}.") from None


@dataclass(frozen=True)
class RunFolder:
    """A folder that holds a run, or is to. The checkpoint is written last, so a folder that has one is a whole run."""

    path: Path

    @classmethod
    def named_after(cls, name: str) -> Self:
        stem = "".join(letter if letter.isalnum() else "-" for letter in name)[-60:]
        path = first = Path(defaults.RUNS_FOLDER, f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
        copy = 1
        while path.exists():
            copy += 1
            path = first.with_name(f"{first.name}-{copy}")
        return cls(path)

    @classmethod
    def newest(cls) -> Self:
        """The run that was trained last: one under ./runs, or one elsewhere that the working folder has noted."""
        root = Path(defaults.RUNS_FOLDER)
        checkpoints = sorted(root.glob(f"*/**/{CHECKPOINT}"), key=lambda path: -path.stat().st_mtime_ns)
        folders = [path.parent for path in checkpoints if not is_of_a_sweep(path.parent)]
        times = {folder: cls(folder)._saved_at() for folder in folders} | last_trained()
        runs = [cls(folder) for folder in sorted(times, key=lambda folder: -times[folder])]
        if not (newest := next((run for run in runs if run.exists()), None)):
            raise UwcqlError(f"There is no run under ./{root}. Name one, or start with `uwcql train`.")
        if newest != runs[0]:
            gone = f"The run that was trained last, {runs[0].path}, is no longer there"
            # One under ./runs was deleted or renamed. One elsewhere may be on a disk that is not mounted.
            if not runs[0].path.resolve().is_relative_to(root.resolve()):
                raise UwcqlError(f"{gone}. Name its new place, or another run, such as {newest.path}.")
            logger.warning("%s, so the newest is %s.", gone, newest.path)
        return newest

    def exists(self) -> bool:
        return (self.path / CHECKPOINT).is_file()

    def resume_command(self, env: str | None = None) -> str:
        return shlex.join(["uwcql", "train", "--resume", "--out", str(self.path), *(["--env", env] if env else [])])

    def check_free(self) -> None:
        if self.exists():
            raise UwcqlError(f"{self.path} already holds a run. Go on with --resume, or choose another --out.")
        # A lock with no checkpoint is what a run leaves if it is killed as it starts.
        if not is_free(self.path) and not (self.path / LOCK).exists():
            raise UwcqlError(f"{self.path} exists and is not an empty folder. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            held = FileLock(self.path / LOCK).acquire(blocking=False)
        except Timeout:
            raise UwcqlError(f"Another process is training in {self.path}.") from None
        with held:
            yield
            note_trained(self.path)  # resuming a finished run saves nothing

    def create(self, config: TrainConfig, card: ModelCard, data: KeptData, first: Checkpoint) -> None:
        settings = {FORMAT_KEY: RUN_FORMAT_VERSION, **used_settings(config)}
        self.write(CONFIG, tomli_w.dumps(settings).encode())
        self.write(CARD, card_to_json(card).encode())
        self.write(KEPT_DATA, safetensors.torch.save(data.tensors()))
        self.write(METRICS, b"")
        self.save(first)

    def config(self) -> TrainConfig:
        if not self.exists():
            raise UwcqlError(f"{self.path} is not a run folder: it has no {CHECKPOINT}.")
        settings = read_settings(self.path / CONFIG)
        if (version := settings.pop(FORMAT_KEY, None)) not in range(1, RUN_FORMAT_VERSION + 1):
            raise UwcqlError(
                f"{self.path} has run format {version}, and this uwcql reads up to {RUN_FORMAT_VERSION}. Upgrade uwcql."
            )
        recipe = parse_config(settings).recipe
        for added_in, added in ADDED_SETTINGS.items():
            if version < added_in:
                settings |= {name: value for name, value in added.items() if recipe in algorithms_that_read(name)}
        return parse_config(settings)

    def card(self) -> ModelCard:
        return card_from_json((self.path / CARD).read_text(encoding="utf-8", errors="replace"), self.path)

    def kept_data(self) -> KeptData:
        try:
            return KeptData.from_tensors(self.read_tensors(KEPT_DATA)[0])
        except KeyError as error:
            raise UwcqlError(f"{self.path / KEPT_DATA} is damaged: it lacks {error}.") from None

    def agent(self) -> Agent:
        """The networks of the last checkpoint, on the CPU."""
        config = self.config()
        agent = Agent(ALGORITHMS[config.recipe], config, self.card()).requires_grad_(False)
        self.checkpoint().load_into(agent, "agent.")
        return agent

    def checkpoint(self) -> Checkpoint:
        tensors, metadata = self.read_tensors(CHECKPOINT)
        return Checkpoint(int(metadata["step"]), float(metadata["seconds"]), tensors)

    def save(self, checkpoint: Checkpoint) -> None:
        metadata = {
            "step": str(checkpoint.step),
            "seconds": str(checkpoint.seconds),
            "saved_at": str(time.time()),
            "metrics_bytes": str((self.path / METRICS).stat().st_size),
        }
        self.write(CHECKPOINT, safetensors.torch.save(checkpoint.tensors, metadata))
        note_trained(self.path)

    def log(self, record: Mapping[str, float | None]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    def logged(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / METRICS).read_text(encoding="utf-8").splitlines()]

    def rewind_log(self) -> None:
        """Drop what was logged after the checkpoint, since resuming logs it again."""
        with (self.path / METRICS).open("ab") as file:
            kept = int(self._checkpoint_metadata()["metrics_bytes"])
            file.truncate(min(kept, file.seek(0, os.SEEK_END)))

    def mark_diverged(self, message: str) -> None:
        self.write(DIVERGED, f"{message}\n".encode())

    def check_not_diverged(self) -> None:
        if (self.path / DIVERGED).exists():
            raise UwcqlError((self.path / DIVERGED).read_text(encoding="utf-8").strip())

    def keep_if_possible(self, name: str, content: bytes) -> None:
        """Write a file that only saves later work. A failure, as on a read-only or full disk, is ignored."""
        with suppress(OSError):
            self.write(name, content)

    def write(self, name: str, content: bytes) -> None:
        with staged(self.path / name) as path:
            path.write_bytes(content)

    def _saved_at(self) -> float:
        """The time in the checkpoint's metadata, which unlike the file's own stays when a run is copied.

        The first release wrote none, so its runs count as the oldest.
        """
        try:
            return float(self._checkpoint_metadata().get("saved_at", 0))
        except UwcqlError:
            return (self.path / CHECKPOINT).stat().st_mtime

    def _checkpoint_metadata(self) -> dict[str, str]:
        with self._opened(CHECKPOINT) as file:
            return file.metadata() or {}

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        with self._opened(name) as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118 (no dict)

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            # By default the tensors would keep the file mapped, and Windows refuses to replace such a file.
            with safe_open(self.path / name, "pt", backend="pread") as file:
                yield file
        except SafetensorError as error:
            raise_if_out_of_memory(error)
            raise UwcqlError(f"{self.path / name} is damaged: {first_line(error)}") from error
