"""Faults to stress a policy with, as Gymnasium wrappers. The fault detector is never fitted on them."""

from collections import deque
from typing import Any, ClassVar

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv
from numpy.typing import ArrayLike

from uwcql.evaluator.environments import Env, continuous_actions, observation_layout
from uwcql.protos.card import flatten_observation
from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Floats
from uwcql.support import defaults

PUSH_STEPS, PUSH_PERIOD = 5, 25


class Fault(gym.Wrapper[Any, Any, Any, Any]):
    """The base of all faults: a wrapper that is healthy for the first `step` actions, and faulty from then on.

    Observations come out as flat rows. `index` is the sensor or motor that fails; left out, each episode draws one.
    `deviations` are the sensors' usual standard deviations, the unit of some severities.
    """

    default_severity: ClassVar[float | None] = None
    severities: ClassVar[tuple[type[float], float, float]] = (float, -1e6, 1e6)  # their type, least and most
    part: ClassVar[str | None] = None  # what `index` picks: "sensor", "motor", or None if it takes no index

    def __init__(
        self,
        env: Env,
        step: int = defaults.FAULT_STEP,
        severity: float | None = None,
        index: int | None = None,
        deviations: ArrayLike = 1.0,
    ) -> None:
        super().__init__(env)
        sensors, self._fields = observation_layout(env.observation_space)
        self.observation_space = spaces.Box(-np.inf, np.inf, (sensors,), np.float32)
        self._part_count = sensors if self.part == "sensor" else continuous_actions(env.action_space).low.size
        if index is not None and not 0 <= index < self._part_count:
            raise UwcqlError(f"There is no {self.part} {index}: they count from 0 to {self._part_count - 1}.")
        self.onset, self._chosen_index = step, index
        self.severity = (self.default_severity or 0.0) if severity is None else severity
        self.deviations = np.broadcast_to(np.asarray(deviations, np.float32), sensors)
        self.random = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        if seed is not None:  # a separate generator, so that the episode equals a healthy one up to the onset
            self.random = np.random.default_rng([seed, 0xFA17])
        self.index = int(self.random.integers(self._part_count)) if self._chosen_index is None else self._chosen_index
        self.age = -self.onset  # how many steps the fault has been on
        self.repair()
        observation, info = self.env.reset(seed=seed, options=options)
        return self._sensed(observation), info

    def step(self, action: Any) -> tuple[Floats, Any, bool, bool, dict[str, Any]]:
        if self.age >= 0:
            action = self.disturb(np.array(action))
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.age += 1
        return self._sensed(observation), reward, terminated, truncated, info

    def _sensed(self, observation: Any) -> Floats:
        reading = flatten_observation(observation, self._fields).copy()
        if self.age > 0:
            return self.misread(reading)
        self.remember(reading)
        return reading

    def repair(self) -> None:
        """Undo the last episode's fault."""

    def remember(self, reading: Floats) -> None:
        """Note a healthy reading, for faults that need one later. It is called for each one before the onset."""

    def disturb(self, action: Floats) -> Floats:
        """Return the action to apply in a faulty step. It may also change the robot itself."""
        return action

    def misread(self, reading: Floats) -> Floats:
        """Return the reading that the policy gets after a faulty step."""
        return reading


class SensorNoise(Fault):
    """Gaussian noise of `severity` deviations on every sensor."""

    default_severity = 0.3

    def misread(self, reading: Floats) -> Floats:
        return reading + self.severity * self.deviations * self.random.standard_normal(len(reading), np.float32)


class SensorBias(Fault):
    """One sensor reads `severity` deviations too high."""

    default_severity, part = 1.0, "sensor"

    def misread(self, reading: Floats) -> Floats:
        reading[self.index] += self.severity * self.deviations[self.index]
        return reading


class StuckSensor(Fault):
    """One sensor keeps its last healthy value."""

    part = "sensor"

    def remember(self, reading: Floats) -> None:
        self._last_healthy = reading[self.index]

    def misread(self, reading: Floats) -> Floats:
        reading[self.index] = self._last_healthy
        return reading


class FlippedSign(Fault):
    """One sensor reads with the opposite sign."""

    part = "sensor"

    def misread(self, reading: Floats) -> Floats:
        reading[self.index] *= -1
        return reading


class DelayedObservations(Fault):
    """Every reading arrives `severity` steps late. The last healthy one is held until the first is due."""

    default_severity, severities = 2, (int, 0, 10**6)

    def remember(self, reading: Floats) -> None:
        self._under_way = deque([reading], maxlen=int(self.severity) + 1)

    def misread(self, reading: Floats) -> Floats:
        self._under_way.append(reading)
        return self._under_way[0].copy()


