"""Latency of one policy file: in process, in a call, and on a stream, from one Python client over loopback.

python benchmarks/serving_latency.py policy.onnx
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from uwcql.client import PolicyClient
from uwcql.serving import LocalPolicy

ROWS_AND_REPEATS = ((1, 5000), (10, 2000), (256, 200), (4096, 20))


def latency(act: Callable[[np.ndarray], object], observations: np.ndarray, repeats: int) -> str:
    seconds = []
    for _ in range(repeats + repeats // 10):
        started = time.perf_counter()
        act(observations)
        seconds.append(time.perf_counter() - started)
    return "{:.2f} / {:.2f}".format(*1000 * np.percentile(seconds[-repeats:], [50, 99]))


def main(policy_file: str) -> None:
    local = LocalPolicy(policy_file)
    serve = [sys.executable, "-m", "uwcql.cli", "serve", policy_file, "--port", "0", "--metrics-port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r" on (\S+),", server.stdout.readline())[1]
            print("| rows | in process, p50 / p99 ms | call | stream |\n|---|---|---|---|")
            with PolicyClient(address) as client, client.episode() as episode:
                for rows, repeats in ROWS_AND_REPEATS:
                    batch = np.random.default_rng(0).standard_normal((rows, local.card.observation_size))
                    observations = batch[0] if rows == 1 else batch
                    cells = [latency(way.act, observations, repeats) for way in (local, client, episode)]
                    print(f"| {rows} | {' | '.join(cells)} |")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
