"""Policies that see past steps: from training to the file, the server, and the commands that take them."""

import re
import shutil
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import oven
import pytest
import torch
from helpers import QUICK, ROOT, metric, point_arrays, refusal, wait_for
from numpy.testing import assert_allclose

from uwcql.client import PolicyClient
from uwcql.protos.errors import UwcqlError
from uwcql.serving import LocalPolicy, PolicyServer
from uwcql.serving.runtime.lanes import Lane, SavedLane
from uwcql.trainer import calibrate, collect, estimate, export, load_dataset, train
from uwcql.trainer.algorithms.losses import nudge_room, robust_cloning_loss
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.data.windows import Windows
from uwcql.trainer.networks.actors import SteppingActor
from uwcql.trainer.networks.scales import Scales
from uwcql.trainer.runs.folder import RunFolder
from uwcql.trainer.training.replay import Replay

FREE = {"port": 0, "metrics_port": 0, "grace": 0}
LOGGED = np.float32(oven.run(oven.PI(), 1500, seed=5))


@pytest.fixture(scope="session")
def oven_log(made_once):
    return made_once("oven-log", lambda folder: oven.write_log(folder / "oven.csv"))


@pytest.fixture(scope="session")
def oven_run(made_once, oven_log):
    settings = {"steps": 1500, "actor_width": 64, "threads": 1, "dynamics_steps": 100}
    return made_once("oven-run", lambda out: train(oven_log, out=out, algo="bc", columns=oven.COLUMNS, **settings))


@pytest.fixture(scope="session")
def oven_policy(made_once, oven_run):
    return made_once("oven", lambda folder: export(oven_run, folder / "oven.onnx"))


def cost(controller):
    rows = oven.run(controller, 1500, seed=9)
    return np.abs(rows[:, 0] - rows[:, 1]).mean()


def test_a_clone_of_a_raw_log_controls_like_its_pi_with_no_alarm(oven_policy):
    policy, steps = LocalPolicy(oven_policy), []
    assert (policy.card.period, policy.card.format_version, policy.card.dataset.lacks_rewards) == (30, 2, True)
    episode = policy.episode()
    assert cost(lambda seen: steps.append(episode.act(seen)) or steps[-1].action[0]) == pytest.approx(
        cost(oven.PI()), rel=0.05
    )
    assert not steps[-1].alarm


def test_taking_over_is_bumpless_and_raises_no_alarm(oven_policy):
    starts = np.arange(100, 1400, 20)
    told, untold = (LocalPolicy(oven_policy).episode() for _ in range(2))
    for step in range(30):
        seen, applied = LOGGED[starts + step, :2], LOGGED[starts + step - 1, 2:]
        answer, guess = (
            told.act(seen, applied_action=applied),
            untold.act(seen, applied_action=applied if step else None),
        )
        errors = [np.median(np.abs(each.action - LOGGED[starts + step, 2:])) for each in (answer, guess)]
        if step == 0:  # only the guess cannot know the integral
            assert 5 * errors[0] < errors[1] < LOGGED[:, 2].std()
        assert errors[0] < 0.3
    assert not answer.alarm.any()
    assert not guess.alarm.any()


def test_a_single_call_is_refused_with_the_fix(oven_policy):
    with PolicyServer(oven_policy, **FREE) as server, PolicyClient(server.address) as client:
        for policy in (client, LocalPolicy(oven_policy)):
            for call, arguments in ((policy.act, ()), (policy.score, ([50],))):
                code, message = refusal(call, [200, 200], *arguments)
                assert code == "FAILED_PRECONDITION"
                assert "policy.episode()" in message
                assert "--history 0" in message


def test_torch_the_server_and_the_manuals_loops_agree(oven_run, oven_policy):
    seen, in_force = LOGGED[200:215, None, :2], LOGGED[199:200, 2:]
    with PolicyServer(oven_policy, **FREE) as server, PolicyClient(server.address) as client:
        with client.episode() as episode:
            served = [
                episode.act(row, applied_action=None if step else in_force).action for step, row in enumerate(seen)
            ]
        with client.episode() as episode:
            choose = RunFolder(oven_run).agent().chooser()
            assert_allclose([episode.act(row).action for row in seen], [choose(row, [0]) for row in seen], atol=1e-3)

    [loop] = [
        code
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/history.md").read_text(), re.DOTALL)
        if "onnxruntime" in code
    ]
    for path in (oven_policy, export(oven_run, actor_only=True)):
        applied, readings = [], iter(seen)
        names = {"action_in_force": in_force, "read_sensors": readings.__next__, "apply": applied.append}
        with pytest.raises(StopIteration):
            exec(loop.replace('"policy.onnx"', repr(str(path))), names)
        assert_allclose(applied, served, atol=1e-3)
    assert [tensor.name for tensor in onnxruntime.InferenceSession(path).get_inputs()] == ["observation", "memory"]


