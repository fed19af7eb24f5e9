"""Time, memory and score of the default recipe on one dataset, through the commands that users type.

python benchmarks/whole_job.py DATASET [--seed N] [--keep FOLDER]
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uwcql.trainer import load_dataset

UWCQL = (sys.executable, "-m", "uwcql.cli")
# Neither `uwcql evaluate`'s default seeds nor those of training's own evaluations, so no tuning has seen them.
FIRST_EVALUATION_SEED = 5000


def timed(*arguments: object) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run([*UWCQL, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout
    return round(time.perf_counter() - started, 1), output


def measure(dataset: str, seed: int, folder: Path) -> dict[str, object]:
    run, policy = folder / "run", folder / "policy.onnx"
    train_seconds, _ = timed("train", dataset, "--out", run, "--seed", seed)
    train_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024  # Linux counts in KiB
    export_seconds, _ = timed("export", run, "--out", policy)
    serve = [*UWCQL, "serve", policy, "--port", "0", "--metrics-port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r" on (\S+),", server.stdout.readline())[1]
            evaluate_seconds, output = timed("evaluate", address, "--seed", FIRST_EVALUATION_SEED, "--json")
        finally:
            server.terminate()
    started = time.perf_counter()
    transitions = len(load_dataset(dataset).rewards)
    load_seconds = round(time.perf_counter() - started, 2)
    return {
        "transitions": transitions,
        "load_seconds": load_seconds,
        "train_seconds": train_seconds,
        "train_megabytes": train_megabytes,
        "export_seconds": export_seconds,
        "evaluate_seconds": evaluate_seconds,
        **json.loads(output),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--seed", type=int, default=0, help="the training seed")
    parser.add_argument("--keep", type=Path, help="a folder to keep the run and the policy in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(options.dataset, options.seed, options.keep or Path(folder))))


if __name__ == "__main__":
    main()
