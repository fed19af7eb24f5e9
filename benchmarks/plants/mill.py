"""Metals: a cold mill rolls strip to a thickness, which a gauge reads 6 steps downstream of the rolls.

A gauge before the rolls sees the incoming strip 4 steps early, but the PI, tuned by the SIMC rule, does not look at it.
The log shows neither the strip's hardness, nor how the rolls swell as they warm, nor the screw's lag.
"""

import numpy as np
from plant import PI, Delay, Plant

DEAD_STEPS, EARLY_STEPS = 6, 4


class Mill(Plant):
    sensors, actuators = ("exit_um", "order_um", "entry_um"), ("gap_um",)
    reward = "-((exit_um - order_um) / 10) ** 2"
    seconds, logged_steps = 0.1, 50_000

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self._entry, self._hardness, self._swell = np.full(count, 1200.0), np.ones(count), np.zeros(count)
        self._gap, self._exit, self._order = np.full(count, 600.0), np.full(count, 900.0), np.full(count, 900.0)
        self._to_rolls, self._to_gauge = Delay(EARLY_STEPS, self._entry), Delay(DEAD_STEPS, self._exit)

    def read(self):
        return np.column_stack([self._exit + self.noise(0.5), self._order, self._entry + self.noise(1)]).round(1)

    def apply(self, actions):
        self._gap = self._gap + (actions[:, 0] - self._gap) / 3
        # The stand stretches under the load, so a harder strip keeps more of its thickness.
        kept = self._hardness / (1 + self._hardness)
        rolled = kept * self._to_rolls(self._entry) + (1 - kept) * (self._gap - self._swell)
        self._exit = self._to_gauge(rolled)
        self._entry = self._entry + self.noise(1.5) - (self._entry - 1200) / 80
        self._hardness += self.noise(0.001) - (self._hardness - 1) / 500
        self._swell += self.noise(0.2) - self._swell / 2000
        self._order = self.now_and_then(self._order, 400, 880, 920)

    def controller(self):
        loop = PI(gain=0.43, integral_steps=3, first=600.0, low=400, high=800, decimals=1)
        return lambda seen: loop(seen[:, 1:2] - seen[:, :1])

    @staticmethod
    def costs(seen, actions):
        return ((seen[..., 0] - seen[..., 1]) / 10) ** 2
