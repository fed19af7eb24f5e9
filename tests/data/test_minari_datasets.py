import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import QUICK, DictPoint, Point, uwcql, write_settings
from minari.data_collector import EpisodeBuffer
from minari.namespace import list_local_namespaces
from numpy.testing import assert_allclose, assert_array_equal

from uwcql.evaluator import evaluate
from uwcql.evaluator.environments import is_plain, make_environment
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy
from uwcql.trainer import collect, export, load_dataset, train
from uwcql.trainer.data import collecting
from uwcql.trainer.data.loading import describe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it asks for an author and a description


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def episode(start, steps, falls, observations=None):
    is_last = np.arange(steps) == steps - 1
    return EpisodeBuffer(
        observations=np.arange(start, start + steps + 1.0).repeat(2).reshape(-1, 2)
        if observations is None
        else observations,
        actions=np.full((steps, 1), 50, np.float32),
        rewards=np.ones(steps),
        terminations=is_last & falls,
        truncations=is_last & (not falls),
    )


def create(episodes=None, **options):
    """A dataset that Minari itself writes, with the id toy/point-v0."""
    spaces = {"observation_space": Point.observation_space, "action_space": Point.action_space}
    episodes = episodes or [episode(10, 2, falls=True), episode(20, 3, falls=False)]
    return Path(minari.create_dataset_from_buffers("toy/point-v0", episodes, **spaces | options).storage.data_path)


def edit_metadata(folder, edit):
    metadata = json.loads((folder / "metadata.json").read_text())
    edit(metadata)
    (folder / "metadata.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_episodes_become_transitions(data_format):
    folder = create(data_format=data_format)
    for source in ("toy/point-v0", folder, folder.parent, folder / "metadata.json"):
        dataset = load_dataset(source)
        assert dataset.observations[:, 0].tolist() == [10, 11, 20, 21, 22]
        assert dataset.next_observations[:, 0].tolist() == [11, 12, 21, 22, 23]
        assert dataset.terminals.tolist() == [0, 1, 0, 0, 0]
        assert dataset.episode_returns.tolist() == [2, 3]
    card = describe(dataset)
    assert (card.action_low, card.action_high) == ([0], [100])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_dict_observations_have_one_order_in_every_format(data_format):
    observations = {"z": np.float32([[1], [2]]), "a": {"b": np.float32([[3, 4], [5, 6]])}}
    create([episode(0, 1, True, observations)], observation_space=DictPoint.observation_space, data_format=data_format)
    dataset = load_dataset("toy/point-v0")
    assert dataset.observations.tolist() == [[3, 4, 1]]
    assert dataset.next_observations.tolist() == [[5, 6, 2]]
    assert [field.path for field in dataset.observation_fields] == [["a", "b"], ["z"]]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_tuple_observations_are_joined_in_order(data_format):
    observations = (np.float32([[1], [2]]), np.float32([[[3, 4]], [[5, 6]]]))
    space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (1, 2))])
    create([episode(0, 1, True, observations)], observation_space=space, data_format=data_format)
    assert load_dataset("toy/point-v0").next_observations.tolist() == [[2, 5, 6]]


def test_dict_observations_from_collection_to_evaluation():
    policy = LocalPolicy(export(train(collect("random", env="DictPoint-v0", episodes=5), **QUICK)))
    from_dict = policy.act({"z": [900], "a": {"b": [7, 8]}})
    assert_array_equal(from_dict.action, policy.act([7, 8, 900]).action)
    assert evaluate(policy, episodes=2).lengths == [20, 20]
    with pytest.raises(UwcqlError, match="no entry 'a/b'"):
        policy.act({"z": [900]})
    with pytest.raises(UwcqlError, match="'a/b' has 1 values, not 2"):
        policy.act({"z": [900, 7], "a": {"b": [8]}})


def test_the_environment_keeps_its_options_and_references():
    env = gym.make("Pendulum-v1", g=3.0, max_episode_steps=7, render_mode="rgb_array")
    steps = episode(0, 2, False, np.zeros((3, 3), np.float32))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    create([steps], env=env, ref_min_score=-5.0, ref_max_score=5.0, **spaces)
    card = describe(load_dataset("toy/point-v0"))
    assert (card.environment.id, card.environment.max_episode_steps) == ("Pendulum-v1", 7)
    assert json.loads(card.environment.options_json) == {"g": 3.0}
    assert (card.reference_returns.random, card.reference_returns.expert) == (-5, 5)


