from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import LEARNING, QUICK, fetch, point_arrays, uwcql, write_hdf5, write_settings
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from uwcql.client import PolicyClient
from uwcql.evaluator import evaluate
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.trainer import calibrate, export, load_dataset, train
from uwcql.trainer.algorithms.agent import CRITIC_SETTINGS
from uwcql.trainer.algorithms.recipes import ALGORITHMS, algorithms_that_read, parse_config, used_settings
from uwcql.trainer.data.loading import describe
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.settings.config import TrainConfig
from uwcql.trainer.training.learner import Learner
from uwcql.trainer.training.replay import Replay

CHOICES = {name: {"preset" if name == "paper" else "algo": name} for name in ALGORITHMS}
OPTIONAL_SETTINGS = set(CRITIC_SETTINGS).union(*(algorithm.own_settings for algorithm in ALGORITHMS.values()))
WITH_ENSEMBLES = CHOICES | {
    "ensemble": {"ensemble_size": 3, "nudge_size": 30},
    "paper-ensemble": {"preset": "paper", "ensemble_size": 3},
}
HURRIED = {"discount": 0.8, "critic_learning_rate": 3e-3, "actor_learning_rate": 3e-3, "target_update_rate": 0.05}


def learner_and_replay(file, **settings):
    config = parse_config(QUICK | {"precision": "float32"} | settings)
    dataset = load_dataset(file)
    learner = Learner(config, describe(dataset))
    learner.agent.scales.fit(dataset, config.normalize_values)
    return learner, Replay(dataset, learner.agent.scales, config)


@pytest.fixture(scope="module")
def cloned_policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloned")
    arrays = point_arrays()
    arrays["actions"] = (50 - (arrays["observations"][:, :1] - 1000) / 5).clip(0, 100)
    run = train(
        write_hdf5(folder / "log.hdf5", arrays), out=folder / "run", env="Point-v0", algo="bc", **QUICK | {"steps": 500}
    )
    return export(run, folder / "cloned.onnx")


@pytest.mark.parametrize("name", sorted(WITH_ENSEMBLES.keys() - {"uwcql", "bc"}))
def test_each_learns_from_random_actions_and_is_calibrated(point_file, name):
    run = train(point_file, env="Point-v0", **QUICK | HURRIED | WITH_ENSEMBLES[name] | {"steps": 1200})
    policy = LocalPolicy(calibrate(export(run), point_file))
    assert evaluate(policy).mean_return > -8  # the data earns -24
    healthy = policy.act(point_arrays(seed=1)["next_observations"])
    assert_allclose(np.quantile(healthy.uncertainty, [0.25, 0.5, 0.9]), [0.25, 0.5, 0.9], atol=0.06)
    assert (healthy.q_variance > 0).all()
    assert policy.act([3000, 7]).uncertainty == 1
    assert policy.score([1100, 7], [90]).q_value < policy.score([1100, 7], [10]).q_value


def test_cloning_copies_the_data_and_is_calibrated(cloned_policy, point_file):
    policy = LocalPolicy(calibrate(cloned_policy, point_file, "calibrated.onnx"))
    assert_allclose(policy.act([[900, 7], [1100, 7]]).action, [[70], [30]], atol=3)
    healthy = policy.act(point_arrays(seed=1)["next_observations"]).uncertainty
    assert_allclose(np.quantile(healthy, [0.25, 0.5, 0.9]), [0.25, 0.5, 0.9], atol=0.06)
    assert policy.act([3000, 7]).uncertainty == policy.score([1100, 7], [100]).uncertainty == 1


