import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import write_hdf5
from numpy.testing import assert_array_equal

from uwcql.protos.card import dict_entries, flatten_observation
from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.loading import describe, load_and_report, load_dataset, load_for_policy
from uwcql.trainer.data.reading import Reading

JOINTS = ["shoulder.pos", "elbow.pos"]
DATA_PATHS = {
    2: "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    3: "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}


def demonstrations(**changes):
    """Demonstration N has 4 steps, in which `arm` counts up from 10 N."""
    arrays = {}
    for number in (0, 2, 10):
        path = 10.0 * number + np.arange(5)
        seen = {"arm": np.column_stack([path, -path]), "grip/width": path / 8, "camera": np.zeros((5, 4, 4, 3), "u1")}
        demo = {"actions": path[:-1, None] / 7, "rewards": [0, 0, 1, 1], "dones": [0, 0, 1, 1], "states": path[:-1]}
        demo |= {f"obs/{key}": rows[:-1] for key, rows in seen.items()}
        demo |= {f"next_obs/{key}": rows[1:] for key, rows in seen.items()}
        arrays |= {f"data/demo_{number}/{key}": rows for key, rows in demo.items()}
    return arrays | {f"data/{key}": rows for key, rows in changes.items()}


def without(arrays, *words):
    return {key: rows for key, rows in arrays.items() if not any(word in key for word in words)}


def test_robomimic_demonstrations_are_episodes_of_a_dict_observation():
    path = write_hdf5("lift.hdf5", demonstrations() | {"mask/train": [b"demo_0"]})
    dataset, notes = load_and_report(path, Reading())
    assert dataset.observations[::4, 0].tolist() == [0, 20, 100]
    assert_array_equal(dataset.next_observations[:, 0], dataset.observations[:, 0] + 1)
    assert (dataset.episode_returns.tolist(), dataset.terminals.any()) == ([2, 2, 2], False)
    assert [note.endswith("images: camera") for note in notes] == [True]
    card = describe(dataset)
    assert card.observation_names == ["arm[0]", "arm[1]", "grip/width[0]"]
    observation = {"grip": {"width": 2.5}, "camera": np.zeros((4, 4, 3)), "arm": [20, -20]}
    assert_array_equal(flatten_observation(observation, dict_entries(card)), dataset.observations[4])
    assert load_for_policy(path, card).summary() == dataset.summary()


def test_robomimic_needs_only_actions_and_something_observed():
    dataset = load_dataset(write_hdf5("lift.hdf5", without(demonstrations(), "next_obs", "rewards", "dones")))
    assert (dataset.episode_lengths.tolist(), dataset.has_rewards) == ([3, 3, 3], False)
    dataset = load_dataset(write_hdf5("raw.hdf5", without(demonstrations(), "obs/")))
    assert dataset.next_observations[:4].tolist() == [[1], [2], [3], [21]]


def test_a_hole_is_named_by_its_demonstration():
    path = write_hdf5("lift.hdf5", demonstrations(**{"demo_10/actions": [[0.5], [np.nan], [0.5], [0.5]]}))
    assert "(demo_10 row 1)" in load_and_report(path, Reading())[1][-1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (without(demonstrations(), "arm", "grip"), "observes only camera"),
        (without(demonstrations(), "demo_2/obs/arm"), "lacks the array data/demo_2/obs/arm"),
        (without(demonstrations(), "demo_2/rewards"), "demo_2 lacks the array rewards"),
        (demonstrations(**{"demo_2/obs/arm": np.zeros((4, 3))}), r"demo_2/obs/arm has shape \(4, 3\), where \(4, 2\)"),
        (demonstrations(**{"demo_10/rewards": np.zeros(3)}), r"demo_10/rewards has shape \(3,\)"),
    ],
)
def test_bad_demonstrations_are_named(arrays, message):
    with pytest.raises(UwcqlError, match=message):
        load_dataset(write_hdf5("lift.hdf5", arrays))


