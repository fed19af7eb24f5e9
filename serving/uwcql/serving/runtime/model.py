"""One loaded policy file with its alarm. It decides for rows that have been checked, from any number of streams."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uwcql.client.policy import OUTPUTS, Step
from uwcql.protos.card import default_action_names
from uwcql.protos.digests import layout_of
from uwcql.protos.errors import PolicyError, UwcqlError, first_line
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.packed_pb2 import PackedResponse
from uwcql.protos.policy_file import file_version
from uwcql.protos.policy_pb2 import LaneState, Layout
from uwcql.protos.tensors import Floats
from uwcql.serving.runtime.alarm import SUSPECTS, AlarmSettings, suspects
from uwcql.serving.runtime.checks import actions_for, all_finite, as_rows
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.serving.runtime.lanes import Lane
from uwcql.support.out_of_memory import unless_out_of_memory


class Shape(NamedTuple):
    """What a client's code depends on."""

    observations: tuple[str, ...]
    actions: tuple[str, ...]
    has_q: bool
    action_bounds: tuple[tuple[float, float], ...]

    def __str__(self) -> str:
        observations, actions = (
            f"{len(names)} {kind} ({', '.join(names)[:300]})"
            for kind, names in (("observations", self.observations), ("actions", self.actions))
        )
        bounds = ", ".join(f"{np.float32(low)!s} to {np.float32(high)!s}" for low, high in self.action_bounds)[:300]
        return f"{observations}, {actions} within {bounds}, and {'a' if self.has_q else 'no'} critic"


