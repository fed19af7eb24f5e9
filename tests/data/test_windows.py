"""The pasts of logged steps, the choice of their length, and what is held out of one long run."""

import numpy as np
import oven
import pyarrow as pa
import pytest
from helpers import point_arrays
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import ModelCard, TrainingSummary
from uwcql.trainer import collect, load_dataset
from uwcql.trainer.data.holding_out import held_out_rows, held_out_steps, stretches_needed
from uwcql.trainer.data.merit import merits
from uwcql.trainer.data.readers.recordings import RecordedSteps
from uwcql.trainer.data.windows import TAKEOVER_SHARE, Windows
from uwcql.trainer.dynamics.history_choice import choose_history, history_for


def counting(steps, ends=()):
    """Step i sees i and does 1000 + i."""
    seen = np.arange(steps, dtype=np.float32)[:, None]
    arrays = {"observations": seen, "next_observations": seen + 1, "actions": seen + 1000.5}
    arrays["next_observations"][list(ends)] = -1
    return load_dataset(arrays | {"timeouts": np.isin(np.arange(steps), ends)})


def test_a_past_is_newest_first_and_ends_with_its_counts():
    windows = Windows(counting(9), history=2)
    assert windows.before(np.array([5])).tolist() == [[4, 1004.5, 3, 1003.5, 2, 2]]
    assert windows.after(np.array([5]))[0, :4].tolist() == [5, 1005.5, 4, 1004.5]


@given(st.sets(st.integers(1, 38), max_size=4), st.sets(st.integers(0, 39), max_size=6), st.integers(1, 8))
def test_no_past_reaches_across_a_hole_or_an_end(ends, holes, history):
    dataset = counting(40, sorted(ends)).select(~np.isin(np.arange(40), list(holes)))
    pasts = Windows(dataset, history).before(np.arange(len(dataset.actions)))
    for step, past in zip(dataset.observations[:, 0].astype(int), pasts, strict=True):
        known = min(history, step - 1 - max(cut for cut in {-1, *ends, *holes} if cut < step))
        assert past[-2:].tolist() == [known, known]
        assert past[: 2 * known : 2].tolist() == [*range(step - 1, step - 1 - known, -1)]


def test_takeovers_cut_some_pasts_short_and_half_of_those_know_the_action_in_force():
    counts = Windows(counting(20_000), 4).before(np.arange(4, 20_000), np.random.default_rng(0))[:, -2:]
    cut = counts[counts[:, 0] < 4]
    assert len(cut) / len(counts) == pytest.approx(TAKEOVER_SHARE, abs=0.01)
    assert set(cut[:, 0]) == {0, 1, 2, 3}
    assert set(cut[:, 1] - cut[:, 0]) == {0, 1}
    assert (cut[:, 1] - cut[:, 0]).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("rows", [1, 2, 7, 50])
def test_a_recording_read_in_pieces_has_the_pasts_of_the_whole(rows, tmp_path):
    seen = np.arange(21, dtype=np.float32)[:, None]
    np.savez("one.npz", observations=seen, actions=seen[:-1] + 1000.5, observation_names=["x"])
    card = ModelCard(observation_names=["x"], action_size=1, history=3)
    pieces = RecordedSteps("one", tmp_path, ["one.npz"], np.array([20]), card).pieces(np.arange(20) >= 3, rows)
    pasts = np.concatenate([piece.pasts for piece in pieces])
    assert_array_equal(pasts[:, :-2], Windows(counting(20), 3).before(np.arange(3, 20))[:, :-2])
    assert pasts[:, -2:].min() == 3


def chosen(controller, dead_time):
    rows = oven.run(controller, 5000, seed=0, dead_time=dead_time)
    dataset = load_dataset({"observations": rows[:, :2], "actions": rows[:, 2:], "timeouts": np.zeros(5000)})
    return choose_history(dataset, ["temperature", "setpoint"])


def test_an_integral_and_a_late_sensor_each_call_for_a_history():
    rng = np.random.default_rng(0)
    integral = chosen(oven.PI(), dead_time=0)
    assert integral.steps >= 1
    assert integral.reason.startswith("action_0 is then predicted")
    slow = oven.PI(gain=0.5, integral_gain=0.03)
    assert chosen(lambda seen: round(slow(seen)), dead_time=0).reason.startswith("action_0")
    late = chosen(lambda _: rng.uniform(0, 100), dead_time=5)
    assert 5 <= late.steps <= 12
    assert late.reason.startswith("temperature is then predicted")