def lerobot_folder(version=3, lengths=(4, 5, 6), names=JOINTS, info=(), **features):
    """In episode N the first joint counts up from 10 N. Each of `features` makes a column from the frames' numbers."""
    folder = Path("arm")
    (folder / "meta").mkdir(parents=True)
    (folder / "data/chunk-000").mkdir(parents=True)
    vector = pa.list_(pa.float32(), 2) if version == 3 else pa.list_(pa.float32())
    episodes = []
    for number, length in enumerate(lengths):
        frames = np.arange(length)
        state = np.column_stack([10 * number + frames, frames / 8])
        columns = {
            "action": pa.array((state + 0.5).tolist(), vector),
            "observation.state": pa.array(state.tolist(), vector),
            "observation.wrist": [{"bytes": b"png", "path": "frame.png"}] * length,
            "timestamp": np.float32(frames / 25),
            "frame_index": frames,
            "episode_index": [number] * length,
        }
        episodes.append(pa.table(columns | {name: make(frames) for name, make in features.items()}))
    for index, table in enumerate(episodes if version == 2 else [pa.concat_tables(episodes[1:]), episodes[0]]):
        name = DATA_PATHS[version].format(episode_chunk=0, chunk_index=0, episode_index=index, file_index=index)
        pyarrow.parquet.write_table(table, folder / name)
    described = {key: {"dtype": "float32", "shape": [2], "names": names} for key in ("action", "observation.state")}
    described |= {"observation.wrist": {"dtype": "image"}, "observation.images.top": {"dtype": "video"}}
    usual = {"fps": 25, "total_frames": sum(lengths), "data_path": DATA_PATHS[version], "features": described}
    (folder / "meta/info.json").write_text(json.dumps(usual | dict(info)))
    return folder


@pytest.mark.parametrize(("version", "names"), [(2, {"motors": JOINTS}), (3, JOINTS)])
def test_lerobot_gives_state_and_action_by_name(version, names):
    folder = lerobot_folder(version, names=names)
    dataset, notes = load_and_report(folder, Reading())
    assert dataset.observations[:, 0].tolist() == [0, 1, 2, 10, 11, 12, 13, 20, 21, 22, 23, 24]
    assert_array_equal(dataset.next_observations[:, 0], dataset.observations[:, 0] + 1)
    assert_array_equal(dataset.actions, dataset.observations + 0.5)
    assert [*dataset.observation_names, *dataset.action_names] == [*JOINTS, "action_shoulder.pos", "action_elbow.pos"]
    assert (dataset.period, dataset.has_rewards, dataset.terminals.any()) == (0.04, False, False)
    assert notes == ["Left out the images: observation.wrist, observation.images.top"]
    assert load_for_policy(folder / "meta/info.json", describe(dataset)).summary() == dataset.summary()


@pytest.mark.parametrize("names", [None, ["state"], ["gripper", "gripper"]])
def test_lerobot_numbers_columns_that_lack_names_of_their_own(names):
    dataset = load_dataset(lerobot_folder(names=names))
    assert dataset.observation_names + dataset.action_names == ("state_0", "state_1", "action_0", "action_1")


def test_lerobot_rewards_and_ends():
    features = {"next.reward": np.float32, "next.done": lambda frames: (frames >= 3) & (len(frames) < 6)}
    dataset = load_dataset(lerobot_folder(**features))
    assert dataset.episode_returns.tolist() == [6, 10, 15]
    assert dataset.observations[dataset.terminals, 0].tolist() == [3, 14]


def test_lerobot_episodes_of_one_length_are_done_at_a_time_limit():
    assert not load_dataset(lerobot_folder(lengths=[5] * 3, **{"next.done": lambda at: at == 4})).terminals.any()


def test_lerobot_columns_serve_options():
    folder = lerobot_folder(**{"observation.effort": lambda frames: [[frame, 2.0 * frame] for frame in frames]})
    dataset = load_dataset(folder, columns={"obs": ["elbow.pos", "effort_0"]}, reward="-effort_1")
    assert dataset.observations[:3].tolist() == [[0, 0], [0.125, 1], [0.25, 2]]
    assert dataset.rewards[:3].tolist() == [0, -2, -4]
    dataset = load_dataset(folder, columns={"obs": ["observation.effort", "observation.state"]})
    assert dataset.observation_names == ("effort_0", "effort_1", *JOINTS)


def test_lerobot_says_when_files_are_missing():
    folder = lerobot_folder(2)
    (folder / "data/chunk-000/episode_000001.parquet").unlink()
    assert "only 10 of the 15 frames" in load_and_report(folder, Reading())[1][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"info": {"data_path": "../arm/data/{chunk}/{file}.parquet"}}, "leads out of its folder"),
        ({"info": {"data_path": "/data/{file}.parquet"}}, "leads out of its folder"),
        ({"info": {"data_path": "frames/{file}.parquet"}}, "no file that matches"),
        ({"info": {"features": None}}, "has no features"),
        ({"action": lambda frames: ["left"] * len(frames)}, "no feature for action"),
        ({"action": lambda frames: [[0.5] * (1 + at) for at in frames]}, "action has 1 values in some frames"),
    ],
)
def test_bad_lerobot_folders_are_named(options, message):
    with pytest.raises(UwcqlError, match=message):
        load_dataset(lerobot_folder(**options))