class Model:
    def __init__(self, path: Path, alarm: AlarmSettings) -> None:
        if not path.is_file():
            raise UwcqlError(f"There is no policy file at {path}. `uwcql export` writes one from a run.")
        content = path.read_bytes()
        self._graph, self.version = PolicyGraph(content, path), file_version(content)
        self.card = card = self._graph.card
        self.observation_size, self.action_size = card.observation_size, card.action_size
        self.outputs = [name for name in OUTPUTS if name not in card.absent_outputs]
        self._episode_outputs = [*self.outputs[:-1], "episode_uncertainty", "level", "evidence"]
        self._lacks_q = len(self.outputs) < len(OUTPUTS)
        actions = card.action_names or default_action_names(self.action_size)
        bounds = tuple(zip(card.action_low, card.action_high, strict=False))
        self.shape = Shape(tuple(card.observation_names), tuple(actions), not self._lacks_q, bounds)
        self.layout = layout_of(card)
        self.layout_reply = PackedResponse(layout=self.layout).SerializeToString()  # to append to another
        try:
            self._low, self._high = np.array([card.action_low, card.action_high], np.float32)[:, None]
            self._threshold, self._fallback = np.array([alarm.threshold(card.calibration)], np.float32), None
            self._no_step = bytes(4 * (self.observation_size + self.action_size))
            self._no_evidence = bytes(4 * MemoryLayout(card).channels)
            self.memory_bytes = len(self._no_step) + len(self._no_evidence)
            self._try_out()
        except Exception as error:
            unless_out_of_memory(error)
            raise UwcqlError(f"{path} failed a trial decision: {first_line(error)}") from error
        try:
            self._fallback = alarm.fallback(card)
        except UwcqlError as error:
            raise UwcqlError(f"{path}: {error}") from None
        self.has_fallback = self._fallback is not None

    def check_actions(self, expected: Layout) -> None:
        own = self.layout
        if expected.actions not in (0, own.actions) or expected.action_bounds not in (0, own.action_bounds):
            raise PolicyError(
                f"The model's actions are not those that this client began with: it now has {self.shape}. "
                "Check that they suit your plant, then call `info()` on the client, and open a new episode.",
                "FAILED_PRECONDITION",
            )

    def in_own_order(self, rows: Floats, names: Sequence[str], layout: int) -> Floats:
        """Rows whose columns are `names`. If there are none, `layout` is the order that their sender expects."""
        own = self.shape.observations
        if tuple(names := names[: len(own) + 1]) == own or (not names and layout in (0, self.layout.observations)):
            return rows
        if sorted(names) != sorted(own):
            raise PolicyError(
                f"The model's observations are now {', '.join(own)[:300]}, which is not what this client was told. "
                "Send a dict of them. Or change your arrays, call `info()` on the client, and open a new episode.",
                "FAILED_PRECONDITION",
            )
        places = {name: index for index, name in enumerate(names)}
        return rows.take([places[name] for name in own], axis=1)

    def restore(self, lane: Lane, state: LaneState, memory_is_ours: bool) -> None:
        """Take a lane over from another stream. Another version's memory is on other scales, and is left out."""
        named = [name for name in state.suspects[:SUSPECTS] if name in self.shape.observations]
        if state.suspects and not named:
            raise PolicyError("The episode's alarm names sensors that this model lacks.", "FAILED_PRECONDITION")
        lane.suspects, lane.alarmed_at = tuple(named), time.monotonic()
        if memory_is_ours and (memory := state.memory):
            if len(memory) != self.memory_bytes or not all_finite(np.frombuffer(memory, np.float32)):
                raise PolicyError("A lane's memory is not one that this model gave.")
            split = len(self._no_step)
            lane.last_step, lane.evidence = b"" if state.missed_step else memory[:split], memory[split:]

    def checked(self, observations: Floats, proposed_actions: Floats | None = None) -> tuple[Floats, Floats | None]:
        """A call's one row or batch, as the arguments of `decide`."""
        rows = as_rows(observations, "observation", self.observation_size)
        if proposed_actions is None:
            return rows, None
        return rows, actions_for(rows, proposed_actions, "proposed action", self.action_size)

    def decide(self, observations: Floats, proposed_actions: Floats | None = None) -> Step:
        """With no memory."""
        inputs = {"observation": observations}
        if proposed_actions is not None:
            inputs["proposed_action"] = proposed_actions
        rows = len(observations)
        quiet = np.zeros(rows, np.float32), np.zeros(rows, bool), np.zeros(rows, bool), [()] * rows
        return Step._make([*self._run(self.outputs, inputs), *quiet])

    def step(self, observations: Floats, lanes: Sequence[Lane]) -> tuple[Step, int]:
        """The next step of each row's episode, and how many alarms it raised. The lanes change only if it succeeds."""
        rows, memory, first = len(lanes), list[bytes](), []
        for row, lane in enumerate(lanes):
            memory += lane.last_step or self._no_step, lane.evidence or self._no_evidence
            if not lane.last_step:
                first.append(row)
        inputs = {
            "observation": observations,
            "memory": np.ndarray((rows, self.memory_bytes // 4), np.float32, b"".join(memory)),
        }
        names = [*self._episode_outputs, "uncertainty"] if first else self._episode_outputs
        actions, q_value, q_variance, novelty, uncertainty, levels, evidence, *alone = self._run(names, inputs)
        if first:  # they follow nothing, so they are judged as a call would be, and their evidence stands still
            kept = inputs["memory"][first, len(self._no_step) // 4 :]
            uncertainty[first], levels[first], evidence[first] = alone[0][first], kept.max(axis=1), kept
        levels /= self._threshold

        alarm, fallback, blamed, raised = np.zeros(rows, bool), np.zeros(rows, bool), [], 0
        for row, level in enumerate(levels.tolist()):
            lane = lanes[row]
            if lane.suspects or level > 1:
                now, alarm[row] = time.monotonic(), True
                if not lane.suspects:
                    raised += 1
                    lane.suspects, lane.alarmed_at, lane.sustained_since = suspects(evidence[row], self.card), now, None
                lane.sustained_since = (lane.sustained_since or now) if level > 1 else None
                if self._fallback is not None:
                    actions[row], fallback[row] = self._fallback, True
            blamed.append(lane.suspects)
            step = observations[row].tobytes() + actions[row].tobytes()
            if lane.recording:
                lane.recording.add(lane.last_step, step, bool(lane.suspects))
            lane.last_step, lane.evidence = step, evidence[row].tobytes()
        return Step(actions, q_value, q_variance, novelty, uncertainty, levels, alarm, fallback, blamed), raised

    def _run(self, names: list[str], inputs: dict[str, Floats]) -> list[Any]:
        """The Q outputs of a policy that lacks them are None."""
        outputs: list[Any] = self._graph.run(names, inputs)
        actions = outputs[0]
        # Searching bytes is the quickest test of a short array. NaN passes it, and is caught next.
        within_bounds = 1 not in (actions < self._low).tobytes() + (actions > self._high).tobytes()
        if not (within_bounds and all_finite(np.frombuffer(b"".join(outputs), np.float32))):
            raise PolicyError("The model's answer was not finite or not within bounds, and was withheld.", "INTERNAL")
        if self._lacks_q:
            outputs[1:1] = None, None
        return outputs

    def _try_out(self) -> None:
        """Take each path once, so that a file whose card does not match its graph is refused as it loads."""
        card = self.card
        sizes = {len(card.observation_names), len(card.observation_deviations), len(card.calibration.observation_means)}
        if sizes != {self.observation_size} or len(set(card.observation_names)) < self.observation_size:
            raise ValueError("its card does not describe each observation dimension")
        if not 0 < self._threshold[0] < np.inf:
            raise ValueError("its calibration gives no threshold")
        observations = np.array([card.calibration.observation_means], np.float32)
        if self.decide(observations).action.shape != (1, self.action_size):
            raise ValueError("its actions do not have the size that its card gives")
        self.step(observations, [Lane()])
