import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer.detector.monitor import SHARES, monitor_graph
from uwcql.trainer.detector.novelty import FeatureDistance
from uwcql.trainer.graphs.composing import as_model
from uwcql.trainer.networks.actors import BehaviourModel, GaussianActor
from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.networks.scales import Scales


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def critics(generator):
    return Critics(2, 5 + 2, 256, True, generator)


@pytest.fixture
def inputs(generator):
    return torch.randn(8, 5, generator=generator), torch.rand(8, 2, generator=generator)


def test_closed_form_variance_agrees_with_sampled_dropout(critics, inputs, generator):
    values, variance = critics.with_variance(*inputs, rate=0.1)
    with torch.no_grad():
        sampled = critics.sampled_variance(*inputs, critics.draw_masks(4000, 0.1, generator))
    assert_close(values, critics(*inputs))
    assert_close(variance, sampled, rtol=0.2, atol=0)


def test_masks_of_ones_give_the_plain_value(critics, inputs):
    values = critics.with_masks(critics.first_products(*inputs), torch.ones(2, 2, 3, 256))
    assert_close(values, critics(*inputs).unsqueeze(-1).expand(-1, -1, 3))


def test_bfloat16_keeps_small_differences_between_large_values(critics, inputs):
    torch.nn.init.constant_(critics.output.bias, 1000)  # where bfloat16 moves in steps of 4
    assert_close(critics(inputs[0].bfloat16(), inputs[1]), critics(*inputs), atol=0.02, rtol=0)


def test_samples_scored_in_parts_get_their_own_values(critics, inputs, generator):
    samples = torch.rand(8, 600, 2, generator=generator)  # enough for three parts
    values = critics.of_samples(inputs[0], samples)
    for index in (0, 599):
        assert_close(values[..., index], critics(inputs[0], samples[:, index]))


def test_the_gaussian_actor_reports_the_density_of_its_draws(inputs, generator):
    actor = GaussianActor(5, 2, 16, generator)
    actions, log_densities = actor.sample(inputs[0], 3, generator)
    means, log_deviations = actor.outputs(inputs[0]).unsqueeze(1).chunk(2, -1)
    squashed = TransformedDistribution(Normal(means, log_deviations.exp()), TanhTransform())
    assert_close(log_densities, squashed.log_prob(actions).sum(-1), atol=1e-3, rtol=0)
    assert_close(actor(inputs[0]), means.squeeze(1).tanh())


def test_the_behaviour_density_integrates_to_one_and_is_finite_on_the_bounds(generator):
    actions = torch.linspace(-1, 1, 20_001).unsqueeze(1)
    log_densities = BehaviourModel(1, 1, 16, generator)(torch.ones_like(actions), actions).detach()
    assert log_densities.isfinite().all()
    assert 2 * log_densities.exp().mean() == pytest.approx(1, abs=0.01)


@given(st.floats(-1e6, 1e6, width=32), st.floats(0, 1e6, width=32), st.floats(-1, 1, width=32))
def test_restored_actions_stay_within_bounds(low, width, action):
    scales = Scales(1, [low], [low + width])
    for restored in scales.restore_actions(torch.tensor([[action], [-1.0], [1.0]])):
        assert scales.action_low <= restored <= scales.action_high
        assert scales.normalize_actions(restored).isfinite()


def test_feature_distance_counts_deviations_along_each_direction(generator):
    distance = FeatureDistance(torch.randn(100_000, 2, generator=generator) * torch.tensor([1.0, 2.0]) + 5)
    points = torch.tensor([[8.0, 5.0], [5.0, 11.0], [8.0, 13.0]])
    assert_close(distance(points), torch.tensor([3.0, 3.0, 5.0]) / 2**0.5, rtol=0.02, atol=0)


def calibrated(healthy, scores):
    """The `uncertainty` of these novelties, from a graph that holds nothing but the monitor."""
    quantiles, layout = np.quantile(healthy, SHARES), MemoryLayout(ModelCard(observation_size=1))
    model = as_model(monitor_graph(layout, np.zeros(4), np.ones(4), quantiles, quantiles))
    inputs = {
        "novelty": np.float32(scores),
        "surprise": np.zeros((0, 1), "f4"),
        "previous_evidence": np.zeros((0, 4), "f4"),
    }
    return torch.from_numpy(open_session(model.SerializeToString()).run(["uncertainty"], inputs)[0])


def test_calibration_gives_the_share_of_lower_scores():
    assert_close(
        calibrated(np.arange(10_001.0), [-5.0, 2500, 9900, 9990, 1e9]), torch.tensor([0, 0.25, 0.99, 0.999, 1])
    )


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=30), st.lists(st.floats(0, 1e12), min_size=2, max_size=30))
def test_calibration_never_falls_and_stays_within_0_and_1(healthy, scores):
    shares = calibrated(healthy, sorted(scores))
    assert (shares.diff() >= 0).all()
    assert 0 <= shares[0] <= shares[-1] <= 1
