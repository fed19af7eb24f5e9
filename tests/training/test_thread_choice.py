import pytest
import torch
from helpers import QUICK
from safetensors.torch import load_file

from uwcql.trainer import train
from uwcql.trainer.hardware import thread_choice
from uwcql.trainer.hardware.thread_choice import ThreadChoice
from uwcql.trainer.training.learner import Learner

# Seconds an update, by the number of threads.
FREE_CORES, SHARED_CORES = {1: 0.0034, 2: 0.0027}, {1: 0.0034, 2: 0.17}


def updates_made(choice, costs, seconds):
    count = 0
    while seconds > 0:
        seconds -= costs[choice.threads]
        choice.count_update(costs[choice.threads])
        count += 1
    return count


def test_the_count_follows_the_load_at_little_cost():
    choice = ThreadChoice(2)
    for costs in (FREE_CORES, SHARED_CORES, FREE_CORES):
        assert updates_made(choice, costs, 60) > 0.92 * 60 / min(costs.values())


@pytest.mark.parametrize("rounds_otherwise", [False, True])
def test_changing_the_count_never_changes_the_weights(point_file, monkeypatch, rounds_otherwise):
    counts, update = [], Learner.update

    def noted_update(learner, *arguments, **keywords):
        counts.append(torch.get_num_threads())
        if rounds_otherwise and counts[-1] == 2:
            next(learner.agent.actor.parameters()).data += 1e-6
        return update(learner, *arguments, **keywords)

    alone = load_file(train(point_file, out="one", **QUICK) / "checkpoint.safetensors")
    monkeypatch.setattr(thread_choice, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(thread_choice, "RETRY_SECONDS", 0)
    monkeypatch.setattr(Learner, "update", noted_update)
    changing = load_file(train(point_file, out="two", **QUICK | {"threads": 2}) / "checkpoint.safetensors")
    assert all(torch.equal(alone[name], changing[name]) for name in alone)
    assert set(counts[2:]) == ({1} if rounds_otherwise else {1, 2})  # the first two are the trial
