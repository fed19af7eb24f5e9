"""The table and the picture of docs/benchmarks/paper.md, from a finished sweep of paper.toml.

python benchmarks/paper_curves.py sweeps/paper --out docs/benchmarks/paper.png
"""

import argparse
import csv
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from uwcql.trainer.runs.folder import RunFolder

NAMES = {"paper": "UWCQL, paper preset", "cql": "CQL", "fisher-brc": "Fisher-BRC", "td3bc": "TD3+BC"}
# Table 2 of Wang, Liu and Wu (2024): D4RL's datasets, a million updates, and four seeds.
PUBLISHED = {
    "halfcheetah": {"paper": 51.6, "cql": 37.3, "fisher-brc": 41.9, "td3bc": 47.3},
    "walker2d": {"paper": 72.4, "cql": 63.6, "fisher-brc": 76.4, "td3bc": 72.0},
}
LATE_EVALUATIONS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--out", type=Path, default=Path("paper.png"))
    arguments = parser.parse_args()
    with (arguments.sweep / "results.csv").open(encoding="utf-8-sig") as file:
        results = list(csv.DictReader(file))

    figure = Figure((11, 5), layout="constrained")
    panels = figure.subplots(len(PUBLISHED), len(NAMES), sharex=True, sharey="row")
    print("| dataset | algorithm | score | the paper | difference | last five evaluations |\n" + "|---" * 6 + "|")
    for (robot, published), row in zip(PUBLISHED.items(), panels, strict=True):
        for (algorithm, name), axes in zip(NAMES.items(), row, strict=True):
            [result] = [
                each for each in results if each["dataset"].startswith(robot) and each["algorithm"] == algorithm
            ]
            run = RunFolder(arguments.sweep / "runs" / result["dataset"] / algorithm / f"seed-{result['seed']}")
            curve = {line["step"] / 1000: line["normalized_score"] for line in run.logged() if "mean_return" in line}
            score, theirs, values = float(result["score"]), published[algorithm], list(curve.values())
            late = statistics.fmean(values[-LATE_EVALUATIONS:])
            print(f"| {result['dataset']} | {name} | {score:.1f} | {theirs} | {score - theirs:+.1f} | {late:.1f} |")
            axes.plot(list(curve), values, ".-", color="#c2410c", label="uwcql's run")
            axes.axhline(theirs, color="black", linestyle="--", linewidth=1, label="the paper, after a million updates")
            axes.axhline(float(result["dataset_score"]), color="grey", linestyle=":", label="the dataset")
            axes.set_title(f"{name}\n{result['dataset']}", fontsize="medium")
        row[0].set_ylabel("score")
    figure.supxlabel("thousands of updates", fontsize="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(arguments.out, dpi=90)


if __name__ == "__main__":
    main()