def test_noise_held_actions_and_little_data_call_for_none():
    rng, held = np.random.default_rng(0), []

    def holding(_):
        held.append(held[-1] if held and rng.random() < 0.95 else rng.uniform(0, 100))
        return held[-1]

    assert choose_history(load_dataset(point_arrays(episodes=10)), "xy").steps == 0
    assert choose_history(load_dataset(point_arrays()), "xy").steps == 0
    steps = np.array([holding(None) for _ in range(5000)])[:, None]
    levels = np.zeros((5000, 1))
    for step in range(4999):
        levels[step + 1] = 0.9 * levels[step] + 0.1 * steps[step]
    noisy = {"observations": levels + rng.normal(0, 0.3, levels.shape), "actions": steps, "timeouts": np.zeros(5000)}
    assert choose_history(load_dataset(noisy), "x").steps == 0


def test_what_one_long_run_gives_up_is_spread_over_all_of_it():
    dataset = counting(40_000)
    stretches = stretches_needed(dataset, held_out_steps(dataset))
    held_out = held_out_rows(dataset, TrainingSummary(held_out_stretches=stretches))
    assert held_out.reshape(20, -1).sum(1).tolist() == [200] * 20
    assert set(dataset.select(held_out).stretches().lengths) <= {200, 400}
    # A run of the first release names no stretches, and resumes without the end that it left out.
    assert np.flatnonzero(held_out_rows(dataset, TrainingSummary())).tolist() == [*range(36_000, 40_000)]


def test_the_pieces_of_one_run_count_alike_and_restarted_runs_by_their_returns():
    def pieces(*starts):
        times = np.concatenate([start + np.arange(20 + 10 * number) for number, start in enumerate(starts)])
        table = pa.table(
            {"t": times, "obs": np.cos(np.arange(len(times))), "action": np.sin(times), "reward": -np.ones(len(times))}
        )
        return load_dataset(table, columns={"time": "t"})

    assert merits(pieces(0, 100, 200)).tolist() == [0, 0, 0]
    assert merits(pieces(0, 0, 0)).tolist() == [0, -0.5, -1]


def test_a_window_with_too_many_values_is_refused():
    wide = load_dataset({"observations": np.ones((99, 99)), "actions": np.random.default_rng(0).random((99, 1))})
    assert history_for(wide, (), 40) == 40
    with pytest.raises(UwcqlError, match="Choose 40 at most"):
        history_for(wide, (), 41)


def test_no_past_holds_a_spike():
    seen = np.sin(np.arange(400.0))[:, None]
    seen[200] = 50
    dataset = load_dataset({"observations": seen, "actions": np.cos(seen), "timeouts": np.zeros(400)})
    assert Windows(dataset, 3).known[198:206].tolist() == [3, 3, 0, 0, 1, 2, 3, 3]


def test_a_smooth_plant_that_hides_nothing_calls_for_no_history():
    assert choose_history(load_dataset(collect("random", "arm", env="Reacher-v5", episodes=120)), range(10)).steps == 0


def batch(number, **marks):
    """It starts at the setpoint, so its first step earns nothing."""
    levels = np.sin(np.arange(20) * (number + 2.0))
    return {"obs": levels, "action": np.cos(levels + number), "reward": -np.abs(levels) * (number + 1), **marks}


def test_files_are_one_run_only_if_their_clocks_go_on():
    steps = np.arange(20)
    for role, stride, is_one_run in (("step", 0, False), ("time", 0, False), ("time", 20, True)):
        tables = [pa.table(batch(number, t=steps + stride * number)) for number in range(3)]
        assert load_dataset(tables, columns={role: "t"}).is_one_run == is_one_run


def test_numbered_episodes_keep_first_steps_that_earn_nothing():
    table = pa.concat_tables(pa.table(batch(number, episode=[number] * 20)) for number in range(30))
    assert load_dataset(table.slice(5)).episode_lengths.tolist() == [14] + [19] * 29


def test_a_thinned_table_of_whole_steps_keeps_its_episodes():
    whole = pa.concat_tables(pa.table(batch(number, episode=[number] * 20, step=range(20))) for number in range(3))
    whole = whole.append_column("next_obs", [np.roll(whole["obs"], -1) + 0.001 * (np.arange(60) % 20 == 19)])
    assert load_dataset(whole.filter(np.arange(60) % 7 != 3)).episode_lengths.tolist() == [17, 17, 17]


def test_a_pattern_leaves_out_a_column_that_is_named_for_another_role():
    table = pa.table(dict(zip(["LIC.PV", "LIC.OP", "LIC.SP"], batch(0).values(), strict=True)))
    assert load_dataset(table, columns={"obs": "LIC.*", "action": "lic.op"}).observation_names == ("LIC.PV", "LIC.SP")
