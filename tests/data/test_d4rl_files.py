from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import point_arrays, write_hdf5
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.loading import describe, load_dataset
from uwcql.trainer.data.readers.flat_arrays import from_arrays
from uwcql.trainer.data.reading import Reading


def three_episodes(**changes):
    """A fall after rows 0-1, a time limit after rows 2-4, and rows 5-6 cut off with no flag."""
    observations = np.float32([[10], [11], [20], [21], [22], [30], [31]])
    return {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": np.linspace(0, 60, 7, dtype=np.float32)[:, None],
        "rewards": np.float32([1, 2, 3, 4, 5, 6, 7]),
        "terminals": np.bool([0, 1, 0, 0, 0, 0, 0]),
        "timeouts": np.bool([0, 0, 0, 0, 1, 0, 0]),
    } | changes


def load(arrays, name="log.hdf5", **attributes):
    return load_dataset(write_hdf5(name, arrays, **attributes))


def sized(observations, actions, rows=4):
    return {
        "observations": np.random.default_rng(0).normal(size=(rows, observations)),
        "actions": np.zeros((rows, actions)),
        "rewards": np.ones(rows),
        "terminals": np.zeros(rows),
    }


def test_time_limits_are_not_terminals():
    dataset = load(three_episodes())
    assert dataset.terminals.tolist() == [0, 1, 0, 0, 0, 0, 0]
    assert dataset.next_observations.ravel().tolist() == [11, 12, 21, 22, 23, 31, 32]
    assert dataset.episode_lengths.tolist() == [2, 3, 2]
    assert dataset.episode_returns.tolist() == [3, 12, 13]


def test_without_next_observations_steps_with_no_successor_are_dropped():
    dataset = load(three_episodes(next_observations=None))
    assert dataset.observations.ravel().tolist() == [10, 11, 20, 21, 30]
    assert dataset.next_observations.ravel().tolist() == [11, 11, 21, 22, 31]
    assert dataset.terminals.tolist() == [0, 1, 0, 0, 0]
    assert dataset.episode_lengths.tolist() == [2, 2, 1]
    assert dataset.episode_returns.tolist() == [3, 12, 13]


def test_next_observations_made_by_shifting_do_not_cross_episodes():
    dataset = load(three_episodes(next_observations=np.float32([[11], [20], [21], [22], [30], [31], [32]])))
    assert dataset.observations.ravel().tolist() == [10, 11, 20, 21, 30, 31]
    assert dataset.next_observations.ravel().tolist() == [11, 11, 21, 22, 31, 32]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), max_size=6), st.booleans())
def test_no_transition_crosses_an_episode_end(episodes, has_next):
    episodes = [(2, False), *episodes]
    observations = np.float32(
        [[100 * number + t] for number, (length, _) in enumerate(episodes) for t in range(length)]
    )
    ends = [(t == length - 1, falls) for length, falls in episodes for t in range(length)]
    dataset = load(
        {
            "observations": observations,
            "next_observations": observations + 1 if has_next else None,
            "actions": observations,
            "rewards": np.ones(len(ends)),
            "terminals": [end and falls for end, falls in ends],
            "timeouts": [end and not falls for end, falls in ends],
        }
    )
    assert (dataset.next_observations - dataset.observations == 1)[~dataset.terminals].all()
    assert dataset.terminals.sum() == sum(falls for _, falls in episodes)
    assert dataset.episode_returns.tolist() == [length for length, _ in episodes]
    assert dataset.episode_lengths.tolist() == [length - (not has_next and not falls) for length, falls in episodes]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda arrays: {name: array.astype(np.float64) for name, array in arrays.items()},
        lambda arrays: {name: array.reshape(7, 1) for name, array in arrays.items()},
        lambda arrays: {name: array.ravel() for name, array in arrays.items()},
        lambda arrays: {name.title(): array for name, array in arrays.items()},
        lambda arrays: arrays | {"metadata/algorithm": "SAC", "infos/qpos": np.zeros((7, 3))},
        lambda arrays: arrays | {"timeouts": None},
        lambda arrays: arrays | {"timeouts": None, "episode_terminals": np.float32([0, 1, 0, 0, 1, 0, 0])},
        lambda arrays: arrays | {"timeouts": np.bool([0, 1, 0, 0, 1, 0, 0])},
    ],
    ids=["float64", "columns", "flat", "capitals", "extras", "no-timeouts", "d3rlpy", "fall-at-the-limit"],
)
def test_other_spellings_give_the_same_transitions(rewrite):
    assert load(rewrite(three_episodes())).summary() == load(three_episodes()).summary()


def test_unmarked_time_limits_are_counted_from_the_environment():
    arrays = sized(11, 3, rows=2500)
    arrays["terminals"][99] = 1
    assert load(arrays, "hopper_medium.hdf5").episode_returns.tolist() == [100, 1000, 1000, 400]


@pytest.mark.parametrize(
    ("name", "attributes", "env_id"),
    [
        ("hopper_medium-v2.hdf5", {}, "Hopper-v4"),
        ("HalfCheetah-medium-expert.h5", {}, "HalfCheetah-v4"),
        ("walker2d_random-v1.hdf5", {}, "Walker2d-v4"),
        ("hopper_medium.hdf5", {"env_id": "Hopper-v5"}, "Hopper-v5"),
        ("log.hdf5", {"env_id": np.bytes_("Hopper-v5")}, "Hopper-v5"),
        ("antmaze-medium-play-v0.hdf5", {}, ""),
    ],
)
def test_the_environment_comes_from_the_attribute_or_the_name(name, attributes, env_id):
    assert load(three_episodes(), name, **attributes).environment.id == env_id


