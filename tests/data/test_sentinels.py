"""Steps with a value such as -9999 are left out, and real extremes are not."""

import shutil
from pathlib import Path

import minari
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from gymnasium import spaces
from helpers import QUICK, ROOT, point_arrays, write_hdf5
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import export, load_dataset, train
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.data.glitches import rows_without_glitches
from uwcql.trainer.data.loading import describe, load_for_policy
from uwcql.trainer.inspection.dataset_summary import summarize_dataset
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.training.replay import Replay

SENTINELS = [-99999, -9999, -999, -999.25, -9999.9, 9999, 32767, -32768, 65535, 3276.7, 2**31 - 1, 1e20, 1e30, -3.4e38]


def plant(rows=60, seed=0):
    """Episodes of 20 steps. The sensors vary, hold still, and now and then read 1."""
    rng = np.random.default_rng(seed)
    return {
        "observations": np.column_stack([rng.normal(50, 5, rows), np.full(rows, 7), np.arange(rows) % 37 == 0]),
        "actions": rng.uniform(10, 90, (rows, 1)),
        "rewards": -rng.uniform(1, 2, rows),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % 20 == 19,
    }


def as_table(arrays):
    columns = {f"obs_{index}": column for index, column in enumerate(arrays["observations"].T)}
    columns |= {"action": arrays["actions"][:, 0], "reward": arrays["rewards"], "truncated": arrays["timeouts"]}
    return pa.table(columns)


@given(
    value=st.sampled_from(SENTINELS),
    place=st.sampled_from(
        [("observations", 0), ("observations", 1), ("observations", 2), ("actions", 0), ("rewards",)]
    ),
    rows=st.sampled_from([60, 20_000]),
    share=st.sampled_from([0, 0.03, 0.1]),
    seed=st.integers(0, 1000),
)
def test_just_the_steps_that_touch_a_sentinel_are_left_out(value, place, rows, share, seed):
    arrays, (name, *column) = plant(rows, seed), place
    clean = load_dataset(arrays)
    is_bad = np.roll(np.arange(rows) <= share * rows, seed)
    arrays[name][is_bad, *column] = value
    touched = is_bad | np.roll(is_bad, -1) if name == "observations" else is_bad
    dataset = load_dataset(arrays)
    for steps in ("observations", "actions", "rewards", "next_observations"):
        assert_array_equal(getattr(dataset, steps), getattr(clean, steps)[~touched[~arrays["timeouts"]]])
    assert ((dataset.episode_returns >= -40) & (dataset.episode_returns <= -20)).all()
    assert rows > 60 or len(dataset.episode_lengths) == 3


@pytest.mark.parametrize(
    ("rows", "values", "are_real"),
    [
        (60, [-8888], False),
        (60, [12345.6], False),
        (2000, [2e5, 1e6, -54321.5, -9999], False),
        (2000, [4095], False),
        (2000, [-888] * 3, False),
        (2000, [999, 999, 1500.5, 1500.5], False),
        (2000, [-999, -888], False),
        (2000, [-99], False),
        (2000, [100, 300], True),
    ],
)
def test_a_wild_action_sets_no_bound_whatever_it_looks_like(rows, values, are_real):
    arrays = plant(rows)
    arrays["actions"][3 : 3 + len(values), 0] = values
    card = describe(load_dataset(arrays))
    assert card.action_low[0] >= 10
    assert card.action_high[0] == max(values) if are_real else card.action_high[0] <= 90


