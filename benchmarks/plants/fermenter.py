"""Biotechnology: a stirrer keeps up a broth's dissolved oxygen, and a jacket holds its temperature.

Both probes are slow and late, and each loop has its own PI. Stirring warms the broth, warmth makes the cells breathe
faster, and oxygen dissolves with a power of the speed. The log does not show how many cells there are.
"""

import numpy as np
from plant import PI, Delay, Plant

OXYGEN_DEAD_STEPS, HEAT_DEAD_STEPS = 3, 5


class Fermenter(Plant):
    sensors, actuators = ("oxygen", "oxygen_sp", "temperature", "temperature_sp"), ("stirrer", "jacket")
    reward = "-abs(oxygen - oxygen_sp) / 5 - 2 * abs(temperature - temperature_sp)"
    seconds, logged_steps = 20, 50_000

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self._oxygen, self._probe, self._oxygen_sp = (np.full(count, 40.0) for _ in range(3))
        self._temperature, self._temperature_sp = np.full(count, 30.0), np.full(count, 30.0)
        self._wall, self._cells = np.full(count, 26.0), np.ones(count)
        self._membrane, self._pipe = Delay(OXYGEN_DEAD_STEPS, self._oxygen), Delay(HEAT_DEAD_STEPS, self._wall)

    def read(self):
        oxygen, temperature = self._probe + self.noise(0.1), self._temperature + self.noise(0.005)
        return np.column_stack([oxygen, self._oxygen_sp, temperature, self._temperature_sp]).round(2)

    def apply(self, actions):
        speed, jacket = actions[:, 0].clip(min=0) / 500, actions[:, 1]
        breathing = self._cells * 1.07 ** (self._temperature - 30) * self._oxygen / (self._oxygen + 2)
        self._oxygen = (self._oxygen + 0.15 * speed**1.5 * (100 - self._oxygen) - 9.45 * breathing).clip(0, 100)
        self._probe = self._probe + (self._membrane(self._oxygen) - self._probe) / 4
        self._wall = self._wall + (self._pipe(jacket) - self._wall) / 5
        self._temperature += (self._wall - self._temperature) / 40 + 0.08 * breathing + 0.024 * speed**3
        self._cells += self.noise(0.003) - (self._cells - 1) / 800
        self._oxygen_sp = self.now_and_then(self._oxygen_sp, 300, 30, 50)
        self._temperature_sp = self.now_and_then(self._temperature_sp, 600, 29, 31)

    def controller(self):
        stirring = PI(gain=3.5, integral_steps=9, first=500.0, low=200, high=900, decimals=0)
        cooling = PI(gain=2.5, integral_steps=42, first=26.0, low=10, high=40, decimals=2)
        return lambda seen: np.hstack([stirring(seen[:, 1:2] - seen[:, :1]), cooling(seen[:, 3:4] - seen[:, 2:3])])

    @staticmethod
    def costs(seen, actions):
        return np.abs(seen[..., 0] - seen[..., 1]) / 5 + 2 * np.abs(seen[..., 2] - seen[..., 3])