class Kitchen(Point):
    def __init__(self, tasks=()):
        self.tasks = tasks


gym.register("Kitchen-v0", f"{__name__}:Kitchen", max_episode_steps=20)


def test_options_may_have_spaces():
    create(env=gym.make("Kitchen-v0", tasks=["kettle", "light switch"]))
    with make_environment(load_dataset("toy/point-v0").environment) as env:
        assert env.unwrapped.tasks == ["kettle", "light switch"]


@pytest.mark.parametrize("text", ["my robots/arm.xml", "my arm.xml", "os:system x", "import os; 1", "a b.c", "a\nb"])
def test_options_with_spaces_still_name_no_file_or_code(text):
    assert not is_plain({"tasks": [text]})


def test_unbounded_actions_take_their_bounds_from_the_data():
    create(action_space=spaces.Box(0, np.inf, (1,)))
    card = describe(load_dataset("toy/point-v0"))
    assert (card.action_low, card.action_high) == ([0], [50])


def test_metadata_cannot_run_code():
    folder = create()
    spec = {"id": "Planted-v0", "entry_point": "os:mkdir", "kwargs": {"path": "ran"}, "additional_wrappers": []}
    edit_metadata(folder, lambda metadata: metadata.update(env_spec=json.dumps(spec)))
    assert describe(load_dataset(folder)).environment.id == "Planted-v0"
    edit_metadata(folder, lambda metadata: metadata.pop("action_space"))
    with pytest.raises(UwcqlError, match="lacks observation_space or action_space"):
        load_dataset(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "extra", [{"kwargs": {"xml_file": "../robot.xml"}}, {"additional_wrappers": [{"name": "NormalizeObservation"}]}]
)
def test_an_environment_that_cannot_be_rebuilt_is_not_replaced_by_the_plain_one(extra):
    folder = create()
    edit_metadata(folder, lambda metadata: metadata.update(env_spec=json.dumps({"id": "Hopper-v5"} | extra)))
    assert load_dataset(folder).environment.id == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [episode(0, 3, True, np.zeros((3, 2)))]}, r"shape \(3, 2\), but its 3 steps need \(4, 2\)"),
        ({"action_space": spaces.Discrete(100)}, "continuous"),
    ],
)
def test_bad_datasets_are_named(options, message):
    with pytest.raises(UwcqlError, match=message):
        load_dataset(create(**options))


@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_a_hole_costs_the_steps_that_touch_it(hole):
    spoiled = episode(0, 12, True)
    spoiled.observations[4, 1] = hole
    dataset = load_dataset(create([spoiled]))
    assert dataset.observations[:, 0].tolist() == [0, 1, 2, *range(5, 12)]
    assert dataset.episode_returns.tolist() == [12]


def test_an_episode_cannot_name_another_file():
    data_file = create() / "main_data.hdf5"
    shutil.copy(data_file, "private.hdf5")
    with h5py.File(data_file, "a") as file:
        del file["episode_1"]
        file["episode_1"] = h5py.ExternalLink("private.hdf5", "episode_1")
    with pytest.raises(UwcqlError, match="episode_1/actions is stored in another file"):
        load_dataset("toy/point-v0")


def test_a_cut_data_file_is_named():
    data_file = create() / "main_data.hdf5"
    data_file.write_bytes(data_file.read_bytes()[:2000])
    with pytest.raises(UwcqlError, match="cut short"):
        load_dataset("toy/point-v0")


def test_collected_episodes_replay_in_the_environment_that_minari_recovers():
    dataset = minari.MinariDataset(collect("random", "my hopper", env="Hopper-v5", episodes=35) / "data")
    assert (dataset.spec.dataset_id, dataset.total_episodes) == ("my-hopper-v0", 35)
    env = dataset.recover_environment()
    for recorded, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(35)), strict=True):
        assert_array_equal(env.reset(seed=metadata["seed"])[0], recorded.observations[0])
        for step, action in enumerate(recorded.actions):
            observation, reward, terminated, *_ = env.step(action)
            assert_array_equal(observation, recorded.observations[step + 1])
            assert (reward, terminated) == (recorded.rewards[step], recorded.terminations[step])


