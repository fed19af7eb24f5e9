"""How well `uncertainty` and the alarm catch each fault, beside dropout variance, an ensemble and plain distance.

python benchmarks/uncertainty.py FOLDER DATASET ...

For each dataset it trains a nudged policy, and one with an ensemble that is calibrated as if there were no
simulator. All that it has done is kept in FOLDER, so a second call goes on from there.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from uwcql.client import PolicyClient
from uwcql.evaluator import evaluate
from uwcql.evaluator.fault_report import fault_report
from uwcql.evaluator.fault_spec import FaultSpec
from uwcql.evaluator.faults import FAULTS
from uwcql.evaluator.rollout import unwrapped
from uwcql.evaluator.watching import STEPS_BEFORE_FALL, watch
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.runtime.alarm import AlarmSettings
from uwcql.trainer import calibrate, export, load_dataset, train

# No tuning has used these episodes.
HEALTHY_SEEDS, FAULTY_SEEDS, RECORDED_SEEDS = range(50_000, 50_200), range(50_000, 50_032), range(60_000, 60_050)
NUDGED = {"nudge_size": 30, "model_share": 0}
HELD_OUT_FAULTS = ("lag", "seize")  # written after the detector was frozen
SCORES = ("uncertainty", "dropout variance", "ensemble variance", "observation distance")
ALARM_SHARES = ("alarm within 50", "within 50, at 5%", "alarm at all")
NO_SIMULATOR_SEEDS = range(50_000, 50_064)


class Keeping(gym.ObservationWrapper):
    """Keeps what the policy saw, by seed."""

    def __init__(self, env, wrap, seen):
        super().__init__(wrap(env))
        self._seen = seen

    def reset(self, *, seed=None, options=None):
        self._episode = self._seen[seed] = []
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        self._episode.append(np.float32(observation))
        return observation


def auroc(healthy, faulty):
    """The chance that a faulty step scores above a healthy one. A tie counts as half."""
    ordered = np.sort(healthy)
    return float(
        (np.searchsorted(ordered, faulty, "left") + np.searchsorted(ordered, faulty, "right")).mean() / 2 / len(ordered)
    )


def policy_file(folder, dataset, **settings):
    if not (path := folder / "policy.onnx").exists():
        export(train(dataset, out=folder, resume=True, threads=1, evaluation_episodes=0, **NUDGED | settings), path)
    return path


def false_alarm_share(episodes):
    def is_false(episode):
        return episode.alarm_step is not None and episode.alarm_step < episode.length - STEPS_BEFORE_FALL * episode.fell

    return float(np.mean([is_false(episode) for episode in episodes]))


def at_looser_rate(episodes, card):
    """The same episodes, as if the false-alarm rate had been 5%."""
    threshold = AlarmSettings(0.05).threshold(card.calibration) / AlarmSettings().threshold(card.calibration)
    return [
        replace(each, alarm_step=next(iter(np.flatnonzero(each.alarm_level > threshold)), None), suspects=("",))
        for each in episodes
    ]


def measure(root, dataset):
    folder = root / Path(dataset).stem
    if (result_file := folder / "result.json").exists():
        return json.loads(result_file.read_text())
    policy = LocalPolicy(policy_file(folder / "default", dataset))
    ensemble_file = policy_file(folder / "ensemble", dataset, ensemble_size=4, calibration_steps=0)
    ensemble, card = LocalPolicy(ensemble_file), policy.card
    logged = load_dataset(dataset).observations
    centre, whitening = logged.mean(0), np.linalg.cholesky(np.linalg.inv(np.cov(logged.T)))

    def run(seeds, wrap, first_step):
        """The episodes, and the four scores of their steps from `first_step` on."""
        seen, scores = {}, []
        episodes = list(watch(policy, card.environment, seeds, partial(Keeping, wrap=wrap, seen=seen)))
        for seed, episode in zip(seeds, episodes, strict=True):
            if len(observations := np.array(seen[seed][first_step:-1])):
                step = policy.act(observations)
                distance = np.linalg.norm((observations - centre) @ whitening, axis=1)
                spread = ensemble.score(observations, step.action).q_variance
                scores.append([episode.uncertainty[first_step:], step.q_variance, spread, distance])
        return episodes, np.concatenate(scores, axis=1)

    healthy, healthy_scores = run(HEALTHY_SEEDS, unwrapped, 0)
    calm = np.concatenate([each.uncertainty[: each.length - STEPS_BEFORE_FALL * each.fell] for each in healthy])
    falls = [each for each in healthy if each.fell]
    warnings = [each.length - each.alarm_step for each in falls if each.alarm_step is not None]
    result = {
        "task": card.environment.id,
        "healthy": {
            "false alarms": false_alarm_share(healthy),
            "false alarms at 5%": false_alarm_share(at_looser_rate(healthy, card)),
            "steps above 0.99": float(np.mean(calm > 0.99)),
            "falls": len(falls),
            "falls foreseen": len(warnings),
            "median steps ahead": float(np.median(warnings)) if warnings else None,
        },
        "faults": {},
        "no simulator": without_simulator(ensemble_file),
    }
    for kind in FAULTS:
        spec = FaultSpec(kind)
        faulty, scores = run(FAULTY_SEEDS, spec.wrapper(card), spec.step + 1)
        report = fault_report(spec, healthy[: len(faulty)], faulty, card.reference_returns)
        result["faults"][kind] = {
            **{name: auroc(*pair) for name, *pair in zip(SCORES, healthy_scores, scores, strict=True)},
            "alarm within 50": report.prompt_alarm_share,
            "within 50, at 5%": fault_report(
                spec, healthy, at_looser_rate(faulty, card), card.reference_returns
            ).prompt_alarm_share,
            "alarm at all": report.alarm_share,
            "median delay": report.median_delay,
            "score lost": report.score_lost,
        }
    result_file.write_text(json.dumps(result))
    return result


def without_simulator(path):
    """The alarm as calibrated on the dataset, and after `calibrate` on recorded episodes."""
    recorded = path.with_name("recorded")
    with PolicyServer(path, port=0, metrics_port=0, record=recorded) as server, PolicyClient(server.address) as client:
        evaluate(client, len(RECORDED_SEEDS), seed=RECORDED_SEEDS[0])
    shares, spec = {}, FaultSpec("weak-motor")
    for stage, policy in (
        ("before", LocalPolicy(path)),
        ("after", LocalPolicy(calibrate(path, recorded, include_alarms=True))),
    ):
        card = policy.card
        healthy = list(watch(policy, card.environment, NO_SIMULATOR_SEEDS))
        faulty = list(watch(policy, card.environment, FAULTY_SEEDS, spec.wrapper(card)))
        shares[f"false alarms {stage}"] = false_alarm_share(healthy)
        shares[f"weak motor {stage}"] = fault_report(spec, healthy, faulty, card.reference_returns).prompt_alarm_share
    return shares


def cell(name, value):
    if value is None:
        return "-"
    if name in SCORES:
        return f"{value:.2f}"
    if any(word in name for word in ("alarm", "motor", "above", "%")):
        return f"{value:.1%}".replace(".0%", "%")
    return f"{value:z.0f}"


def print_table(corner, rows):
    """`rows` maps each row's label to its values by column name."""
    names = next(iter(rows.values()))
    print(f"\n| {corner} | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for label, values in rows.items():
        print(f"| {label} | {' | '.join(cell(name, value) for name, value in values.items())} |")


def print_results(results):
    """The means over all robots, each robot's faults, and the tables of healthy episodes and of calibration."""
    groups = {
        "the nine in view": [kind for kind in FAULTS if kind not in HELD_OUT_FAULTS],
        "the two held out": HELD_OUT_FAULTS,
    }
    for names in (SCORES, ALARM_SHARES):
        means = {
            label: {name: np.mean([task["faults"][kind][name] for task in results for kind in kinds]) for name in names}
            for label, kinds in groups.items()
        }
        print_table("faults", means)
    for task in results:
        print(f"\n### {task['task']}")
        print_table("fault", task["faults"])
    for part in ("healthy", "no simulator"):
        print_table(part, {task["task"]: task[part] for task in results})


def main(root, *datasets):
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(partial(measure, Path(root)), datasets))
    print_results(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
