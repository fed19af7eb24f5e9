"""Returns are readable at any scale, wherever they are printed."""

import dataclasses
import logging
import re
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import QUICK, Point, point_arrays
from hypothesis import given
from hypothesis import strategies as st

from uwcql.cli import display
from uwcql.evaluator import digits, evaluate
from uwcql.evaluator.fault_spec import parse_fault
from uwcql.evaluator.report.page import write_report
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import train
from uwcql.trainer.demo import fault_plot
from uwcql.trainer.judging.verdicts import Estimate


class Pennies(Point):
    """Every episode earns 0.0246."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.00123, *rest


gym.register("Pennies-v0", Pennies, max_episode_steps=20)


@pytest.fixture(scope="module")
def near_one(other_point_policy):
    result = evaluate(LocalPolicy(other_point_policy), episodes=2, fault="bias:step=5")
    return dataclasses.replace(
        result,
        returns=[0.96, 0.99],
        mean_return=0.975,
        return_interval=(0.951, 0.999),
        normalized_score=0.975,
        dataset_return=0.123,
        dataset_score=0.012,
        alarm_share=0.004,
        fault=dataclasses.replace(result.fault, return_lost=0.0321, score_lost=0.0321),
    )


def test_the_terminal_and_the_page_keep_a_small_returns_digits(near_one):
    text = display.evaluation_report(near_one)
    for part in ("0.975, 95% interval 0.951 to 0.999 (dataset: 0.123)", " 0.960\n", "score  0.975", "0.0321 of return"):
        assert part in text
    assert "in 0.4% of the episodes" in text
    write_report(Path("page.html"), "title", dataclasses.asdict(near_one))
    assert {"0.975", "0.951 to 0.999", "0.0321", "0.4%"} <= set(re.findall("<dd>(.*?)<", Path("page.html").read_text()))


@pytest.mark.parametrize(
    ("score", "least"), [(0.975, 0.978), (59.9999, 60), (60 - 1e-14, 60), (0, 1e-9), (5, 5.0000001)]
)
def test_a_failed_gate_shows_a_score_that_is_below_it(near_one, score, least):
    with pytest.raises(UwcqlError) as caught:
        dataclasses.replace(near_one, normalized_score=score).require_score(least)
    shown, gate = map(float, re.fullmatch(r"The score, (.*), is below (.*)\.", str(caught.value)).groups())
    assert shown == pytest.approx(score, rel=1e-3)
    assert shown < gate == least


def test_estimates_and_datasets_show_a_narrow_range():
    estimate = Estimate(1000.02, (1000.005, 1000.035), 1, (0, 2), 1, True, 0.9, 5, "better", "", {}, {})
    assert "1000.020, likely 1000.005 to 1000.035" in display.estimate_report(estimate)
    assert display.format_facts({"returns": {"min": 1000.01, "max": 1000.03}}) == "returns  min 1000.010, max 1000.030"


def test_training_shows_small_returns(caplog, capsys):
    caplog.set_level(logging.INFO)
    arrays = point_arrays()
    arrays["rewards"][:] = 0.001
    train(arrays, env="Pennies-v0", references=(0, 100), **QUICK)
    assert "mean return 0.0200)" in caplog.text
    assert "return 0.0246, score 0.0246" in capsys.readouterr().err


def test_the_plot_of_a_fault_shows_small_returns(other_point_policy, monkeypatch):
    policy, legends = LocalPolicy(other_point_policy), []
    policy.card.environment.id = "Pennies-v0"
    monkeypatch.setattr(fault_plot.Figure, "savefig", lambda figure, path, dpi: (legends.append(figure), path.touch()))
    fault_plot.plot_fault(policy, parse_fault("bias:step=5"), Path("plot.png"))
    assert legends[0].axes[1].get_legend().get_texts()[0].get_text().endswith("return 0.0246")


@given(st.floats(1, 10), st.sampled_from([-1, 1]), st.integers(-30, 12), st.floats(-10, 3))
def test_a_mean_and_its_interval_read_back_closely(mantissa, sign, exponent, narrowness):
    mean = sign * mantissa * 10.0**exponent
    margin = abs(mean) * 10**narrowness
    text = digits.with_interval(mean, (mean - margin, mean + margin))
    middle, low, high = map(float, re.fullmatch("(.*), 95% interval (.*) to (.*)", text).groups())
    assert low < middle < high
    assert (low, middle, high) == pytest.approx((mean - margin, mean, mean + margin), rel=0, abs=0.06 * margin)
    assert float(digits.number(mean)) == pytest.approx(mean, rel=0.0051, abs=0)


def test_ordinary_and_odd_numbers_stay_short():
    assert digits.with_interval(4592.34, (4500.01, 4684.67)) == "4592.3, 95% interval 4500.0 to 4684.7"
    assert digits.with_interval(0.1, (0.1 - 2e-17, 0.1 + 2e-17)) == "0.100, 95% interval 0.100 to 0.100"
    assert [*map(digits.number, (-0.0, float("nan"), float("inf"), 1.234e-20))] == ["0.0", "nan", "inf", "1.23e-20"]


@given(st.integers(1, 100_000).flatmap(lambda count: st.tuples(st.integers(0, count), st.just(count))))
def test_only_none_is_0_percent_and_only_all_is_100(case):
    hits, count = case
    shown = float(digits.percent(hits / count).removesuffix("%"))
    assert shown == pytest.approx(100 * hits / count, abs=0.51)
    assert (shown == 0, shown == 100) == (hits == 0, hits == count)