def test_clearing_an_alarm_keeps_the_past_and_a_missed_step_or_a_new_version_keeps_the_action(oven_policy):
    policy = LocalPolicy(oven_policy)
    plain, cleared = policy.episode(), policy.episode()
    for row in LOGGED[:20, :2]:
        cleared.clear_alarm()
        assert cleared.act(row).action == plain.act(row).action

    model, lane = policy.model, Lane(policy.model.memory_layout.blank())
    last = [model.step(row, [lane])[0].action for row in LOGGED[:20, None, :2]][-1]
    later = LOGGED[None, 30, :2]
    for is_same_version in (True, False):
        restored = Lane(model.memory_layout.blank())
        model.restore(restored, SavedLane(0, lane.memory, missed_step=is_same_version), is_same_version)
        assert model.step(later, [restored])[0].action == policy.episode().act(later, applied_action=last).action


def test_after_missing_readings_it_takes_over_again_and_the_recording_is_cut(oven_policy):
    with (
        PolicyServer(oven_policy, record="seen", **FREE | {"grace": 5}) as server,
        PolicyClient(server.address) as client,
    ):
        for policy in (client, LocalPolicy(oven_policy)):
            with policy.episode() as episode:
                last = [episode.act(row).action for row in LOGGED[:20, :2]][-1]
                assert refusal(episode.act, [np.nan, 200])[0] == "INVALID_ARGUMENT"
                after = [episode.act(row).action for row in LOGGED[60:65, :2]]
            assert after[0] == LocalPolicy(oven_policy).episode().act(LOGGED[60, :2], applied_action=last).action
    assert sorted(len(np.load(path)["actions"]) for path in Path("seen").glob("*.npz")) == [4, 19]


def test_a_shadow_follows_the_applied_actions_and_recordings_calibrate(oven_policy):
    with (
        PolicyServer(oven_policy, shadow=oven_policy, record="seen", **FREE | {"grace": 5}) as server,
        PolicyClient(server.address) as client,
    ):
        with client.episode() as episode:
            for before, row in pairwise(LOGGED[:100]):
                episode.act(row[:2], applied_action=before[2:])
        wait_for(lambda: metric(server.metrics_url, "uwcql_shadow_disagreement_count") == 99)
        assert metric(server.metrics_url, "uwcql_shadow_disagreement_sum") == 0
    assert LocalPolicy(calibrate(oven_policy, "seen", "again.onnx")).card.uncertainty.calibration_rows == 98


def test_a_reload_may_not_add_a_history(oven_policy):
    signature = LocalPolicy(oven_policy).model.signature
    assert signature != signature._replace(has_history=False)
    assert "a history" in str(signature)


def test_later_commands_read_the_log_as_the_policy_did(oven_policy, oven_log):
    assert LocalPolicy(calibrate(oven_policy, oven_log, "again.onnx")).card.uncertainty.calibration_rows > 5900
    with pytest.raises(UwcqlError, match=r"no reward to estimate. Give --reward"):
        estimate(oven_policy, oven_log)
    result = estimate(oven_policy, oven_log, discount=0.9, steps=300, reward=oven.FORMULA)
    assert result.value == pytest.approx(result.behaviour_value, rel=0.3)
    with pytest.raises(UwcqlError, match=r"no reward, and uwcql needs one.* --reward.* --algo bc"):
        train(oven_log, config=oven_policy, algo="uwcql")
    again = RunFolder(train(oven_log, config=[QUICK, oven_policy], columns={"obs": "TI-1.PV"}, reward=oven.FORMULA))
    card = again.card()
    assert (card.history, card.reward_formula) == (LocalPolicy(oven_policy).card.history, oven.FORMULA)
    assert (card.observation_names, card.period, again.config().algo, again.config().steps) == (
        ["TI-1.PV"],
        30,
        "bc",
        60,
    )


def test_a_run_on_several_raw_logs_with_a_history_resumes_exactly(oven_log, monkeypatch):
    logs = [shutil.copy(oven_log, "a.csv"), oven.write_log("b.csv", steps=500)]
    settings = QUICK | {"steps": 20, "checkpoint_every": 10, "columns": oven.COLUMNS, "reward": oven.FORMULA}
    save = RunFolder.save

    def keep_half(run, checkpoint):
        save(run, checkpoint)
        if checkpoint.step == 10:
            shutil.copytree(run.path, "half")

    monkeypatch.setattr(RunFolder, "save", keep_half)
    whole = RunFolder(train(logs, out="whole", **settings))
    resumed = RunFolder(train("half", resume=True))
    assert whole.card().dataset.transitions > 6400
    assert whole.config().history == whole.card().history > 0
    torch.testing.assert_close(resumed.checkpoint().tensors, whole.checkpoint().tensors, atol=0, rtol=0)