def test_minari_lists_what_is_collected_under_its_root(root, monkeypatch):
    monkeypatch.setattr(collecting, "BUILTIN_EPISODES", 1)
    load_dataset()
    collect("random", root / "team/a/dict_point-v1", env="DictPoint-v0", episodes=2)
    assert list(minari.list_local_datasets()) == ["team/a/dict_point-v1", "uwcql/halfcheetah-medium-v0"]
    assert list_local_namespaces() == ["team", "team/a", "uwcql"]
    assert minari.load_dataset("team/a/dict_point-v1")[1].observations["a"]["b"].shape == (21, 2)
    assert load_dataset("team/a/dict_point-v1").name == "team/a/dict_point-v1"


def test_a_local_dataset_opens_by_any_name_that_minari_opens_it_by(root):
    create().parent.rename(root / "unversioned")
    assert len(load_dataset("unversioned/").rewards) == minari.load_dataset("unversioned/").total_steps


def test_collecting_from_a_policy(point_policy):
    exact, noisy, again = (
        load_dataset(collect(point_policy, name, episodes=3, noise=noise))
        for name, noise in [("exact", 0), ("noisy", 0.1), ("again", 0.1)]
    )
    policy = LocalPolicy(point_policy)
    assert_allclose(exact.actions, policy.act(exact.observations).action, atol=1e-3)
    assert 3 < np.std(noisy.actions - policy.act(noisy.observations).action) < 7
    assert_array_equal(noisy.actions, again.actions)
    with pytest.raises(UwcqlError, match="already exists"):
        collect(point_policy, "exact")


@pytest.fixture
def hub(root):
    """A Hugging Face hub on loopback, which holds toy/point-v0. The local copy is moved out of the way."""
    source = create().parent.parent.rename("remote")
    files = {path.relative_to(source).as_posix(): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    commit = "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            server.asked.append(path)
            if "/tree/" in path:
                listing = [
                    {"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()
                ]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "farama-minari/toy", "sha": commit, "siblings": siblings}).encode()
            else:
                body = files[path.split(f"/{commit}/")[1]]
            self.send_response(403 if server.refuses and path.endswith(".hdf5") else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refuses, server.asked = False, []
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.env["HF_HUB_ETAG_TIMEOUT"] = "10"  # the default: an inherited one of over 24 days overflows in httpcore2
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_missing_dataset_is_downloaded_whole_or_not_at_all(hub, root):
    arguments = ("--config", write_settings("quick.toml", **QUICK))
    assert "no such dataset" in uwcql("train", "toy/other-v0", *arguments, env=hub.env, status=1).stderr
    hub.refuses = True
    assert "downloading it failed" in uwcql("train", "toy/point-v0", *arguments, env=hub.env, status=1).stderr
    assert list((root / "toy").iterdir()) == []
    hub.refuses = False
    uwcql("train", "toy/point-v0", *arguments, env=hub.env)
    assert minari.load_dataset("toy/point-v0").total_steps == 5


def test_an_id_may_name_its_remote(hub, root):
    def transitions(source):
        return json.loads(uwcql("inspect", source, "--json", env=hub.env).stdout)["transitions"]

    create([episode(0, 9, falls=True)])
    assert (transitions("hf://farama-minari/toy/point-v0"), hub.asked) == (9, [])
    assert transitions("hf://some.one/toy/point-v0") == 5
    assert all("/some.one/toy" in path for path in hub.asked if "/datasets/" in path)
    # With no network now, and without taking the place of the other dataset of that id.
    assert [len(load_dataset(f"{remote}toy/point-v0").rewards) for remote in ("hf://some.one/", "")] == [5, 9]
    for source in ("hf://../toy/point-v0", "hf://some.one/../point-v0", "ftp://some.one/toy/point-v0"):
        with pytest.raises(UwcqlError, match="not a Minari id"):
            load_dataset(source)
