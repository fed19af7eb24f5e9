"""How well `estimate` ranks policies of mixed quality, and how often its verdict is right, by their true rollouts.

python benchmarks/estimates.py FOLDER DATASET [--env ID] [--episodes N] [--also POLICY.onnx ...]

The policies are kept in FOLDER, so a second call goes on from there. `--also` adds some, such as a default run's.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from uwcql.evaluator import evaluate
from uwcql.serving import LocalPolicy
from uwcql.trainer import estimate, export, train

NUDGED = {"nudge_size": 30, "one_route": False}  # the recipe of release 0.1.0
POLICIES = {
    "bc-20": {"algo": "bc", "steps": 20},
    "bc-60": {"algo": "bc", "steps": 60},
    "bc-200": {"algo": "bc", "steps": 200},
    "bc-2000": {"algo": "bc", "steps": 2000},
    "bc-narrow": {"algo": "bc", "steps": 1000, "actor_width": 8},
    "bc-of-the-best": {"algo": "bc", "steps": 2000, "return_preference": 12},
    "td3bc-1000": {"algo": "td3bc", "steps": 1000},
    "td3bc-untied": {"algo": "td3bc", "steps": 500, "cloning_weight": 0.001},
    "nudged-500": NUDGED | {"steps": 500},
    "nudged-2500": NUDGED | {"steps": 2500},
    "nudged-recklessly": NUDGED | {"steps": 1000, "nudge_size": 1000},
    "released": NUDGED | {"history": 0},
}
# Only the actions matter here, so the runs fit no ensemble, and hardly a detector.
SHARED = {"seed": 7, "evaluation_episodes": 0, "model_share": 0, "dynamics_steps": 1, "calibration_steps": 0}
FIRST_SEED = 70_000


def mixed_policies(folder, dataset, **settings):
    paths = [folder / f"{name}.onnx" for name in POLICIES]
    for path, own in zip(paths, POLICIES.values(), strict=True):
        if not path.exists():
            export(train(dataset, out=path.with_suffix(""), resume=True, **SHARED | settings | own), path)
    return paths


def print_comparison(paths, dataset, true_gain):
    """`true_gain(path)` is how much more than the log the policy really earns, as a share of the log's."""
    started = time.perf_counter()
    estimates = estimate(paths, dataset)
    seconds = time.perf_counter() - started
    gains = np.array([true_gain(path) for path in paths])
    guesses = np.array([(each.value - each.behaviour_value) / abs(each.behaviour_value) for each in estimates])
    verdicts = np.array([each.verdict for each in estimates])

    print("| policy | true gain | estimated | support | verdict |\n|---|---|---|---|---|")
    for index in np.argsort(-gains):
        shares = f"{gains[index]:+.0%} | {guesses[index]:+.0%} | {estimates[index].support:.0%}"
        print(f"| {paths[index].stem} | {shares} | {verdicts[index]} |")
    print(f"\nrank correlation: {np.corrcoef(gains.argsort().argsort(), guesses.argsort().argsort())[0, 1]:.2f}")
    for name, among, verdict in (
        ("over 3% worse", gains < -0.03, "better"),
        ("10% better", gains >= 0.1, "better"),
        ("over 3% better", gains > 0.03, "worse"),
    ):
        print(f"{name}, and called {verdict}: {(verdicts[among] == verdict).sum()} of {among.sum()}")
    print(f"seconds for all {len(paths)}: {seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("dataset")
    parser.add_argument("--env")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--also", type=Path, nargs="+", default=[])
    options = parser.parse_args()

    def true_gain(path):
        earned = evaluate(LocalPolicy(path), options.episodes, options.env, FIRST_SEED)
        return (earned.mean_return - earned.dataset_return) / abs(earned.dataset_return)

    paths = mixed_policies(options.folder, options.dataset, env=options.env)
    print_comparison([*paths, *options.also], options.dataset, true_gain)


if __name__ == "__main__":
    main()
