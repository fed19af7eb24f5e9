"""An oven with a late sensor under a PI controller, and its log as a historian would export it."""

import datetime
from pathlib import Path

import numpy as np

COLUMNS = {"time": "Time", "obs": ["TI-1.PV", "TI-1.SP"], "action": "HEAT.OP"}
FORMULA = "-abs(`TI-1.PV` - `TI-1.SP`)"


class Oven:
    """A draught that the log does not show cools it, so only an integral finds the right power."""

    def __init__(self, seed, dead_time=3):
        self._rng, self.setpoint, self._draught = np.random.default_rng(seed), 200.0, 0.0
        self._temperatures = [200.0] * (dead_time + 1)

    def read(self):
        return [round(self._temperatures[0] + self._rng.normal(0, 0.02), 2), self.setpoint]

    def heat(self, power):
        self._draught += self._rng.normal(0, 0.03) - self._draught / 300
        now = self._temperatures[-1]
        self._temperatures = [*self._temperatures[1:], now + 0.05 * (power - 50) - 0.05 * (now - 200) - self._draught]
        if self._rng.random() < 0.01:
            self.setpoint = float(self._rng.integers(195, 206))


class PI:
    def __init__(self, gain=2.0, integral_gain=0.2):
        self._gain, self._integral_gain, self._integral = gain, integral_gain, 50.0

    def __call__(self, seen):
        error = seen[1] - seen[0]
        self._integral += self._integral_gain * error
        return round(self._integral + self._gain * error, 2)


def run(controller, steps, seed, dead_time=3):
    """A row for each step: the temperature, the setpoint and the power."""
    oven, rows = Oven(seed, dead_time), []
    for _ in range(steps):
        rows.append([*(seen := oven.read()), power := controller(seen)])
        oven.heat(power)
    return np.array(rows)


def write_log(path, steps=6000):
    """It has a row of units, a few holes, a night off, and no reward."""
    lines, start = ["Time;TI-1.PV;TI-1.SP;HEAT.OP;Mode", ";degC;degC;%;"], datetime.datetime(2026, 3, 27)
    for step, row in enumerate(run(PI(), steps, seed=0)):
        cells = [f"{value:g}" for value in row]
        if step % 1500 == 700:
            cells[step % 7 % 3] = "I/O Timeout"
        moment = start + datetime.timedelta(seconds=30 * step, hours=8 * (step >= steps // 2))
        lines.append(";".join([f"{moment:%d.%m.%Y %H:%M:%S}", *cells, "AUTO"]))
    Path(path).write_text("\n".join(lines) + "\n")
    return Path(path)
