"""Seconds and peak megabytes of each command, on a tiny table and a large one, and of reading ten million rows.

python benchmarks/commands.py

The tables are logs of a made-up linear plant with 8 sensors and 2 actions, which no tuning has seen.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UWCQL = (sys.executable, "-m", "uwcql.cli")
SCRIPT = Path(__file__).resolve()
TINY, LARGE, HUGE = 2_000, 1_000_000, 10_000_000
EPISODE_STEPS = 200


def write_tables(rows):
    """In a process of its own, since a child's peak memory starts from its parent's."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rng, episodes = np.random.default_rng(0), rows // EPISODE_STEPS
    gains = rng.normal(0, 0.1, (2, 8)).astype("f4")
    actions = rng.uniform(-1, 1, (episodes, EPISODE_STEPS, 2)).astype("f4")
    states = rng.standard_normal((episodes, EPISODE_STEPS, 8), "f4")
    for step in range(1, EPISODE_STEPS):
        states[:, step] = 0.98 * states[:, step - 1] + actions[:, step - 1] @ gains + 0.01 * states[:, step]
    states, actions = states.reshape(rows, -1), actions.reshape(rows, -1)
    rewards, numbers = -np.square(states).sum(1), np.arange(rows)
    columns = {
        f"{name}_{i}": column
        for name, part in (("obs", states), ("action", actions))
        for i, column in enumerate(part.T)
    }
    table = pa.table({"episode": numbers // EPISODE_STEPS, **columns, "reward": rewards})
    pyarrow.csv.write_csv(table, f"{rows}.csv")
    pyarrow.parquet.write_table(table, f"{rows}.parquet")
    ends = numbers % EPISODE_STEPS == EPISODE_STEPS - 1
    np.savez(
        f"{rows}.npz", observations=states, actions=actions, rewards=rewards, terminals=ends & False, timeouts=ends
    )


def measured(*command):
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss // 1024:,} MB"  # Linux counts in KiB


def print_table(sizes, commands):
    print(f"\n| command | {' | '.join(f'{rows:,} rows' for rows in sizes)} |\n|---|{'---|' * len(sizes)}")
    for command in commands:
        cells = [measured(*UWCQL, *command.replace("N", str(rows)).split()) for rows in sizes]
        print(f"| `{command}` | {' | '.join(cells)} |", flush=True)


def main():
    for rows in (TINY, LARGE, HUGE):
        measured(sys.executable, SCRIPT, rows)
    print("--help:", min(measured(*UWCQL, "--help") for _ in range(5)))
    print_table((TINY, LARGE, HUGE), [f"inspect N.{suffix}" for suffix in ("csv", "parquet", "npz")])
    jobs = ["train N.parquet --out N --steps 500", "export N --out N.onnx", "calibrate N.onnx N.parquet"]
    jobs += ["estimate N.onnx N.parquet", "inspect N", "inspect N.onnx", "report N"]
    print_table((TINY, LARGE), jobs)
    print("\n| command | 10 episodes | 1,000 episodes |\n|---|---|---|")
    measured(*UWCQL, "collect", "random", "--env", "InvertedDoublePendulum-v5", "--out", "poles")
    Path("short.toml").write_text("steps = 200\ndynamics_steps = 100\ncalibration_steps = 2000")
    measured(*UWCQL, "train", "poles", "--config", "short.toml")
    measured(*UWCQL, "export")
    for command in ("evaluate policy.onnx", "collect policy.onnx --out poles-N", "report policy.onnx"):
        command += " --episodes N"
        print(
            f"| `{command}` |",
            *(f"{measured(*UWCQL, *command.replace('N', count).split())} |" for count in ("10", "1000")),
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        write_tables(int(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main()
