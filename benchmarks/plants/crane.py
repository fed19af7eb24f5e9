"""Materials handling: a gantry crane carries a swinging load to a place that changes every half minute or so.

The speed command reaches the drive 0.4 s late. The log shows neither the speeds nor the wind. The controller is
proportional with a ramp, gentle enough not to swing the load much, and does nothing to damp a swing.
"""

import numpy as np
from plant import Delay, Plant

DEAD_STEPS, SUBSTEPS, ROPE, GRAVITY = 2, 4, 6.0, 9.81


class Crane(Plant):
    sensors, actuators = ("trolley", "sway", "goal"), ("speed",)
    reward = "-abs(trolley + sway - goal) - 2 * abs(sway)"
    seconds, logged_steps = 0.2, 60_000

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self._place, self._speed, self._angle, self._turning, self._wind, self._goal = np.zeros((6, count))
        self._link = Delay(DEAD_STEPS, np.zeros(count))

    def read(self):
        sway = ROPE * np.sin(self._angle) + self.noise(0.002)
        return np.column_stack([self._place + self.noise(0.001), sway, self._goal]).round(3)

    def apply(self, actions):
        command, tick = self._link(actions[:, 0].copy()), self.seconds / SUBSTEPS
        self._wind += self.noise(0.003) - self._wind / 25
        for _ in range(SUBSTEPS):
            push = (command - self._speed) / 0.5
            pull = GRAVITY * np.sin(self._angle) + push * np.cos(self._angle) - self._wind
            self._turning -= tick * (pull / ROPE + 0.08 * self._turning)
            self._speed += tick * push
            self._angle += tick * self._turning
            self._place += tick * self._speed
        self._goal = self.now_and_then(self._goal, 150, -2, 2)

    def controller(self):
        speed = np.zeros((self.count, 1))

        def control(seen):
            wanted = (0.35 * (seen[:, 2:] - seen[:, :1])).clip(-1, 1)
            speed[:] += (wanted - speed).clip(-0.1, 0.1)
            return speed.round(3)

        return control

    @staticmethod
    def costs(seen, actions):
        return np.abs(seen[..., 0] + seen[..., 1] - seen[..., 2]) + 2 * np.abs(seen[..., 1])