def test_with_a_simulator_it_is_calibrated_on_its_own_rollouts_and_collects(point_file):
    policy = export(train(point_file, env="Point-v0", history=1, **QUICK))
    assert LocalPolicy(policy).card.uncertainty.calibrated_on.startswith("the policy's own rollouts")
    data = load_dataset(collect(policy, "noisy", episodes=34, noise=0))
    rows = np.arange(len(data.actions))
    replayed = LocalPolicy(policy).model.actions_after(data.observations, Windows(data, 1).before(rows))
    assert_allclose(replayed, data.actions, atol=1e-3)


@pytest.mark.parametrize(
    ("history", "message"), [(-1, "from 0 to 256"), ("many", "It is auto"), (20, "has 20 at most")]
)
def test_a_history_that_cannot_be_is_refused(history, message):
    with pytest.raises(UwcqlError, match=message):
        train(point_arrays(), history=history)
    assert not Path("runs").exists()


def test_a_critics_next_state_is_the_state_of_the_step_that_follows():
    dataset = load_dataset(point_arrays(episodes=3))
    scales = Scales(2, [0], [100], history=3)
    scales.fit(dataset, scale_rewards=True)
    replay = Replay(dataset, scales, parse_config({"precision": "float32"}))
    batch, rows = replay.for_critic(torch.Generator().manual_seed(0)), np.arange(60)
    states = scales.states(
        torch.from_numpy(dataset.next_observations), torch.from_numpy(Windows(dataset, 3).after(rows))
    )
    is_whole = batch.next_observations[:, 4] == 0  # no share of the window is unknown
    assert is_whole.sum() > 200
    assert torch.cdist(batch.next_observations[is_whole].double(), states.double()).amin(1).max() < 1e-5


def test_a_longer_window_takes_no_more_memory_in_training():
    dataset, peaks = load_dataset(point_arrays(episodes=2000)), []
    for history in (1, 10):
        tracemalloc.start()
        replay = Replay(dataset, Scales(2, [0], [100], history), parse_config({"precision": "float32"}))
        peaks.append(tracemalloc.get_traced_memory()[1] + sum(column.nbytes for column in replay.steps))
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


def test_the_features_of_a_past():
    scales = Scales(1, [0], [100], history=2)
    scales.past.change_scale[:] = torch.tensor([0.5, 10])
    steps = [9, 80, 7, 50]
    pasts = torch.tensor([[*steps, *counts] for counts in ((5, 5), (1, 2), (1, 1), (0, 1), (0, 0))]).float()
    assert_allclose(
        scales.past_features(torch.full((5, 1), 10.0), pasts),
        [
            [0.6, 0, 0, 2, 4, 3],
            [0.6, 0, 0.5, 2, 0, 0],
            [0.6, 0, 0.5, 2, 0, 0],
            [0.6, 0, 1, 0, 0, 0],
            [0, 1, 1, 0, 0, 0],
        ],
        rtol=1e-6,
    )


def test_an_actor_beyond_a_bound_stays_on_it_and_can_learn_its_way_back():
    actor = SteppingActor(Scales(1, [0], [100], history=1), 8, torch.Generator())
    torch.nn.init.zeros_(actor.output.weight)
    torch.nn.init.constant_(actor.output.bias, 1.5)
    action = actor(torch.tensor([[0, 0.5, 0, 0, 0]]))
    action.backward()
    assert (action.item(), actor.output.bias.grad.ravel().tolist()) == (1, [0.25, 0])


def test_the_robust_cloning_loss_is_square_up_to_its_tolerance_and_then_straight():
    actions, wanted = torch.tensor([[0.5, -3.0]], requires_grad=True), torch.zeros(1, 2, requires_grad=True)
    loss = robust_cloning_loss(actions, wanted, torch.tensor([1.0, 2.0]))
    loss.backward()
    assert loss.item() == (0.25 + (2 * 2 * 3 - 4)) / 2
    assert (actions.grad.tolist(), wanted.grad) == ([[0.5, -2]], None)


def test_nudges_get_room_only_where_the_past_leaves_the_moves_unexplained():
    misses = torch.tensor([[0, 0.1, 0.5, 3], [0, -0.2, 0.5, 3], [9, 0.3, 0.5, 3]])
    assert_allclose(nudge_room(misses, torch.tensor([0.1, 0.4, 0.1, 2])), [0, 0.1, 0.1, 1], rtol=1e-6)