class WeakMotor(Fault):
    """One motor gets only the share `severity` of its command."""

    default_severity, part = 0.3, "motor"

    def disturb(self, action: Floats) -> Floats:
        action.flat[self.index] *= self.severity
        return action


class LaggingMotors(Fault):
    """Every action takes effect `severity` steps late. The first is held until the next is due."""

    default_severity, severities = 2, (int, 0, 10**6)

    def repair(self) -> None:
        self._under_way: deque[Floats] = deque(maxlen=int(self.severity) + 1)

    def disturb(self, action: Floats) -> Floats:
        self._under_way.append(action)
        return self._under_way[0]


class _MujocoFault(Fault):
    @property
    def robot(self) -> MujocoEnv:
        if not isinstance(self.unwrapped, MujocoEnv):
            raise UwcqlError("This fault changes the physics, so it needs one of Gymnasium's MuJoCo environments.")
        return self.unwrapped


class _ScaledPhysics(_MujocoFault):
    """Multiplies the MuJoCo model's `arrays` by `severity` at the onset."""

    arrays: ClassVar[tuple[str, ...]]
    severities = (float, 1e-3, 1e3)
    _healthy: list[np.ndarray] | None = None

    def repair(self) -> None:
        self._scale(1.0)

    def disturb(self, action: Floats) -> Floats:
        if self.age == 0:
            self._scale(self.severity)
        return action

    def _scale(self, factor: float) -> None:
        model = self.robot.model
        self._healthy = self._healthy or [getattr(model, name).copy() for name in self.arrays]
        for name, healthy in zip(self.arrays, self._healthy, strict=True):
            getattr(model, name)[:] = factor * healthy
        mujoco.mj_setConst(model, mujoco.MjData(model))  # spare data, because this call overwrites it


class AddedMass(_ScaledPhysics):
    """Every body is `severity` times as heavy."""

    default_severity, arrays = 1.5, ("body_mass", "body_inertia")


class ChangedFriction(_ScaledPhysics):
    """Every surface has `severity` times its friction."""

    default_severity, arrays = 0.3, ("geom_friction",)


class Pushes(_MujocoFault):
    """Pushes the torso forwards or backwards with `severity` times the robot's weight, for 5 steps in every 25."""

    default_severity = 0.5

    def repair(self) -> None:
        self.robot.data.xfrc_applied[:] = 0

    def disturb(self, action: Floats) -> Floats:
        model, data = self.robot.model, self.robot.data
        if self.age % PUSH_PERIOD == 0:
            weight = model.body_mass.sum() * np.linalg.norm(model.opt.gravity)
            data.xfrc_applied[1, 0] = self.random.choice([-1, 1]) * self.severity * weight
        elif self.age % PUSH_PERIOD == PUSH_STEPS:
            self.repair()
        return action


class SeizingJoint(_MujocoFault):
    """One motor's joint gets dry friction of `severity` times that motor's full torque."""

    default_severity, severities, part = 0.3, (float, 0, 1e3), "motor"
    _healthy: np.ndarray | None = None

    def repair(self) -> None:
        model = self.robot.model
        # Check every motor that a later episode may draw, so that an unsuitable robot fails at the first reset.
        for motor in range(self._part_count) if self._chosen_index is None else [self.index]:
            if motor >= model.nu or int(model.actuator_trntype[motor]) != int(mujoco.mjtTrn.mjTRN_JOINT):
                raise UwcqlError(f"Motor {motor} of this robot does not drive a joint. Choose another with index=N.")
        if self._healthy is None:
            self._healthy = model.dof_frictionloss.copy()
        model.dof_frictionloss[:] = self._healthy

    def disturb(self, action: Floats) -> Floats:
        if self.age == 0:
            motor = self.robot.model.actuator(self.index)
            torque = abs(motor.gear[0]) * np.abs(motor.ctrlrange).max()
            self.robot.model.joint(motor.trnid[0]).frictionloss[:] += self.severity * torque
        return action


FAULTS: dict[str, type[Fault]] = {
    "noise": SensorNoise,
    "bias": SensorBias,
    "stuck": StuckSensor,
    "flip": FlippedSign,
    "delay": DelayedObservations,
    "mass": AddedMass,
    "friction": ChangedFriction,
    "weak-motor": WeakMotor,
    "push": Pushes,
    "lag": LaggingMotors,
    "seize": SeizingJoint,
}
