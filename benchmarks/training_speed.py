"""Transitions trained on per second: uwcql's default recipe beside d3rlpy's CQL, on the same data and cores.

Run it with `make benchmark` on an idle machine. The contenders take turns, each in a fresh process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from uwcql.protos import defaults
from uwcql.trainer import load_dataset
from uwcql.trainer.config import TrainConfig

UWCQL_STEPS = 2250
D3RLPY_STEPS, D3RLPY_WARM_UP = 200, 20
# Keeping freed memory in glibc's heap makes d3rlpy faster, so it gets this setting. uwcql runs as installed.
D3RLPY_TUNING = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def run(*command: object, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {}))
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def write_flat_file(source: str, path: Path) -> None:
    dataset = load_dataset(source)
    timeouts = np.zeros_like(dataset.terminals)
    timeouts[np.cumsum(dataset.episode_lengths) - 1] = True
    with h5py.File(path, "w") as file:
        for name in ("observations", "actions", "rewards", "next_observations", "terminals"):
            file[name] = getattr(dataset, name)
        file["timeouts"] = timeouts & ~dataset.terminals


def uwcql_rate(dataset_file: Path, settings: str) -> float:
    """From the log of a real `uwcql train`, less its first interval."""
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "settings.toml"), Path(folder, "run")
        config.write_text(f"steps = {UWCQL_STEPS}\ndevice = 'cpu'\n{settings}")
        run(sys.executable, "-m", "uwcql.cli", "train", dataset_file, "--config", config, "--out", out)
        first, *_, last = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return TrainConfig().batch_size * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def d3rlpy_rate(dataset_file: Path, python: str) -> float:
    script = Path(__file__).with_name("d3rlpy_cql.py")
    return float(run(python, script, dataset_file, D3RLPY_STEPS, D3RLPY_WARM_UP, env=D3RLPY_TUNING).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy-python", required=True, help="the Python of an environment that has d3rlpy")
    parser.add_argument("--dataset", default=defaults.BUILTIN_DATASET)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.hdf5")
        write_flat_file(options.dataset, data)
        contenders = {
            "d3rlpy CQL": lambda: d3rlpy_rate(data, options.d3rlpy_python),
            "uwcql, default recipe": lambda: uwcql_rate(data, ""),
            "uwcql, float32": lambda: uwcql_rate(data, "precision = 'float32'"),
            "uwcql, penalty on every row": lambda: uwcql_rate(data, "penalized_share = 1"),
        }
        rounds = [[measure() for measure in contenders.values()] for _ in range(options.rounds)]

    peer = statistics.median(rates[0] for rates in rounds)
    print("| trainer | transitions a second (median) | range | times d3rlpy |\n|---|---|---|---|")
    for name, rates in zip(contenders, zip(*rounds, strict=True), strict=True):
        median = statistics.median(rates)
        print(f"| {name} | {median:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {median / peer:.1f} |")


if __name__ == "__main__":
    main()
