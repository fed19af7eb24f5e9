"""Seconds and peak megabytes of `inspect` on a clean table, and on the same rows as a historian exports them.

python benchmarks/reading.py [--rows 10000000] [--clean-with OTHER_CHECKOUT]

The raw tables have a clock, a column of text and holes, and a formula in place of the reward column.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SENSORS, VALVES = ["TT1.PV", "TT2.PV", "TC1.SP", "TC2.SP", "TT9.OAT"], ["TV1.OP", "TV2.OP"]
CLOCKS = {"ISO": "%Y-%m-%d %H:%M:%S", "day first": "%d/%m/%Y %H:%M:%S"}
COLUMNS = ["--column", "obs=TT*,TC*", "--column", "action=TV*"]
FORMULA = "-abs(`TT1.PV` - `TC1.SP`) - abs(`TT2.PV` - `TC2.SP`) - 0.005 * (`TV1.OP` + `TV2.OP`)"
HOLE_SHARE = 2e-4


def write_tables(folder, rows):
    """In a process of its own, since a child's peak memory starts from its parent's."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    def write(name, columns):
        pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv", pyarrow.csv.WriteOptions(quoting_style="none"))

    rng = np.random.default_rng(0)
    columns = {name: rng.normal(20, 1, rows).round(2) for name in SENSORS}
    columns |= {name: rng.uniform(0, 100, rows).round(1) for name in VALVES}
    write("clean", columns | {"reward": -rng.random(rows).round(3)})
    for name, values in columns.items():
        holes = pa.array(["", "Bad", "I/O Timeout"]).take(rng.integers(3, size=rows))
        columns[name] = pc.if_else(rng.random(rows) < HOLE_SHARE, holes, pa.array(values).cast(pa.string()))
    times = pa.array(np.datetime64("2030-01-01T00:00:00") + 60 * np.arange(rows))
    for name, form in CLOCKS.items():
        write(name, {"Timestamp": pc.strftime(times, form), **columns, "Mode": pa.repeat("AUTO", rows)})


def measured(*arguments, checkout=None):
    """The wall-clock seconds, processor seconds and peak megabytes of the fastest of three runs."""
    parts = [str(part.parent.resolve()) for part in checkout.glob("*/uwcql")] if checkout else []
    environment = os.environ | ({"PYTHONPATH": os.pathsep.join(parts)} if parts else {})
    command, runs = [sys.executable, "-m", "uwcql.cli", "inspect", *arguments, *COLUMNS], []
    for _ in range(3):
        started = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            _, status, usage = os.wait4(run.pid, 0)
        assert status == 0, command
        runs.append((time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024))
    return min(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--clean-with", type=Path, help="a checkout of another version, to compare with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer = multiprocessing.Process(target=write_tables, args=(folder, options.rows))
        writer.start()
        writer.join()
        results = {}
        if options.clean_with:
            results["clean, other version"] = measured(folder / "clean.csv", checkout=options.clean_with)
        results["clean"] = measured(folder / "clean.csv")
        for clock in CLOCKS:
            raw = folder / f"{clock}.csv"
            results[f"raw, {clock}"] = measured(raw, "--column", "time=Timestamp", "--reward", FORMULA)
    first = next(iter(results.values()))[0]
    print("| table | seconds | against the first | processor seconds | peak MB |\n|---|---|---|---|---|")
    for table, (seconds, processor_seconds, megabytes) in results.items():
        print(f"| {table} | {seconds:.2f} | {seconds / first:.2f} | {processor_seconds:.2f} | {megabytes:,} |")


if __name__ == "__main__":
    main()
