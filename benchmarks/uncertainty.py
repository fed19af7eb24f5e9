"""How well `novelty` and `q_variance` tell a policy's healthy steps from disturbed copies of them.

python benchmarks/uncertainty.py POLICY.onnx ...

Each cell is the AUROC of novelty / q_variance: 0.5 is chance and 1 is perfect.
"""

import sys

import numpy as np

from uwcql.evaluator.rollout import roll_out
from uwcql.serving import LocalPolicy

SEEDS = range(5000, 5010)


def auroc(healthy: np.ndarray, disturbed: np.ndarray) -> float:
    return float(np.searchsorted(np.sort(healthy), disturbed).mean() / len(healthy))


def report(policy_file: str) -> str:
    policy = LocalPolicy(policy_file)
    card, rng = policy.card, np.random.default_rng(0)
    episodes = roll_out(card.environment, SEEDS, lambda observations, _: policy.act(observations).action)
    states = np.concatenate([episode.observations[:-1] for episode in episodes])
    rows, size = states.shape
    healthy = policy.act(states)
    disturbed = [
        policy.act(states + 0.3 * states.std(axis=0) * rng.standard_normal(states.shape)),
        policy.act(np.where(np.arange(size) == rng.integers(size, size=(rows, 1)), -states, states)),
        policy.act(rng.permuted(states, axis=1)),
        policy.score(states, rng.uniform(card.action_low, card.action_high, healthy.action.shape)),
    ]
    cells = [
        f"{auroc(healthy.novelty, step.novelty):.2f} / {auroc(healthy.q_variance, step.q_variance):.2f}"
        for step in disturbed
    ]
    return f"| {card.environment.id} | {' | '.join(cells)} | {np.mean(healthy.uncertainty > 0.99):.1%} |"


if __name__ == "__main__":
    print("| policy | sensor noise | one sign flipped | sensors shuffled | random action | healthy above 0.99 |")
    print("|---|---|---|---|---|---|", *map(report, sys.argv[1:]), sep="\n")