def test_d4rl_ant_loses_its_empty_columns_and_fits_v4():
    arrays = sized(111, 8)
    arrays["observations"][:, 27:] = 0
    card = describe(load(arrays, "ant_medium-v2.hdf5"), "Ant-v4")
    assert (card.observation_size, card.reference_returns.expert) == (27, 3879.7)


def test_bounds_come_from_the_environment_or_else_the_data():
    card = describe(load(sized(11, 3), "hopper_medium.hdf5"))
    assert (card.action_low, card.action_high) == ([-1] * 3, [1] * 3)
    card = describe(load(three_episodes()))
    assert (card.action_low, card.action_high, card.environment.id) == ([0], [60], "")


def test_only_an_environment_that_the_user_named_must_fit(caplog):
    dataset = load(three_episodes(), "hopper_medium.hdf5")
    assert describe(dataset).action_high == [60]
    assert "Going on without an environment" in caplog.text
    with pytest.raises(UwcqlError, match="it has 11 observations and 3 actions, not 1 and 1"):
        describe(dataset, "Hopper-v4")


def test_an_attribute_cannot_name_a_module(monkeypatch):
    Path("planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    assert describe(load(three_episodes(), env_id="planted:Point-v0")).action_high == [60]
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "lacks the arrays actions"),
        ({"rewards": np.ones(6)}, "rewards has 6 rows, but observations has 7"),
        ({"rewards": np.ones((7, 2))}, "one value a step"),
        ({"terminals": np.float32([0, 0, 0, np.nan, 0, 0, 0])}, "terminals has nan at row 3"),
        ({"actions": [0, 1, np.nan, 0, 1, np.inf, 1]}, "only 2 whole values.*--continuous"),
        ({"observations": np.r_[np.nan, 1:6, np.inf] + 1.7e9}, "varies by only 4 around 1.7e"),
        ({"observations": np.arange(7) + 1.7e9}, "column 0 of observations varies by only 6 around 1.7e"),
        ({"rewards": np.full(7, 1e300)}, "fit float32"),
        ({"actions": np.arange(7)}, "continuous actions"),
        ({"observations": np.zeros((7, 8, 8, 3), np.uint8)}, "not images"),
        ({"observations": np.zeros((0, 3))}, "observations is empty"),
        ({"next_observations": np.zeros((7, 2))}, "next_observations has shape"),
        ({"terminals": np.full(7, 0.99)}, "only 0 or 1"),
        ({"terminals": np.array([b"no"] * 7)}, "terminals is empty or is not an array of numbers"),
        ({"next_observations": None, "terminals": np.zeros(7), "timeouts": np.ones(7)}, "no step in it"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    with pytest.raises(UwcqlError, match=message):
        load(three_episodes(**changes))


def test_nan_and_infinity_become_holes_and_end_no_episode():
    arrays = three_episodes()
    del arrays["timeouts"]
    arrays["observations"][3], arrays["actions"][4], arrays["rewards"][5] = np.nan, -np.inf, np.inf
    rows = from_arrays(arrays, "log", Reading()).rows
    holes = [np.flatnonzero(np.isnan(array)).tolist() for array in (rows.observations, rows.actions, rows.rewards)]
    assert holes == [[3], [4], [5]]
    assert rows.episode_lengths.tolist() == [2, 3, 2]


def test_rewards_and_terminals_may_be_absent():
    dataset = load(three_episodes(rewards=None, terminals=None))
    assert (dataset.has_rewards, dataset.rewards.any(), dataset.terminals.any()) == (False, False, False)
    assert load(three_episodes()).has_rewards


def test_bad_files_are_named():
    whole = write_hdf5("whole.hdf5", point_arrays()).read_bytes()
    Path("cut.hdf5").write_bytes(whole[: len(whole) // 2])
    Path("table.csv").write_text("a,b\n")
    for source, message in [
        ("cut.hdf5", "cut short"),
        ("table.csv", "has no column for obs"),
        ("absent.hdf5", "no file or folder absent.hdf5"),
        (".", "not a Minari dataset"),
    ]:
        with pytest.raises(UwcqlError, match=message):
            load_dataset(source)


@pytest.mark.parametrize("way", ["link", "external", "virtual"])
def test_an_array_cannot_name_another_file(way):
    write_hdf5("private.hdf5", {"secret": np.ones(7, "f4")})
    with h5py.File(write_hdf5("log.hdf5", three_episodes(rewards=None)), "a") as file:
        if way == "link":
            file["rewards"] = h5py.ExternalLink("private.hdf5", "secret")
        elif way == "external":
            file.create_dataset("rewards", (7,), "u1", external=[("private.hdf5", 0, 7)])
        else:
            layout = h5py.VirtualLayout((7,), "f4")
            layout[:] = h5py.VirtualSource("private.hdf5", "secret", (7,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(UwcqlError, match="rewards is stored in another file"):
        load_dataset("log.hdf5")


def test_fragments_are_left_out_of_the_mean_return_and_early_falls_are_not():
    arrays = sized(2, 1, rows=24) | {"timeouts": np.isin(np.arange(24), [9, 10, 20])}
    arrays["terminals"][21] = 1
    dataset = load(arrays)
    assert dataset.episode_returns.tolist() == [10, 1, 10, 1, 2]
    assert (dataset.summary().episodes, dataset.summary().mean_return) == (5, 7)


def test_a_huge_file_is_refused_before_it_is_read():
    with h5py.File("huge.hdf5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**11,), "f4", chunks=True)
    with pytest.raises(UwcqlError, match="the limit is 2,000,000,000"):
        load_dataset("huge.hdf5")


def test_loading_keeps_every_value():
    arrays = point_arrays()
    dataset = load(arrays)
    for name in ("observations", "actions", "rewards", "next_observations"):
        assert_array_equal(getattr(dataset, name), arrays[name])
