"""A missing reading costs the steps that touch it, and no others."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.trainer import load_dataset
from uwcql.trainer.data.dataset import STEP_ARRAYS
from uwcql.trainer.data.reductions import by_column, extremes
from uwcql.trainer.inspection.dataset_summary import summarize_dataset

ROWS = 150
CELLS = st.tuples(st.integers(0, ROWS - 1), st.integers(0, 4))


def cells():
    """Two sensors, two actions and the reward. Each row's first action is its number, and a half."""
    table = np.random.default_rng(0).uniform(1, 2, (ROWS, 5))
    table[:, 2] = np.arange(ROWS) + 0.5
    return table


def arrays_of(table):
    ends = np.arange(ROWS) % 50 == 49
    return {"observations": table[:, :2], "actions": table[:, 2:4], "rewards": table[:, 4], "timeouts": ends}


@given(holes=st.lists(CELLS, max_size=10), sentinels=st.lists(CELLS, max_size=3), uses_formula=st.booleans())
def test_just_the_steps_that_touch_one_are_lost(holes, sentinels, uses_formula):
    table, is_bad = cells(), np.zeros((ROWS, 5), bool)
    for places, value in ((sentinels, -9999), (holes, np.nan)):
        for place in places:
            table[place], is_bad[place] = value, True
    before = table.copy()
    dataset = load_dataset(arrays_of(table), reward="min(obs_0, action_1)" if uses_formula else None)

    touched = is_bad[:, : 4 if uses_formula else 5].any(1) | np.roll(is_bad[:, :2].any(1), -1)
    kept = np.flatnonzero(~touched & ~arrays_of(table)["timeouts"])
    assert_array_equal(dataset.actions[:, 0], kept + 0.5)
    assert_allclose(dataset.next_observations, table[kept + 1, :2], rtol=1e-6)
    assert all(np.isfinite(getattr(dataset, name)).all() for name in STEP_ARRAYS)
    is_cut = np.isin(np.arange(len(kept)), dataset.episodes.last_rows)
    is_cut |= False if dataset.before_holes is None else dataset.before_holes
    assert_array_equal(is_cut[:-1], np.diff(kept) > 1)
    assert_allclose(dataset.episode_returns, np.full(3, 70), atol=12)
    assert_array_equal(table, before)


def test_one_message_says_how_many_and_where():
    table = cells()
    table[[3, 4, 5, 60], 1], table[70, 4] = np.nan, np.nan
    assert summarize_dataset(arrays_of(table))["warnings"][0] == (
        "Left out 7 of 147 steps for holes: obs_1 has 4 (row 3 to row 5, row 60); reward has 1 (row 70)"
    )


def test_over_a_fifth_is_refused_with_the_worst_column_first():
    table = cells()
    table[:28, 3], table[100, 2] = np.nan, np.nan
    assert len(load_dataset(arrays_of(table)).rewards) == 118
    table[:, 3] = np.nan
    with pytest.raises(UwcqlError, match=r"147 of 147 steps.*over a fifth.*: action_1 has 150"):
        load_dataset(arrays_of(table))
    table[30:, 3] = 1.5
    with pytest.raises(UwcqlError, match="31 of 147"):
        load_dataset(arrays_of(table))


def test_a_return_keeps_the_rewards_that_are_known_and_fills_in_the_rest():
    table = cells()
    table[:, 4] = 1
    table[10, [0, 4]], table[60, 4], table[149, 2:] = (np.nan, -100), np.nan, np.nan
    assert load_dataset(arrays_of(table)).episode_returns.tolist() == [-51, 50, 49]


def test_rewards_that_are_not_wanted_cost_nothing():
    table = cells()
    table[::2, 4] = np.nan
    dataset = load_dataset(arrays_of(table), columns={"reward": []})
    assert (len(dataset.rewards), dataset.has_rewards, dataset.rewards.any()) == (147, False, False)


def test_crashes_that_blank_a_sensor_stay_and_other_lost_ones_are_counted():
    arrays = arrays_of(cells())
    ends = arrays["terminals"] = arrays.pop("timeouts")
    arrays["next_observations"] = np.where(ends[:, None], np.nan, np.roll(arrays["observations"], -1, axis=0))
    dataset = load_dataset(arrays, reward="next_obs_0")
    assert (dataset.terminals.sum(), np.isfinite(dataset.next_observations).all()) == (3, True)
    arrays["actions"][ends] = np.nan
    assert "Among them are 3 of 3 terminal steps" in "".join(summarize_dataset(arrays)["warnings"])


@given(rows=st.integers(1, 3000), width=st.sampled_from([1, 3, 7, 1500]))
def test_figures_by_column_are_those_of_numpy(rows, width):
    table = np.random.default_rng(rows).normal(size=(rows // max(1, width // 10) + 1, width))
    assert_allclose(by_column(np.add, table), table.sum(0), atol=1e-9)
    table[1::3, 0] = np.nan
    assert_array_equal(extremes(table), [np.nanmin(table, 0), np.nanmax(table, 0)])