def test_without_a_critic_the_q_outputs_are_absent_everywhere(cloned_policy):
    session = onnxruntime.InferenceSession(cloned_policy, providers=["CPUExecutionProvider"])
    assert [output.name for output in session.get_outputs()] == [
        "action",
        "novelty",
        "uncertainty",
        "surprise",
        "episode_uncertainty",
        "level",
        "evidence",
        "next_memory",
    ]
    with PolicyServer(cloned_policy, port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        assert (client.card.training.algorithm, client.card.absent_outputs) == ("bc", ["q_value", "q_variance"])
        for step in (client.act([1000, 7]), client.act([[1000, 7]] * 40), client.score([1000, 7], [50])):
            assert step.q_value is step.q_variance is None
            assert step.uncertainty.shape == step.action.shape[:-1]
        assert evaluate(client).mean_return > -8
        scraped = fetch(server.metrics_url)
    assert "uwcql_novelty_count" in scraped
    assert "uwcql_q_variance" not in scraped


def test_cloning_keeps_no_critics(cloned_policy):
    tensors = RunFolder(cloned_policy.with_name("run")).checkpoint().tensors
    assert {name.split(".")[1] for name in tensors if name.startswith("agent.")} == {"actor", "scales"}


def test_an_ensemble_serves_the_variance_between_its_critics(point_file):
    folder = RunFolder(train(point_file, ensemble_size=4, **QUICK))
    agent = folder.agent()
    scales, policy = agent.scales, LocalPolicy(export(folder.path))
    inputs = (
        scales.normalize_observations(torch.tensor([[1100.0, 7]])),
        scales.normalize_actions(torch.tensor([[20.0]])),
    )
    values = (agent.critics(*inputs) * scales.reward_scale).numpy()
    step = policy.score([1100, 7], [20])
    assert values.shape == (4, 1)
    assert_allclose([step.q_value, step.q_variance], [values.mean(), values.var()], rtol=0.01)
    assert (policy.card.uncertainty.ensemble_size, policy.card.uncertainty.dropout_samples) == (4, 0)


def test_the_paper_preset_has_the_papers_table(point_file):
    uwcql("train", point_file, "--preset", "Paper", "--out", "run", "--config", write_settings("few.toml", steps=2))
    table = {"discount": 0.99, "target_update_rate": 0.005, "batch_size": 256, "actor_width": 256, "critic_width": 256}
    table |= {"actor_learning_rate": 3e-4, "critic_learning_rate": 3e-4, "actor_delay": 2, "dropout_samples": 16}
    assert table.items() <= used_settings(RunFolder(Path("run")).config()).items()
    assert RunFolder(Path("run")).card().training.preset == "paper"
    assert parse_config({"preset": "paper"}).steps == 1_000_000


@pytest.mark.parametrize("name", CHOICES)
def test_a_restored_learner_goes_on_exactly(point_file, name):
    def advance(learner, replay, steps):
        for step in steps:
            learner.update(learner.prepare(step), replay, torch.Generator().manual_seed(step))

    first, replay = learner_and_replay(point_file, **CHOICES[name])
    second, _ = learner_and_replay(point_file, **CHOICES[name], seed=1)
    advance(first, replay, range(28, 34))
    second.load_state_dict(first.state_dict())
    for learner in (first, second):
        advance(learner, replay, range(34, 38))
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", CHOICES)
def test_a_setting_changes_an_update_only_for_the_recipes_listed_as_reading_it(point_file, name):
    dataset = load_dataset(point_file)
    base = parse_config(QUICK | {"precision": "float32", "steps": 8, "batch_size": 16} | CHOICES[name])
    base = base.model_copy(update={"nudge_size": 30.0})

    def weights(config):
        learner, generator = Learner(config, describe(dataset)), torch.Generator().manual_seed(0)
        learner.agent.scales.fit(dataset, config.normalize_values)
        replay = Replay(dataset, learner.agent.scales, config)
        if learner.agent.has_critics:
            learner.start_values_at(10)  # so that some nudges reach their limit and some do not
        for step in range(1, 9):
            learner.update(learner.prepare(step), replay, generator)
        return torch.cat([weight.flatten() for weight in learner.agent.parameters()])

    unchanged = weights(base)
    # The dropout settings shape the exported file of every critic, and tests/modelling has the other four.
    elsewhere = {"one_route", "imagined_share", "tie_weight", "doubt_weight", "fence_weight"}
    for setting in OPTIONAL_SETTINGS - {"dropout_rate", "dropout_samples", "ensemble_size"} - elsewhere:
        value = getattr(base, setting)
        other = not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value / 20 or 0.5
        changes = not torch.equal(weights(base.model_copy(update={setting: other})), unchanged)
        assert changes == (name in algorithms_that_read(setting)), setting


def test_every_algorithm_names_only_real_settings():
    assert OPTIONAL_SETTINGS.union(*(each.defaults for each in ALGORITHMS.values())) <= TrainConfig.model_fields.keys()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.calls.append((str(operation), tree_map_only(torch.Tensor, lambda x: x.shape, (arguments, options))))
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("name", WITH_ENSEMBLES)
def test_an_update_could_be_captured(point_file, name):
    """A CUDA graph replays fixed operations, and can neither read a value back nor copy one from Python."""
    learner, replay = learner_and_replay(point_file, **WITH_ENSEMBLES[name])
    generator, seen = torch.Generator(), {}
    for step in range(27, 35):
        parts = learner.prepare(step)
        with Recorder() as recorder:
            learner.update(parts, replay, generator)
        assert seen.setdefault(parts, recorder.calls) == recorder.calls
        operations = {operation.split(".")[1] for operation, _ in recorder.calls}
        assert "_fused_adam_" in operations
        assert not operations & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", sorted(CHOICES.keys() - {"bc"}))
def test_a_captured_cuda_run_learns_and_exports(point_file, name):
    settings = LEARNING if name == "uwcql" else QUICK
    run = train(point_file, env="Point-v0", device="cuda", **settings | HURRIED | CHOICES[name] | {"steps": 1200})
    assert evaluate(LocalPolicy(export(run))).mean_return > -8
