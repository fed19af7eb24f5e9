"""What the simulated plants share: running several at once under a controller, and logging one as a table."""

import datetime
from collections import deque

import numpy as np


class Plant:
    """`count` copies of a plant. Disturbances and setpoints depend on the seed alone, so controllers meet the same.

    A subclass names its columns, and gives `read`, `apply`, `costs` and its own `controller`.
    """

    sensors: tuple[str, ...]
    actuators: tuple[str, ...]
    reward: str  # `costs` as a formula, negated
    seconds: float
    logged_steps: int

    def __init__(self, count, seed):
        self.count, self.rng = count, np.random.default_rng(seed)

    def noise(self, deviation):
        return self.rng.normal(0, deviation, self.count)

    def now_and_then(self, value, mean_steps, low, high):
        """`value`, of which each entry is now and then replaced by a new one."""
        return np.where(self.rng.random(self.count) < 1 / mean_steps, self.rng.uniform(low, high, self.count), value)


class Delay:
    """Gives back what it was given `steps` calls ago."""

    def __init__(self, steps, first):
        self._values = deque([first] * steps)

    def __call__(self, value):
        self._values.append(value)
        return self._values.popleft()


class PI:
    """A controller in velocity form, as a control system runs it. Its output is logged with `decimals` places."""

    def __init__(self, gain, integral_steps, first, low, high, decimals):
        self._gain, self._integral_steps, self._bounds, self._decimals = gain, integral_steps, (low, high), decimals
        self._output, self._error = first, 0.0

    def __call__(self, error):
        move = self._gain * (error - self._error + error / self._integral_steps)
        self._output, self._error = np.clip(self._output + move, *self._bounds), error
        return self._output.round(self._decimals)


def run(plant, controller, steps):
    """The readings and the actions, both (steps, copies, size)."""
    readings, actions = [], []
    for _ in range(steps):
        readings.append(plant.read())
        actions.append(controller(readings[-1]))
        plant.apply(actions[-1])
    return np.array(readings), np.array(actions)


def write_log(kind, path, seed=0):
    """One plant under its own controller. Nobody ever takes over, and nothing is added to the actions."""
    plant, start = kind(1, seed), datetime.datetime(2026, 1, 5)
    rows = np.concatenate(run(plant, plant.controller(), kind.logged_steps), axis=2)[:, 0]
    with path.open("w") as file:
        print("time", *kind.sensors, *kind.actuators, sep=",", file=file)
        for step, row in enumerate(rows):
            moment = start + datetime.timedelta(seconds=kind.seconds * step)
            print(moment.isoformat(timespec="milliseconds"), *(f"{value:g}" for value in row), sep=",", file=file)


def cost_and_travel(kind, controller=None, count=32, steps=2500, seed=3000):
    """The mean cost a step, and the actuators' mean move a step. Without a controller, the plant's own runs it."""
    plant = kind(count, seed)
    readings, actions = run(plant, controller or plant.controller(), steps)
    return float(kind.costs(readings, actions).mean()), float(np.abs(np.diff(actions, axis=0)).mean())
