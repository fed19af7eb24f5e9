from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import QUICK, free_port

from uwcql.client import PolicyClient, PolicyError
from uwcql.evaluator import evaluate
from uwcql.evaluator.environments import choose_environment, known_references, make_environment
from uwcql.evaluator.rollout import roll_out
from uwcql.evaluator.statistics import confidence_interval
from uwcql.protos.card import normalized_score
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment, ReferenceReturns
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.trainer import collect, export, train


def test_remote_and_local_scores_are_equal(hopper_policy):
    local = evaluate(LocalPolicy(hopper_policy), seed=5)
    with PolicyServer(hopper_policy, port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        remote = evaluate(client, seed=5)
    assert remote.returns == local.returns
    assert remote.seeds == list(range(5, 15))
    assert remote.normalized_score == pytest.approx(100 * (np.mean(local.returns) + 20.272305) / 3254.572305)


def test_lanes_give_what_a_plain_loop_gives():
    def policy(observations):
        return np.sign(observations[..., :3]) * 2  # out of bounds, so clipping shows in the control cost

    seen = []

    def choose(observations, lanes):
        seen.append(lanes)
        return policy(observations)

    episodes = list(roll_out(Environment(id="Hopper-v5"), range(35), choose))
    assert len({len(episode.rewards) for episode in episodes}) > 1
    env = gym.make("Hopper-v5")
    for seed, episode in enumerate(episodes):
        observation, rewards, done = env.reset(seed=seed)[0], [], False
        while not done:
            observation, reward, done, *_ = env.step(policy(observation).clip(-1, 1).astype(np.float32))
            rewards.append(reward)
        assert episode.rewards == rewards
        assert sum(seed in lanes for lanes in seen) == len(rewards)


def test_a_nan_action_stops_the_rollout():
    with pytest.raises(UwcqlError, match="not finite"):
        list(roll_out(Environment(id="Point-v0"), [0], lambda *_: np.float32([[np.nan]])))


@pytest.mark.parametrize(("count", "critical"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (1001, 1.9623)])
def test_the_interval_matches_the_t_table(count, critical):
    values = np.arange(count, dtype=float)
    margin = critical * values.std(ddof=1) / count**0.5
    low, high = confidence_interval(values)
    assert (values.mean() - low, high - values.mean()) == pytest.approx((margin, margin), rel=1e-4)


def test_one_episode_has_no_interval_and_a_new_task_no_score(point_policy):
    result = evaluate(LocalPolicy(point_policy), episodes=1)
    assert (result.return_interval, result.normalized_score) == (None, None)


def test_references_follow_the_task():
    assert normalized_score(12135, known_references("HalfCheetah-v5")) == pytest.approx(100)
    own = ReferenceReturns(random=0, expert=10)
    recorded = Environment(id="Walker2d-v5", options_json='{"healthy_reward": 2}')
    assert choose_environment(None, recorded, own) == (recorded, own)
    assert choose_environment("Walker2d-v4", recorded, own) == (Environment(id="Walker2d-v4"), own)
    assert choose_environment("HalfCheetah-v5", recorded, own)[1].expert == 12135


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Hopper-v5", "it has 11 observations and 3 actions, not 2 and 1"),
        ("CartPole-v1", "needs continuous ones"),
        ("Hoper-v5", "Did you mean: `Hopper`"),
        ("Hopper-v2", "Cannot make the environment Hopper-v2"),
        ("absent_package:Point-v0", "Cannot import 'absent_package'"),
    ],
)
def test_an_environment_that_does_not_fit_is_named(point_policy, env, message):
    with pytest.raises(UwcqlError, match=message):
        evaluate(LocalPolicy(point_policy), env=env)


def test_a_policy_trained_without_an_environment_needs_one(unplaced_point_policy):
    policy = LocalPolicy(unplaced_point_policy)
    with pytest.raises(UwcqlError, match="Name one with --env"):
        evaluate(policy)
    assert evaluate(policy, env="Point-v0").lengths == [20] * 10


def test_the_datasets_score_stays_on_its_own_tasks_scale(caplog):
    policy = LocalPolicy(export(train(collect("random", env="Walker2d-v5", episodes=2), **QUICK)))
    result = evaluate(policy, episodes=1, env="HalfCheetah-v5")
    assert result.dataset_score == pytest.approx(100 * (result.dataset_return - 1.629008) / 4590.670992)
    assert "trained for Walker2d-v5, not for HalfCheetah-v5" in caplog.text


def test_a_server_that_is_down_is_named():
    with PolicyClient(f"127.0.0.1:{free_port()}") as client, pytest.raises(PolicyError, match="No server answers"):
        evaluate(client)


def test_a_card_cannot_name_a_file():
    with pytest.raises(UwcqlError, match="could name a file"):
        make_environment(Environment(id="Hopper-v5", options_json='{"xml_file": "./robot.xml"}'))


def test_mujoco_leaves_nothing_behind(capfd):
    make_environment(Environment(id="HalfCheetah-v4")).close()
    assert (list(Path().iterdir()), *capfd.readouterr()) == ([], "", "")
