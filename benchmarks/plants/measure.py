"""The default recipe on each simulated plant's log, beside the controller that wrote the log.

python benchmarks/plants/measure.py FOLDER [--seeds 0 1]

The logs, runs and policies are kept in FOLDER, so a second call goes on from there.
"""

import argparse
from pathlib import Path

from chlorine import Chlorine
from crane import Crane
from fermenter import Fermenter
from mill import Mill
from plant import cost_and_travel, write_log

from uwcql.serving import LocalPolicy
from uwcql.trainer import export, train
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.runs.judgement import Judgement

PLANTS = (Chlorine, Crane, Mill, Fermenter)


def measure(kind, folder, seed):
    name = kind.__name__.lower()
    log, run, policy = folder / f"{name}.csv", folder / f"{name}-{seed}", folder / f"{name}-{seed}.onnx"
    if not log.exists():
        write_log(kind, log)
    if not policy.exists():
        columns = {"time": "time", "obs": list(kind.sensors), "action": list(kind.actuators)}
        export(train(log, out=run, resume=True, columns=columns, reward=kind.reward, seed=seed), policy)
    episode, judgement = LocalPolicy(policy).episode(), Judgement.of(RunFolder(run))
    cost, travel = cost_and_travel(kind, lambda seen: episode.act(seen).action)
    own_cost, own_travel = cost_and_travel(kind)
    estimate = judgement.estimate
    figures = f"{cost / own_cost:.2f} | {estimate.value / estimate.behaviour_value:.2f} | {travel / own_travel:.1f}"
    print(f"| {name} | {seed} | {figures} | {judgement.kept} | {estimate.verdict} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("Cost and travel are multiples of the logged controller's.\n")
    print("| plant | seed | cost | estimated | travel | kept | verdict |\n|---|---|---|---|---|---|---|")
    for kind in PLANTS:
        for seed in options.seeds:
            measure(kind, options.folder, seed)


if __name__ == "__main__":
    main()
