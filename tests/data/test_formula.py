"""Reward formulas: what they come to, and what is refused."""

import operator
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.trainer import load_dataset
from uwcql.trainer.data.formula import Formula
from uwcql.trainer.inspection.dataset_summary import summarize_dataset
from uwcql.trainer.sweeps.plan import read_jobs

COLUMNS = dict(zip(["yield", "TT 1.PV", "débit"], np.random.default_rng(0).normal(0, 2, (3, 30)), strict=True))
UNARY = {"-{}": np.negative, "abs({})": np.abs, "sqrt({})": np.sqrt, "exp({})": np.exp, "log({})": np.log}
BINARY = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({}*{})": operator.mul,
    "({} / {})": operator.truediv,
    "(({})**{})": operator.pow,
    "({} < {})": operator.lt,
    "({}>={})": operator.ge,
    "({} != {})": operator.ne,
    "min({}, {})": np.minimum,
    "max({}, {})": np.maximum,
}


def combined(form, *parts):
    """The text and the values of an operation. Whatever has an unknown part is unknown."""
    texts, values = zip(*parts, strict=True)
    with np.errstate(all="ignore"):
        return form.format(*texts), np.where(np.isnan(values).any(0), np.nan, (UNARY | BINARY)[form](*values))


EXPRESSIONS = st.recursive(
    st.sampled_from([(name if name.isalpha() else f"`{name}`", values) for name, values in COLUMNS.items()])
    | st.sampled_from(["0", "2", "007", ".5", "1.", "2.5e-3"]).map(lambda text: (text, np.full(30, float(text)))),
    lambda parts: (
        st.builds(combined, st.sampled_from([*UNARY]), parts)
        | st.builds(combined, st.sampled_from([*BINARY]), parts, parts)
    ),
    max_leaves=8,
)


def tank(rows=40, **changes):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.uniform(1, 9, (rows, 2)).round(1),
        "actions": rng.uniform(10, 90, (rows, 1)),
        "rewards": rng.normal(size=rows),
        "timeouts": np.arange(rows) % 20 == 19,
    } | changes


@given(EXPRESSIONS)
def test_a_formula_agrees_with_numpy(expression):
    text, values = expression
    assert_allclose(Formula(f"{text} + `yield`")(COLUMNS, 30), values + COLUMNS["yield"], rtol=1e-9)


@given(st.text() | st.lists(st.sampled_from([*"+-*/()<>=!,.`_ a1e[]'\\\0", "**", "min", " if "])).map("".join))
def test_any_text_gives_a_value_for_each_row_or_a_message(text):
    try:
        formula = Formula(text)
    except UwcqlError as error:
        message = str(error)
    else:
        assert formula(dict.fromkeys(formula.names, np.ones(3)), 3).shape == (3,)
        return
    assert "reward formula" in message


@pytest.mark.parametrize(
    ("text", "value"),
    [("-2**2", -4), ("2**3**2", 512), ("7 - 2*3 - 1", 0), ("1 < 2 <= 2", 1), ("3 > 2 > 2", 0), (" MAX(1,\n5, 2)", 5)],
)
def test_operators_bind_as_usual(text, value):
    assert Formula(text)({}, 1) == [value]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 - TT101.PV", "character 10.*backticks"),
        ("a^2", r"power with \*\*"),
        ("a = 1", "=="),
        ("abs(a", "brackets"),
        ("a -", "at its end"),
        ("2a", "operator is missing"),
        ("0,5 * a", "decimals take a point"),
        ("`a", "on each side"),
        ("sin(a)", "functions are abs"),
        ("min(a)", "two values or more"),
        ("__import__('os').getcwd()", "character 12"),
        (" ", "empty"),
        ("9**9**9", "not a finite number"),
        pytest.param("a+" * 10**5 + "a", "limit is 4,000", id="long"),
        pytest.param("-" * 3999 + "a", "more than 200", id="signs"),
        pytest.param("a+" * 300 + "a", "more than 200", id="terms"),
        pytest.param("(" * 1000 + "a" + ")" * 1000, "more than 200", id="brackets"),
    ],
)
def test_a_bad_one_is_refused_quickly_and_before_any_data_is_read(text, message):
    start = time.process_time()
    with pytest.raises(UwcqlError, match=message):
        load_dataset("absent.csv", reward=text)
    assert time.process_time() - start < 1


