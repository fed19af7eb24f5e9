"""Water treatment: a pump doses chlorine into a main, and an analyser reads what is left 10 minutes downstream.

The log shows neither how much chlorine the raw water uses up nor the analyser's lag. The same dose gives less when
more water flows, and the PI, tuned by the lambda rule for the least flow, does not look at the flow.
"""

import numpy as np
from plant import PI, Delay, Plant

DEAD_STEPS = 10


class Chlorine(Plant):
    sensors, actuators = ("residual", "target", "flow"), ("pump",)
    reward = "-abs(residual - target) - 0.0005 * pump"
    seconds, logged_steps = 60, 40_000

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self._flow, self._wanted_flow, self._demand = np.full(count, 400.0), np.full(count, 400.0), np.full(count, 0.8)
        self._mixed, self._read, self._target = np.ones(count), np.ones(count), np.ones(count)
        self._main = Delay(DEAD_STEPS, self._mixed)

    def read(self):
        residual, flow = self._read + self.noise(0.004), self._flow + self.noise(1)
        return np.column_stack([residual.round(3), self._target.round(2), flow.round()])

    def apply(self, actions):
        left = (16 * actions[:, 0] / self._flow - self._demand).clip(min=0)
        self._mixed = self._mixed + (left - self._mixed) / 3
        self._read = self._read + (self._main(self._mixed) - self._read) / 4
        self._demand += self.noise(0.003) - (self._demand - 0.8) / 600
        self._wanted_flow = self.now_and_then(self._wanted_flow, 240, 320, 480)
        self._flow += (self._wanted_flow - self._flow) / 12
        self._target = self.now_and_then(self._target, 200, 0.7, 1.4)

    def controller(self):
        loop = PI(gain=4.5, integral_steps=6, first=45.0, low=0, high=100, decimals=2)
        return lambda seen: loop(seen[:, 1:2] - seen[:, :1])

    @staticmethod
    def costs(seen, actions):
        return np.abs(seen[..., 0] - seen[..., 1]) + 0.0005 * actions[..., 0]
