import math

import pytest
import safetensors.torch
import torch
from torch import tensor
from torch.testing import assert_close

from uwcql.trainer.detector.surprise import Surprise, watched_errors
from uwcql.trainer.dynamics.descent import student_loss
from uwcql.trainer.dynamics.fitting import fit_dynamics
from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.runs import stored_dynamics
from uwcql.trainer.runs.folder import DYNAMICS, RunFolder

NOISE = 0.05


def tank_steps(rows, seed):
    """A valve from 0 to 100 fills a tank whose level is about 500, and waves rock it. Its second sensor is constant."""
    generator = torch.Generator().manual_seed(seed)
    levels, valves = 497 + 6 * torch.rand(rows, generator=generator), 100 * torch.rand(rows, generator=generator)
    after = levels + (valves - 50) / 25 + levels.sin() + NOISE * torch.randn(rows, generator=generator)
    before, after = (torch.stack([each, torch.full_like(each, 7)], dim=1) for each in (levels, after))
    return before, valves[:, None], after


@pytest.fixture(scope="module")
def model():
    return fit_dynamics(*tank_steps(20_000, seed=0), steps=250, seed=0)


def test_student_loss():
    loss = student_loss(tensor([0.0, 6.0]), tensor([1.0, 2.0]), freedom=3)
    assert float(loss) == pytest.approx((0 + 2 * math.log(4) + math.log(2)) / 2)


def test_it_predicts_the_next_observation_and_the_noise_in_the_plants_units(model):
    mean, deviation = model.predict_next(tensor([[499.0, 7], [501, 7]]), tensor([[75.0], [25]]))
    assert_close(mean, tensor([[500 + math.sin(499), 7], [500 + math.sin(501), 7]]), atol=0.02, rtol=0)
    assert_close(deviation[:, 0], tensor([NOISE, NOISE]), atol=0, rtol=0.2)


def test_it_tells_which_action_led_to_a_step(model):
    mean, deviation = model.predict_actions(tensor([[499.0, 7]]), tensor([[500 + math.sin(499), 7]]))
    assert_close(mean, tensor([[75.0]]), atol=0.5, rtol=0)
    assert_close(deviation, tensor([[25 * NOISE]]), atol=0, rtol=0.2)


def test_surprise_is_an_error_over_a_deviation_with_a_floor():
    model = DynamicsModel(1, 1).requires_grad_(False)  # its networks expect 0, with a deviation of log 2
    model.forward_model.linear_errors = tensor([[0.0], [-1], [1]])  # the change should equal the action
    model.inverse_model.linear_errors = tensor([[0.0], [2], [-2]])
    surprise = Surprise(model)(tensor([[10.0], [10]]), tensor([[1.0], [1]]), tensor([[11.0], [14]]))
    assert_close(surprise, tensor([[0.0, 0], [3, -6]]) / (math.log(2) + 0.07))


def test_healthy_steps_do_not_surprise_and_a_weak_valve_does(model):
    before, valves, after = tank_steps(2000, seed=1)
    healthy = Surprise(model)(before, valves, after)[:, [0, 2]]
    assert (healthy.mean(0).abs() < 0.1).all()
    assert ((healthy.std(0) > 0.5) & (healthy.std(0) < 1)).all()  # the floor makes it less than 1
    level, constant, valve = Surprise(model)(before, valves + 10, after).mean(0)
    assert level < -4 < -0.5 < constant < 0.5 < 4 < valve


def test_a_stored_model_gives_the_same_answers(model):
    stored = safetensors.torch.save({name: values.contiguous() for name, values in model.state_dict().items()})
    loaded, steps = DynamicsModel.from_tensors(safetensors.torch.load(stored)), tank_steps(10, seed=2)
    assert_close(loaded.errors(*steps), model.errors(*steps), atol=1e-4, rtol=0)


def test_a_run_fits_its_model_again_only_if_that_would_differ_or_is_damaged(tmp_path, monkeypatch):
    run, rows, fits = RunFolder(tmp_path), tank_steps(50, seed=0), []
    monkeypatch.setattr(
        stored_dynamics, "fit_dynamics", lambda *given, **how: fits.append(given) or fit_dynamics(*given, **how)
    )
    first, again = (stored_dynamics.dynamics_of(run, rows, steps=1, seed=0) for _ in range(2))
    assert len(fits) == 1
    assert_close(again.state_dict(), first.state_dict(), atol=0, rtol=0)
    other = tank_steps(50, seed=1)
    for arguments in ((rows, 1, 1), (rows, 2, 1), (other, 2, 1)):
        stored_dynamics.dynamics_of(run, *arguments)
    (tmp_path / DYNAMICS).write_bytes((tmp_path / DYNAMICS).read_bytes()[:200])
    stored_dynamics.dynamics_of(run, other, 2, 1)
    assert len(fits) == 5


def test_a_constant_sensor_has_no_error_at_all():
    seen, levers, after = torch.randn(3, 200, 1, generator=torch.Generator().manual_seed(0))
    rows = torch.cat([seen, 7 + 0 * seen], dim=1), levers, torch.cat([after, 7 + 0 * seen], dim=1)
    assert fit_dynamics(*rows, steps=3, seed=0).errors(*rows).errors.any(0).tolist() == [True, False, True]


def test_a_setpoint_is_not_watched_but_a_constant_sensor_is():
    before, valves, after = tank_steps(2000, seed=0)
    assert watched_errors(before, valves, after) is None
    setpoints = torch.rand(41, 1, generator=torch.Generator().manual_seed(1)).repeat_interleave(50, 0)
    before, after = torch.cat([before, setpoints[:2000]], dim=1), torch.cat([after, setpoints[1:2001]], dim=1)
    assert watched_errors(before, valves, after).tolist() == [1, 1, 0, 1]