def test_it_replaces_the_rewards_and_the_returns_of_arrays():
    arrays = tank()
    logged, dataset = load_dataset(arrays), load_dataset(arrays, reward="2 * Reward - action_0 / OBS_1")
    wanted = 2 * arrays["rewards"] - arrays["actions"][:, 0] / arrays["observations"][:, 1]
    assert_allclose(dataset.rewards, wanted[~arrays["timeouts"]], rtol=1e-5)
    assert_allclose(dataset.episode_returns, wanted.reshape(2, 20).sum(1), rtol=1e-5)
    assert_array_equal(load_dataset(arrays, reward="next_obs_1").rewards, logged.next_observations[:, 1])


def test_a_reading_at_a_threshold_is_not_beyond_it():
    arrays = tank(observations=np.tile([[20.1], [20.3]], (20, 1)))
    assert load_dataset(arrays, reward="(obs_0 > 20.1) + (obs_0 < 20.3)").rewards.tolist() == [1] * 38


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs0", "no column 'obs0'.*Did you mean `obs_0`"),
        ("1 / (obs_0 - 100)", "gives inf at row 7, where obs_0 is 100"),
        ("sqrt(50 - obs_0) > 1", "gives nan at row 7"),
        ("exp(obs_0)", r"gives 2.688117e\+43 at row 7.*float32"),
    ],
)
def test_an_unknown_name_or_a_reward_that_is_not_finite_is_named(text, message):
    arrays = tank()
    arrays["observations"][7, 0] = 100
    with pytest.raises(UwcqlError, match=message):
        load_dataset(arrays, reward=text)


@pytest.mark.parametrize("gap", [np.nan, -9999])
def test_an_input_with_no_reading_costs_its_step_even_in_a_comparison(gap):
    arrays = tank()
    arrays["rewards"][5] = gap
    dataset = load_dataset(arrays, reward="reward < 100")
    assert (len(dataset.rewards), dataset.episode_returns.tolist()) == (37, [20, 20])
    assert len(load_dataset(arrays, reward="obs_0").rewards) == 38


def test_a_penalty_of_nines_in_a_formula_is_no_sentinel():
    assert load_dataset(tank(), reward="-9999 * (obs_0 > 8)").rewards.min() == -9999


def test_a_tables_other_columns_serve_and_their_holes_and_sentinels_cost_a_step():
    price = np.r_[2.0, 3, -9999, np.nan, np.full(16, 2.5)]
    table = pa.table({"obs": np.arange(20.0), "action": np.arange(20) + 0.5, "Gas Price": price})
    dataset = load_dataset(table, reward="next_obs - `gas price`")
    assert dataset.rewards[:3].tolist() == [-1, -1, 2.5]
    assert len(load_dataset(table, reward="gas_price", columns={"trusted": "gas_price"}).rewards) == 18


def test_inspect_needs_no_reward_and_says_how_to_give_one():
    arrays = tank()
    del arrays["rewards"]
    without, given = summarize_dataset(arrays), summarize_dataset(arrays, reward="-1")
    assert without.keys() == given.keys()
    assert [without[key] for key in ("mean_return", "normalized_score", "returns", "rewards")] == [None] * 4
    assert "--reward" in "".join(without["warnings"])
    assert given["mean_return"] == -20


def test_a_sweep_takes_one_and_checks_it_first():
    Path("p.csv.gz").touch()
    Path("plan.toml").write_text("datasets = 'p'\n[settings]\nreward = '-level'\ncontinuous = true")
    [job] = read_jobs(Path("plan.toml"), Path("out"), Path(), None)
    assert (job.dataset, job.settings["reward"], job.settings["continuous"]) == ("p", "-level", True)
    Path("plan.toml").write_text("datasets = 'p'\n[settings]\nreward = 'level^2'")
    with pytest.raises(UwcqlError, match="character 6"):
        read_jobs(Path("plan.toml"), Path("out"), Path(), None)
