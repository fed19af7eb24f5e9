import dataclasses
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, Point
from hypothesis import given
from hypothesis import strategies as st

from uwcql.cli.display import evaluation_report
from uwcql.evaluator import evaluate
from uwcql.evaluator.report.page import read_evaluation, write_report
from uwcql.evaluator.statistics import share_interval
from uwcql.evaluator.success import reported_success
from uwcql.serving import LocalPolicy


class Goal(Point):
    """Of every four seeds, the first fails, the second loses its goal again, and the others keep it."""

    def __init__(self, say):
        self.say = say

    def reset(self, *, seed=None, options=None):
        self.kind, self.steps = seed % 4, 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        is_there = self.steps == 5 if self.kind == 1 else self.kind > 1 and self.steps >= 5
        return *super().step(action)[:4], self.say(is_there)


WAYS = {
    "Fetchlike-v0": lambda is_there: {"is_success": np.float32(is_there)},
    "Mazelike-v0": lambda is_there: {"success": is_there},
    "Terse-v0": lambda is_there: {"success": True} if is_there else {},
}
for name, say in WAYS.items():
    gym.register(name, Goal, max_episode_steps=20, kwargs={"say": say})


@pytest.mark.parametrize("env", ["Fetchlike-v0", "Mazelike-v0"])
def test_success_is_in_the_json_the_text_and_the_page(other_point_policy, env):
    result = evaluate(LocalPolicy(other_point_policy), episodes=40, env=env, fault="bias:step=5")
    saved = json.loads(json.dumps(dataclasses.asdict(result)))
    assert saved["success"]["episodes"] == [False, False, True, True] * 10
    assert (saved["success"]["rate"], saved["success"]["any_step_rate"]) == (0.5, 0.75)
    assert saved["fault"]["success"] == saved["success"]
    text = evaluation_report(result)
    assert text.count("50% at the end, 95% interval 35% to 65%") == 2
    assert text.count("75% at any step, 95% interval 60% to 86%") == 2
    write_report(Path("page.html"), "title", saved)
    assert Path("page.html").read_text().count('<dd>50%</dd><dd class="note">95% interval 35% to 65%') == 2


def test_silence_is_a_failure_only_where_other_episodes_speak(other_point_policy):
    policy = LocalPolicy(other_point_policy)
    assert evaluate(policy, episodes=4, env="Terse-v0").success.episodes == [False, True, True, True]
    silent = evaluate(policy, episodes=2)
    assert (silent.success, "success" in evaluation_report(silent)) == (None, False)


@pytest.mark.parametrize(
    ("value", "meaning"),
    [
        *((yes, True) for yes in (True, 1, np.True_, np.array([1.0]))),
        *((no, False) for no in (0.0, 0.4, math.nan)),
        *((other, None) for other in (None, "no", np.str_("no"), {"task": False}, [[0], []], np.ones(2))),
    ],
)
def test_only_a_flag_or_a_number_counts(value, meaning):
    assert reported_success({"success": value}) is meaning


@given(st.integers(1, 100_000).flatmap(lambda count: st.tuples(st.integers(0, count), st.just(count))))
def test_each_end_of_the_interval_is_196_of_its_own_errors_from_the_share(case):
    hits, count = case
    low, high = share_interval(hits, count)
    assert 0 <= low <= hits / count <= high <= 1
    assert low < high
    for end in (low, high):
        assert abs(end - hits / count) == pytest.approx(1.959964 * math.sqrt(end * (1 - end) / count), rel=1e-5)


def test_an_evaluation_that_the_first_release_saved_makes_a_report():
    write_report(Path("page.html"), "title", read_evaluation(ROOT / "tests/stored/version-1/evaluation.json"))
    page = Path("page.html").read_text()
    assert ("With the fault" in page, "Success" in page) == (True, False)
