"""One loaded policy file with its alarm: from observations to a `Step`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uwcql.client.policy import OUTPUTS, Step
from uwcql.protos.digests import layout_of
from uwcql.protos.errors import PolicyError, UwcqlError, first_line
from uwcql.protos.policy_file import file_version
from uwcql.protos.policy_pb2 import Layout
from uwcql.protos.stated_limits import outer_bounds
from uwcql.protos.tensors import Floats
from uwcql.serving.runtime.alarm import MAX_SUSPECTS, AlarmSettings, suspects
from uwcql.serving.runtime.checks import actions_for, all_finite, as_rows
from uwcql.serving.runtime.graph import PolicyGraph
from uwcql.serving.runtime.lanes import Lane, SavedLane
from uwcql.serving.runtime.signature import Signature
from uwcql.support.out_of_memory import raise_if_out_of_memory


class Model:
    """One version of a policy. It keeps nothing of an episode, so any number of episodes and threads may share it."""

    def __init__(self, path: Path, alarm: AlarmSettings) -> None:
        if not path.is_file():
            raise UwcqlError(f"There is no policy file at {path}. `uwcql export` writes one from a run.")
        content = path.read_bytes()
        self._graph, self.version = PolicyGraph(content, path), file_version(content)
        self.card = card = self._graph.card
        self.observation_size, self.action_size = card.observation_size, card.action_size
        self.outputs = [name for name in OUTPUTS if name not in card.absent_outputs]
        self._step_outputs = [name for name in self.outputs if name != "uncertainty"]
        self._step_outputs += "episode_uncertainty", "level", "next_memory"
        self.signature = Signature.of(card)
        self.digests = own = layout_of(card)
        # The digests that a client may expect of this model. 0 expects nothing.
        self._own_order, self._own_actions = (0, own.observations), (0, own.actions)
        self._own_bounds = (0, own.action_bounds)
        self.memory_layout = self._graph.memory_layout
        try:
            self._low, self._high = outer_bounds(card)[:, None]
            self._threshold, self._fallback = np.array([alarm.threshold(card.calibration)], np.float32), None
            self._try_out()
        except Exception as error:
            raise_if_out_of_memory(error)
            raise UwcqlError(f"{path} failed a trial decision: {first_line(error)}") from error
        try:
            self._fallback = alarm.fallback(card)
        except UwcqlError as error:
            raise UwcqlError(f"{path}: {error}") from None
        self.has_fallback = self._fallback is not None

    def check_actions(self, expected: Layout) -> None:
        """Refuse a client that expects other actions or bounds than this model's."""
        if expected.actions not in self._own_actions or expected.action_bounds not in self._own_bounds:
            raise PolicyError(
                f"The model's actions are not those that this client began with: it now has {self.signature}. "
                "Check that they suit your plant, then call `info()` on the client, and open a new episode.",
                "FAILED_PRECONDITION",
            )

    def in_own_order(self, rows: Floats, names: Sequence[str], expected_digest: int) -> Floats:
        """`rows`, whose columns are called `names`, with the columns in this model's order.

        Without names they cannot be reordered, and are refused if `expected_digest` is that of another order.
        """
        if not names and expected_digest in self._own_order:
            return rows
        own = self.signature.observations
        if tuple(names := names[: len(own) + 1]) == own:
            return rows
        if sorted(names) != sorted(own):
            raise PolicyError(
                f"The model's observations are now {', '.join(own)[:300]}, which is not what this client was told. "
                "Send a dict of them. Or change your arrays, call `info()` on the client, and open a new episode.",
                "FAILED_PRECONDITION",
            )
        places = {name: index for index, name in enumerate(names)}
        return rows.take([places[name] for name in own], axis=1)

    def restore(self, lane: Lane, saved: SavedLane, is_same_version: bool) -> None:
        """Put a new lane in the state that a client saved.

        Another version's memory is on other scales, so only the action in force is taken from it.
        """
        named = [name for name in saved.suspects[:MAX_SUSPECTS] if name in self.signature.observations]
        if saved.suspects and not named:
            raise PolicyError("The episode's alarm names sensors that this model lacks.", "FAILED_PRECONDITION")
        lane.suspects, lane.alarmed_at = tuple(named), time.monotonic()
        layout, memory = self.memory_layout, saved.memory
        if is_same_version and memory:
            if len(memory) != layout.size_bytes or not all_finite(np.frombuffer(memory, np.float32)):
                raise PolicyError("A lane's memory is not one that this model gave.")
            lane.memory = layout.after_gap(memory) if saved.missed_step else memory
            lane.has_last_step = not saved.missed_step
        elif len(memory) >= layout.step_bytes and all_finite(action := layout.action_of(layout.step_of(memory))):
            lane.memory = layout.with_action(lane.memory, action)

    def checked(self, observations: Floats, proposed_actions: Floats | None = None) -> tuple[Floats, Floats | None]:
        """Check a call's arrays, each one row or a batch, and return them as the batches that `decide` takes."""
        rows = as_rows(observations, "observation", self.observation_size)
        if proposed_actions is None:
            return rows, None
        return rows, actions_for(rows, proposed_actions, "proposed action", self.action_size)

    def decide(self, observations: Floats, proposed_actions: Floats | None = None) -> Step:
        """Decide for a checked batch outside any episode, so with no memory and no alarm.

        With `proposed_actions`, the scores are those of the proposals, and the actions are still the policy's.
        """
        if history := self.memory_layout.history:
            raise PolicyError(
                f"This policy sees the last {history} step{'s' * (history > 1)}, which a single call lacks. "
                "Use `policy.episode()` or the Episode stream, or train a policy with --history 0.",
                "FAILED_PRECONDITION",
            )
        inputs = {"observation": observations}
        if proposed_actions is not None:
            inputs["proposed_action"] = proposed_actions
        outputs, rows = self._run(self.outputs, inputs), len(observations)
        no_alarm = np.zeros(rows, np.float32), np.zeros(rows, bool), np.zeros(rows, bool), [()] * rows
        return Step._make((*map(outputs.get, OUTPUTS), *no_alarm))

    def actions_after(self, observations: Floats, pasts: Floats) -> Floats:
        """The actions for logged observations, each with its past, which has no columns if there is no history."""
        inputs, layout = {"observation": observations}, self.memory_layout
        if layout.history:
            inputs["memory"] = np.zeros((len(pasts), layout.size), np.float32)
            inputs["memory"][:, layout.next_past_places()] = pasts
        return self._run(["action"], inputs)["action"]

    def step(self, observations: Floats, lanes: Sequence[Lane]) -> tuple[Step, int]:
        """Decide the next step of each lane, from its row of a checked batch. Returns it and the count of new alarms.

        The lanes change only if it succeeds.
        """
        rows, layout = len(lanes), self.memory_layout
        gathered, first = list[bytes](), []
        for row, lane in enumerate(lanes):
            gathered.append(lane.memory)
            if not lane.has_last_step:
                first.append(row)
        memories = np.ndarray((rows, layout.size), np.float32, b"".join(gathered))
        names = [*self._step_outputs, "uncertainty"] if first else self._step_outputs
        outputs = self._run(names, {"observation": observations, "memory": memories})
        actions, uncertainty = outputs["action"], outputs["episode_uncertainty"]
        levels, next_memories = outputs["level"], outputs["next_memory"]
        if first:  # with no step before to compare with, they are scored like a call, and their evidence stands still
            uncertainty[first] = outputs["uncertainty"][first]
            levels[first] = layout.carry_evidence(memories, next_memories, first)
        levels /= self._threshold

        alarm, fallback, blamed, new_alarms = np.zeros(rows, bool), np.zeros(rows, bool), [], 0
        for row, level in enumerate(levels.tolist()):
            lane, memory = lanes[row], next_memories[row].tobytes()
            if lane.suspects or level > 1:
                alarm[row] = True
                new_alarms += self._update_alarm(lane, level, next_memories[row])
                if self._fallback is not None:
                    actions[row], fallback[row] = self._fallback, True
                    memory = layout.with_action(memory, actions[row])
            blamed.append(lane.suspects)
            if lane.recording:
                lane.recording.add(lane.memory if lane.has_last_step else b"", memory, bool(lane.suspects))
            lane.memory, lane.has_last_step = memory, True
        q_value, q_variance, novelty = outputs.get("q_value"), outputs.get("q_variance"), outputs["novelty"]
        return Step(actions, q_value, q_variance, novelty, uncertainty, levels, alarm, fallback, blamed), new_alarms

    def _update_alarm(self, lane: Lane, level: float, memory: Floats) -> bool:
        """Turn the lane's alarm on or keep it on, and time how long its level has been high. True if it was off."""
        now, is_new = time.monotonic(), not lane.suspects
        if is_new:
            lane.suspects = suspects(self.memory_layout.evidence_by_sensor(memory), self.signature.observations)
            lane.alarmed_at, lane.sustained_since = now, None
        lane.sustained_since = (lane.sustained_since or now) if level > 1 else None
        return is_new

    def _run(self, names: list[str], inputs: dict[str, Floats]) -> dict[str, Floats]:
        """The graph's outputs by name. It raises rather than return one that is not finite, or a wild action."""
        values: list[Any] = self._graph.run(names, inputs)
        outputs = dict(zip(names, values, strict=False))
        actions = outputs["action"]
        # Searching bytes is the quickest test of a short array. NaN passes it, and is caught next.
        within_bounds = 1 not in (actions < self._low).tobytes() + (actions > self._high).tobytes()
        if not (within_bounds and all_finite(np.frombuffer(b"".join(values), np.float32))):
            raise PolicyError("The model's answer was not finite or not within bounds, and was withheld.", "INTERNAL")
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
        if self._run(self.outputs, {"observation": observations})["action"].shape != (1, self.action_size):
            raise ValueError("its actions do not have the size that its card gives")
        self.step(observations, [Lane(self.memory_layout.blank())])
