"""How well `estimate` ranks policies of mixed quality, against their true rollouts.

python benchmarks/estimates.py FOLDER DATASET ...

The policies and results are kept in FOLDER, so a second call goes on from there.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np

from uwcql.evaluator.rollout import roll_out
from uwcql.serving import LocalPolicy
from uwcql.trainer import estimate, export, train

POLICIES = {
    "bc-40": {"algo": "bc", "steps": 40},
    "bc-300": {"algo": "bc", "steps": 300},
    "bc-3000": {"algo": "bc", "steps": 3000},
    "td3bc-2000": {"algo": "td3bc", "steps": 2000},
    "uwcql-1500": {"steps": 1500},
    "uwcql-1500-reckless": {"steps": 1500, "nudge_size": 1000},
    "uwcql": {"seed": 0},
}
# Only the actions matter here, so the detector is hardly fitted.
SHARED = {"seed": 7, "threads": 1, "evaluation_episodes": 0, "dynamics_steps": 1, "calibration_steps": 1}
SEEDS = range(70_000, 70_020)


def measure(folder, dataset, settings):
    path, result_file = folder.with_suffix(".onnx"), folder.with_suffix(".json")
    if not result_file.exists():
        if not path.exists():
            export(train(dataset, out=folder, resume=True, **SHARED | settings), path)
        started = time.perf_counter()
        result = asdict(estimate(path, dataset)) | {"seconds": time.perf_counter() - started}
        policy, weights = LocalPolicy(path), result["discount"] ** np.arange(result["horizon"])
        episodes = list(roll_out(policy.card.environment, SEEDS, lambda rows, _: policy.act(rows).action))
        result["true_value"] = np.mean(
            [sum(map(np.multiply, episode.rewards, weights, strict=False)) for episode in episodes]
        )
        result["true_return"] = np.mean([episode.total_reward for episode in episodes])
        result_file.write_text(json.dumps(result))
    return json.loads(result_file.read_text())


def rank_correlation(results, truth):
    ranks = [np.argsort(np.argsort([result[key] for result in results])) for key in ("value", truth)]
    return np.corrcoef(ranks)[0, 1]


def print_results(tasks):
    """A summary of all datasets, and then a table for each. `tasks` maps each to its results, in `POLICIES`' order."""
    summaries = {
        "**rank correlation with the true value**": lambda results: (
            f"**{rank_correlation(results, 'true_value'):.2f}**"
        ),
        "with the undiscounted return": lambda results: f"{rank_correlation(results, 'true_return'):.2f}",
        f"intervals that hold the true value, of {len(POLICIES)}": lambda results: sum(
            each["value_interval"][0] <= each["true_value"] <= each["value_interval"][1] for each in results
        ),
        "value of the logged behaviour": lambda results: f"{results[0]['behaviour_value']:.0f}",
        "seconds, at most": lambda results: f"{max(each['seconds'] for each in results):.0f}",
    }
    print(f"| measure | {' | '.join(tasks)} |\n|---|{'---|' * len(tasks)}")
    for name, summarize in summaries.items():
        print(f"| {name} |", *(f"{summarize(results)} |" for results in tasks.values()))
    for task, results in tasks.items():
        print(f"\n### {task}\n\n| policy | estimate | true value | support |\n|---|---|---|---|")
        for name, result in zip(POLICIES, results, strict=True):
            print(f"| {name} | {result['value']:z.0f} | {result['true_value']:z.0f} | {result['support']:.0%} |")


def main(root, *datasets):
    with ProcessPoolExecutor(2) as pool:
        tasks = {
            Path(dataset).stem: [
                pool.submit(measure, Path(root, f"{Path(dataset).stem}-{name}"), dataset, settings)
                for name, settings in POLICIES.items()
            ]
            for dataset in datasets
        }
    print_results({task: [future.result() for future in futures] for task, futures in tasks.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
