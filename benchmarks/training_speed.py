"""Transitions trained on per second: uwcql beside the CQL of d3rlpy and of TorchRL, on the same data and cores.

Run it with `make benchmark` on an idle machine. The contenders take turns, each in a fresh process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import tomli_w

from uwcql.support import defaults
from uwcql.trainer import load_dataset
from uwcql.trainer.algorithms.recipes import parse_config

NUDGED = {"nudge_size": 30, "model_share": 0}
# Each takes a few seconds.
OURS = {
    "uwcql, `--algo cql`, float32": {"algo": "cql", "precision": "float32", "steps": 250},
    "uwcql, `--algo cql`": {"algo": "cql", "steps": 500},
    "uwcql, nudged, float32": NUDGED | {"precision": "float32", "steps": 1000},
    "uwcql, nudged": NUDGED | {"steps": 1500},
}
PEERS = {"d3rlpy": "d3rlpy_cql.py", "TorchRL": "torchrl_cql.py"}
PEER_STEPS = {"eager": 80, "compiled": 80, "compiled-bfloat16": 200}
PEER_WARM_UP = 10
# Keeping freed memory in glibc's heap makes the peers faster, so they get this setting. uwcql runs as installed.
PEER_TUNING = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def run(*command: object, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {}))
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def write_flat_file(source: str, path: Path) -> None:
    dataset = load_dataset(source)
    timeouts = np.zeros_like(dataset.terminals)
    timeouts[dataset.episodes.last_rows] = True
    with h5py.File(path, "w") as file:
        for name in ("observations", "actions", "rewards", "next_observations", "terminals"):
            file[name] = getattr(dataset, name)
        file["timeouts"] = timeouts & ~dataset.terminals


def our_rate(dataset_file: Path, settings: dict[str, object], device: str) -> float:
    """From the log of a real `uwcql train`, less its first interval."""
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "settings.toml"), Path(folder, "run")
        config.write_text(tomli_w.dumps(settings | {"device": device, "log_every": 50}))
        run(sys.executable, "-m", "uwcql.cli", "train", dataset_file, "--config", config, "--out", out)
        first, *_, last = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return parse_config(settings).batch_size * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def peer_rate(dataset_file: Path, python: str, script: str, mode: str) -> float:
    arguments = (Path(__file__).with_name(script), dataset_file, PEER_STEPS[mode], PEER_WARM_UP, mode)
    return float(run(python, *arguments, env=PEER_TUNING).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="the Python of an environment with d3rlpy and TorchRL")
    parser.add_argument("--dataset", default=defaults.BUILTIN_DATASET)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cuda", action="store_true", help="also time uwcql on the GPU; the peers stay on the CPU")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.hdf5")
        write_flat_file(options.dataset, data)
        contenders = {
            f"{peer}, {mode}": partial(peer_rate, data, options.peers_python, script, mode)
            for peer, script in PEERS.items()
            for mode in PEER_STEPS
        }
        peers = list(contenders)
        for name, settings in OURS.items():
            contenders[name] = partial(our_rate, data, settings, "cpu")
            if options.cuda and "precision" not in settings:
                contenders[f"{name}, CUDA"] = partial(our_rate, data, settings, "cuda")
        rounds = [[measure() for measure in contenders.values()] for _ in range(options.rounds)]

    rates = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    fastest_peer = max(medians[name] for name in peers)
    print("| trainer | transitions a second (median) | range | times d3rlpy, eager | times the fastest peer |")
    print("|---|---|---|---|---|")
    for name, median in medians.items():
        ratios = f"{median / medians['d3rlpy, eager']:.1f} | {median / fastest_peer:.1f}"
        print(f"| {name} | {median:,.0f} | {min(rates[name]):,.0f} to {max(rates[name]):,.0f} | {ratios} |")


if __name__ == "__main__":
    main()