def test_another_glitch_hides_no_sentinel_and_a_second_setpoint_is_none():
    arrays = plant(2000)
    arrays["observations"][[5, 50], 0] = 32767, 20000.5
    arrays["observations"][:, 1] = np.where(np.arange(2000) // 20 % 10, 150, 20000)
    observations = load_dataset(arrays).observations
    assert (len(observations), *observations.max(0)[:2]) == (1898, 20000.5, 20000)


@pytest.mark.parametrize("form", [dict, as_table])
def test_a_trusted_column_keeps_its_values_through_training_and_resuming(form):
    arrays = plant(400)
    arrays["actions"][5], arrays["observations"][50, 0] = 2500, -9999
    data, name = form(arrays), "action_0" if form is dict else "action"
    run = train(data, columns={"trusted": name}, **QUICK)
    card = RunFolder(run).card()
    assert (card.action_high, card.dataset.transitions) == ([2500], 378)
    assert train(data, out=run, resume=True) == run
    assert len(load_for_policy(data, card).rewards) == 378
    with pytest.raises(UwcqlError, match="'valve' to trust"):
        load_dataset(data, columns={"trusted": "valve"})


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_every_format_leaves_it_out_and_says_so_once(caplog):
    arrays = plant()
    arrays["actions"][[5, 30]] = -99999
    pyarrow.csv.write_csv(as_table(arrays), "log.csv")
    np.savez("log.npz", **arrays)
    episodes = [
        EpisodeBuffer(
            observations=arrays["observations"][first : first + 20],
            **{
                theirs: arrays[ours][first : first + 19]
                for theirs, ours in [("actions",) * 2, ("rewards",) * 2, ("terminations", "terminals")]
            },
            truncations=np.arange(19) == 18,
        )
        for first in (0, 20, 40)
    ]
    unbounded = {"observation_space": spaces.Box(-np.inf, np.inf, (3,)), "action_space": spaces.Box(-np.inf, np.inf)}
    minari.create_dataset_from_buffers("glitched-v0", episodes, **unbounded)
    for source in (arrays, as_table(arrays), "log.csv", "log.npz", write_hdf5("log.h5", arrays), "glitched-v0"):
        caplog.clear()
        card = describe(load_dataset(source))
        assert (card.dataset.transitions, card.action_low[0] >= 10) == (55, True)
        assert caplog.text.count("has -99999 in 2 rows") == 1


def test_inspect_names_each_column_value_and_count(caplog):
    arrays = plant()
    arrays["observations"][[3, 4, 19], 1], arrays["observations"][50, 1], arrays["rewards"][39] = 32767, -999, 9999
    table = as_table(arrays).rename_columns({"reward": "Profit"})
    summary = summarize_dataset(table, columns={"reward": "profit"})
    assert summary["warnings"][0] == (
        "Left out 6 of 57 steps for sentinel values, which mark glitches: "
        "obs_1 has -999 in 1 row; obs_1 has 32767 in 3 rows; Profit has 9999 in 1 row. "
        "If a column's are real, pass --column trusted=NAME"
    )
    assert (summary["returns"]["max"] < 0, "sentinel" in caplog.text) == (True, False)


def test_the_greatest_float32_in_print_is_a_sentinel():
    Path("log.csv").write_text("obs,action,reward\n1,0.1,1\n2,3.4028235e38,1\n3,0.3,1\n4,0.4,1\n")
    assert load_dataset("log.csv").observations.tolist() == [[1], [3]]


@pytest.mark.parametrize("value", [-12345, 50_000, 1e6])
def test_any_lone_whole_number_far_beyond_the_rest_is_one(value):
    arrays = plant()
    arrays["actions"][5] = value
    assert len(load_dataset(arrays).actions) == 56


def test_a_negative_one_in_a_column_that_is_never_negative_need_not_be_far():
    arrays = plant()
    arrays["actions"] *= 100
    arrays["actions"][:40] = -999
    assert load_dataset(arrays).actions.min() >= 1000


def test_a_reward_that_was_computed_from_one_does_not_reach_the_return_but_a_real_one_does():
    arrays = plant() | {"rewards": np.where(np.arange(60) % 20 == 10, 100.0, -1)}
    arrays["observations"][[5, 30, 59], 0] = -9999
    arrays["rewards"][[4, 59]] = -1009.8
    arrays["rewards"][[10, 50]] = -1, 100
    assert_allclose(load_dataset(arrays).episode_returns, [-20, 81, 81 * 20 / 19 + 20 / 19], rtol=1e-5)


def test_crashes_that_kill_a_sensor_stay():
    arrays = point_arrays(3)
    arrays["terminals"] = arrays.pop("timeouts")
    arrays["next_observations"][arrays["terminals"], 0], arrays["rewards"][arrays["terminals"]] = -9999, -100
    dataset = load_dataset(arrays)
    assert (dataset.terminals.sum(), dataset.next_observations.min() > 0) == (3, True)
    assert dataset.episode_returns.max() < -100


def test_a_log_of_nothing_else_is_refused():
    arrays = plant()
    arrays["observations"][::2, 0] = -9999
    with pytest.raises(UwcqlError, match=r"every step.*obs_0 has -9999 in 30 rows"):
        load_dataset(arrays)


def rarely(rng, rows, usual, rare):
    return np.where(np.isin(np.arange(rows), rng.choice(rows, max(1, rows // 500))), rare, usual)


REAL_COLUMNS = {
    "heavy tails": lambda rng, rows: 30 * rng.standard_cauchy(rows),
    "contact forces": lambda rng, rows: rarely(rng, rows, 0, rng.lognormal(8, 2, rows)),
    "impacts over noise": lambda rng, rows: rarely(rng, rows, rng.normal(0, 0.1, rows), rng.uniform(1e3, 1e5, rows)),
    "excursions": lambda rng, rows: rarely(rng, rows, rng.normal(50, 1e-3, rows), 900),
    "rare moves": lambda rng, rows: rarely(rng, rows, rng.normal(0, 1e-3, rows), 3000),
    "rare starts": lambda rng, rows: rarely(rng, rows, 0, 50_000),
    "counter": lambda rng, rows: np.linspace(0, 999, rows).round(),
    "saturation": lambda rng, rows: rng.normal(0, 20_000, rows).round().clip(-32768, 32767),
    "usually wide open": lambda rng, rows: rarely(rng, rows, 999, rng.uniform(300, 310, rows)),
    "on and off": lambda rng, rows: np.arange(rows) % 2 * 65535,
    "huge units": lambda rng, rows: rng.lognormal(45, 1, rows),
}


@pytest.mark.parametrize("kind", REAL_COLUMNS)
@given(rows=st.sampled_from([60, 2000]), seed=st.integers(0, 1000))
def test_real_extremes_stay(kind, rows, seed):
    arrays, column = plant(rows), REAL_COLUMNS[kind](np.random.default_rng(seed), rows)
    arrays |= {name: np.column_stack([arrays[name], column]) for name in ("observations", "actions")}
    assert len(load_dataset(arrays | {"rewards": column}).rewards) == rows * 19 // 20


@pytest.mark.parametrize("usual", [0, 0.5])
@pytest.mark.parametrize(
    ("reward", "ends"), [(100, False), (-100, True), (-1000, False), (-1e6, False), (-999, True), (-99999, True)]
)
def test_goals_and_penalties_stay(usual, reward, ends):
    arrays = plant(2000)
    arrays["rewards"] *= usual
    arrays["rewards"][58], arrays["terminals"][58] = reward, ends
    assert reward in load_dataset(arrays).rewards


def test_a_penalty_for_several_ends_stays_though_no_flag_calls_them_terminal():
    arrays = plant()
    arrays["rewards"][[19, 59]] = -999
    assert (load_dataset(arrays).episode_returns < -999).tolist() == [True, False, True]


def test_no_target_spans_a_hole_even_if_the_plant_is_at_rest():
    arrays = plant(20) | {"observations": np.ones((20, 1)), "rewards": np.repeat([0.0, 1], 10)}
    arrays["actions"][:10], arrays["actions"][10:], arrays["actions"][9] = 10.5, 90.5, 32767
    dataset = load_dataset(arrays)
    for steps in (dataset, dataset.select(np.arange(18) > 0)):
        replay = Replay(steps, Scales(1, [0], [100]), parse_config({"trace_decay": 1, "precision": "float32"}))
        batch = replay.for_critic(torch.Generator().manual_seed(0))
        assert batch.rewards[batch.actions[:, 0] < 0].max() == 0


def test_recorded_episodes_do_not_calibrate_on_one_that_is_held():
    observations = plant(1000)["observations"].astype(np.float32)
    observations[100:150, 1] = 32767
    assert np.flatnonzero(~rows_without_glitches(observations[:-1], observations[1:])).tolist() == [*range(99, 150)]


def test_the_policy_is_that_of_the_clean_log():
    arrays = point_arrays()
    arrays["actions"][70], arrays["rewards"][300], arrays["observations"][1000:1200, 0] = -99999, 32767, -9999
    run = train(arrays, **QUICK | {"steps": 800, "nudge_size": 30, "discount": 0.9})
    policy = LocalPolicy(export(run))
    assert policy.card.action_low[0] >= 0
    assert policy.act([850, 7]).action > 80 > 20 > policy.act([1150, 7]).action
    assert train(arrays, out=run, resume=True) == run


def test_a_run_that_began_with_sentinels_totals_and_patterns_in_their_own_order_resumes(caplog):
    shutil.copytree(ROOT / "tests/stored/version-1-unfiltered", ".", dirs_exist_ok=True)
    policy = LocalPolicy(export(train("log.csv", out="stopped", resume=True)))
    assert policy.card.observation_names == ["pressure", "level"]
    assert "A new run would learn a better policy" in caplog.text
    Path("log.csv").write_text(Path("log.csv").read_text().replace("-99999", "-9999"))
    with pytest.raises(UwcqlError, match="is not the data"):
        train("log.csv", out="stopped", resume=True)
