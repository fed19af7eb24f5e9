from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import point_arrays, write_hdf5
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from uwcql.trainer import load_dataset
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.data.dataset import Dataset
from uwcql.trainer.data.merit import episode_weights, merits
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.training.replay import MAX_SPAN, Replay

EVEN = {"return_preference": 0, "critic_return_preference": 0, "opening_preference": 0, "precision": "float32"}


def replay_of(dataset, **settings):
    if isinstance(dataset, dict):
        dataset = load_dataset(write_hdf5("log.hdf5", dataset))
    config = parse_config(EVEN | {"batch_size": 40_000} | settings)
    return Replay(dataset, Scales(dataset.observations.shape[1], [0], [100]), config)


def counting(lengths, falls=False, stride=1):
    """Episodes whose observation is the step's number, and whose reward is one more."""
    numbers = np.arange(sum(lengths), dtype=np.float32)[:, None] * stride
    terminals = np.isin(np.arange(len(numbers)), np.cumsum(lengths) - 1) & falls
    return Dataset(
        "count",
        numbers,
        numbers * 0,
        numbers[:, 0] + 1,
        numbers + 1,
        terminals,
        np.array(lengths),
        np.zeros(len(lengths)),
    )


def seeded():
    return torch.Generator().manual_seed(0)


def test_the_actor_and_the_critic_each_draw_episodes_by_return():
    arrays = point_arrays(episodes=2) | {"rewards": np.repeat([0.0, 1.0], 20)}
    replay = replay_of(
        arrays, return_preference=np.log(9), critic_return_preference=np.log(3), discount=0.9, trace_decay=0
    )
    assert replay.for_actor(seeded()).rewards.mean() == pytest.approx(0.9, abs=0.01)
    assert replay.for_critic(seeded()).rewards.mean() == pytest.approx(0.75, abs=0.01)
    assert replay.typical_value() == pytest.approx(7.5)


def test_a_fragment_is_drawn_like_an_average_episode():
    arrays = {name: array[:41] for name, array in point_arrays().items()}
    arrays["rewards"] = np.repeat([-3.0, -1, 0], [20, 20, 1])
    replay = replay_of(arrays, critic_return_preference=np.log(4), discount=0)
    assert replay.typical_value() == pytest.approx((20 * -3 + 4 * 20 * -1) / (20 + 4 * 20 + 2))


@pytest.mark.parametrize("luck", [0, 20])
def test_an_episode_is_judged_by_its_play_and_not_by_its_start(luck):
    rng = np.random.default_rng(0)
    starts, skill = rng.uniform(-1, 1, (400, 3)).astype(np.float32), rng.integers(2, size=400).astype(float)
    returns = skill + luck * starts[:, 0] ** 2
    found = merits(replace(counting([1] * 400), observations=starts, episode_returns=returns))
    assert np.corrcoef(found, skill)[0, 1] > 0.3
    assert abs(np.corrcoef(found, starts[:, 0] ** 2)[0, 1]) < 0.6
    assert luck or found.tolist() == (skill - 1).tolist()


def test_one_freak_episode_does_not_become_the_whole_dataset():
    weights = episode_weights(np.array([0.0] + [-1] * 999), preference=12)
    assert 0.25 < weights[0] / weights.sum() < 10**-0.5
    assert episode_weights(np.repeat([0.0, -1], 10), preference=12)[-1] == np.exp(-12)


def test_one_freak_loss_does_not_make_the_other_episodes_look_alike():
    returns = np.array([-99_999.0] + [50] * 20 + [100] * 20)
    dataset = replace(counting([1] * 41), observations=np.zeros((41, 1), np.float32), episode_returns=returns)
    assert merits(dataset).tolist() == [-1] * 21 + [0] * 20


@given(st.lists(st.floats(-1e4, 0), max_size=40), st.floats(0, 50))
def test_any_merits_give_weights_that_are_even_enough(others, preference):
    weights = episode_weights(np.array([0, *others]), preference)
    assert weights.sum() ** 2 / (weights @ weights) >= min(10, len(weights) / 2) - 1e-9


def test_an_opening_fades_out_and_is_drawn_more_often():
    replay = replay_of(counting([4, 2]), opening_share=0.5, opening_preference=2)
    assert replay.steps.openings.tolist() == [1, 0.5, 0, 0, 1, 0]
    counts = replay.for_actor(seeded()).observations.long().flatten().bincount()
    assert_close(counts / counts.sum(), torch.tensor([3, 2, 1, 1, 3, 1]) / 11, atol=0.01, rtol=0)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.booleans(), st.floats(0, 1))
def test_a_span_sums_its_rewards_and_stays_in_its_episode(lengths, falls, trace_decay):
    batch = replay_of(counting(lengths, falls), trace_decay=trace_decay, discount=0.5, batch_size=30).for_critic(
        seeded()
    )
    ends = np.cumsum(lengths)
    for first, _, reward, after, discount, _ in zip(*batch, strict=True):
        first, after = int(first), int(after)
        end = ends[ends > first][0]
        assert first < after <= min(end, first + MAX_SPAN)
        assert reward == pytest.approx(sum(0.5**age * (first + age + 1) for age in range(after - first)), rel=1e-5)
        assert discount == (0 if falls and after == end else 0.5 ** (after - first))


def test_spans_have_geometric_lengths():
    batch = replay_of(counting([100_000]), trace_decay=0.5).for_critic(seeded())
    counts = (batch.next_observations - batch.observations).long().flatten().bincount()
    assert_close(counts[:4] / counts.sum(), torch.tensor([0, 0.5, 0.25, 0.125]), atol=0.01, rtol=0)


def test_a_thinned_log_gives_single_steps():
    batch = replay_of(counting([50], stride=2), trace_decay=1).for_critic(seeded())
    assert (batch.next_observations - batch.observations == 1).all()
