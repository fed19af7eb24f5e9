"""Updates a second of a training with nudges that has two cores to itself, and of two that share them.

Run it on an idle machine; with more cores, under `taskset --cpu-list 0,1`. The set-ups take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = (
    "import sys; from uwcql.trainer import train; "
    "train(out=sys.argv[1], steps=int(sys.argv[2]), threads={threads}, nudge_size=30, model_share=0)"
)
KEEP_THREADS = "from uwcql.trainer.training.loop import TrainingLoop; TrainingLoop._thread_choice = lambda _: None; "
# The program, and how many copies of it run at once.
SET_UPS = {
    "alone, held to two threads": (KEEP_THREADS + TRAIN.format(threads=2), 1),
    "alone, held to one thread": (TRAIN.format(threads=1), 1),
    "alone, choosing its threads": (TRAIN.format(threads=0), 1),
    "the slower of two at once": (TRAIN.format(threads=0), 2),
}


def slowest_rate(program: str, copies: int, steps: int) -> float:
    """From the runs' own logs, periodic evaluation included."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, str(copy)) for copy in range(copies)]
        commands = [[sys.executable, "-c", program, str(run), str(steps)] for run in runs]
        processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
        for process in processes:
            errors = process.communicate()[1]
            if process.returncode:
                sys.exit(errors)
        lasts = [json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) for run in runs]
    return steps / max(last["seconds"] for last in lasts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6000)
    options = parser.parse_args()
    rounds = [[slowest_rate(*set_up, options.steps) for set_up in SET_UPS.values()] for _ in range(options.rounds)]
    baseline = statistics.median(rates[0] for rates in rounds)
    print("| training | updates a second (median) | range | share of the first row |\n|---|---|---|---|")
    for name, rates in zip(SET_UPS, zip(*rounds, strict=True), strict=True):
        median = statistics.median(rates)
        print(f"| {name} | {median:.0f} | {min(rates):.0f} to {max(rates):.0f} | {median / baseline:.0%} |")


if __name__ == "__main__":
    main()
