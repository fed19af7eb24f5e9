import copy

import pytest
import torch
from torch.testing import assert_close

from uwcql.trainer.networks.critics import Critics
from uwcql.trainer.optimizers.adam import Adam
from uwcql.trainer.optimizers.soap import Soap


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def test_adam_matches_torch(generator):
    critics = Critics(2, 5 + 2, 256, True, generator)
    twin, inputs = (
        copy.deepcopy(critics),
        (torch.randn(8, 5, generator=generator), torch.rand(8, 2, generator=generator)),
    )
    ours, theirs = Adam(critics, 1e-3), torch.optim.Adam(twin.parameters(), lr=1e-3)
    for _ in range(3):
        ours.minimize(critics(*inputs).square().mean())
        theirs.zero_grad()
        twin(*inputs).square().mean().backward()
        theirs.step()
    assert_close(critics.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)


def test_soap_moves_a_vector_as_adam_does():
    ours, theirs = (torch.tensor([[[1.0, -2.0, 0.5]]], requires_grad=True) for _ in range(2))
    soap, adam = Soap([ours], torch.float32), torch.optim.Adam([theirs], lr=0.1, betas=(0.9, 0.99), eps=1e-12)
    for _ in range(20):
        soap.minimize(ours.pow(4).sum(), 0.1)
        adam.zero_grad()
        theirs.pow(4).sum().backward()
        adam.step()
    assert_close(ours, theirs)


def test_soaps_first_step_is_as_long_along_each_direction_of_the_gradient():
    """The gradient is a rotation of diag(1, 100). Adam would move all four entries by the learning rate."""
    rotation, weight = torch.tensor([[0.6, -0.8], [0.8, 0.6]]), torch.zeros(1, 2, 2, requires_grad=True)
    Soap([weight], torch.float32).minimize((weight * (rotation * torch.tensor([1.0, 100.0]))).sum(), 0.1)
    assert_close((rotation.T @ weight[0]).diagonal(), torch.tensor([-0.1, -0.1]))


@pytest.mark.parametrize(("precision", "skew"), [(torch.float32, 2), (torch.bfloat16, 1.4)])  # fewer bits resolve less
def test_soap_solves_a_skewed_regression_on_which_adam_stalls(generator, precision, skew):
    mixing = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0] * torch.logspace(0, -skew, 8)
    inputs, truth = torch.randn(200, 8, generator=generator) @ mixing.T, torch.randn(8, 4, generator=generator)
    ours, theirs = (torch.zeros(8, 4, requires_grad=True) for _ in range(2))
    soap, adam = Soap([ours], precision), torch.optim.Adam([theirs], betas=(0.9, 0.99))
    for step in range(200):
        rate = adam.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
        soap.minimize((inputs @ (ours - truth)).square().mean(), rate)
        adam.zero_grad()
        (inputs @ (theirs - truth)).square().mean().backward()
        adam.step()
    assert (ours - truth).abs().max() < 0.05
    assert (theirs - truth).abs().max() > 0.5
