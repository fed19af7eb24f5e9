"""Policy files that are built by hand, so that a test can work out every answer. The default one steers `Point`.

With `offset = level - 1000`, where the level is the first sensor or the one called "level":

    action       50 - offset / 4, within 0 to 100
    novelty      |offset| / 128 + |proposed action - action| / 64
    q_value      -novelty
    q_variance   novelty / 4
    uncertainty  novelty / 2, at most 1

In an episode, the level should move by `action - 50` a step, and other sensors not at all. It misses by `error`:

    evidence     7/8 of what it was, plus |error| / 8
    alarm_level  evidence / 4, so the alarm fires once the evidence passes 4
    uncertainty  alarm_level, at most 1
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from uwcql.protos.card import METADATA_KEY, POLICY_FORMAT_VERSION, card_to_json
from uwcql.protos.memory import MemoryLayout
from uwcql.protos.policy_file import BLANK_CHECKSUM, sealed
from uwcql.protos.policy_pb2 import ModelCard

THRESHOLD = 4
GRAPH = """
<ir_version: 9, opset_import: ["" : 20]>
tiny (float[batch, {sensors}] observation, float[proposed, {actions}] proposed_action, float[remembered, {size}] memory)
=> (
    float[remembered] level, float[remembered] episode_uncertainty, float[remembered, {channels}] evidence,
    float[batch] uncertainty, float[batch] novelty, float[batch] q_variance, float[batch] q_value,
    float[batch, {actions}] action, float[batch, {size}] next_memory
) {{
    batch_rows = Shape <end = 1> (observation)
    seen = Clip(observation, least, most)
    offset = Gemm(seen, to_level, minus_target)
    steered = Gemm(offset, gains, middle)
    raised = Max(steered, low)
    action = Min(raised, high)

    proposed = Clip(proposed_action, least, most)
    candidates = Concat <axis = 0> (proposed, action)
    scored = Slice(candidates, first_row, batch_rows)
    gap = Sub(scored, action)
    distances = Concat <axis = 1> (offset, gap)
    weighted = Mul(distances, novelty_weights)
    novelty = ReduceL1 <keepdims = 0> (weighted, second_axis)
    q_value = Neg(novelty)
    q_variance = Mul(novelty, quarter)
    halved = Mul(novelty, half)
    uncertainty = Min(halved, one)

    remembered_rows = Shape <end = 1> (memory)
    now = Slice(seen, first_row, remembered_rows)
    before = Clip(memory, least, most)
    moved = MatMul(before, to_prediction)
    predicted = Sub(moved, idle_move)
    error = Sub(now, predicted)
    error_size = Abs(error)
    kept = MatMul(before, to_kept_evidence)
    added = MatMul(error_size, to_new_evidence)
    evidence = Add(kept, added)
    level = ReduceMax <keepdims = 0> (evidence, second_axis)
    level_share = Div(level, threshold)
    episode_uncertainty = Min(level_share, one)

    none = MatMul(offset, no_evidence)
    padded = Concat <axis = 0> (evidence, none)
    next_evidence = Slice(padded, first_row, batch_rows)
    next_memory = Concat <axis = 1> (observation, action, next_evidence)
}}
"""


def write_policy(path, sensors=("obs_0", "obs_1"), bounds=((0, 100),), actions=(), gain=1 / 4, env="Point-v0"):
    """`actions` are names, if they have any. The first, or the one called "valve", steers; others stay mid-range."""
    level = sensors.index("level") if "level" in sensors else 0
    valve = actions.index("valve") if "valve" in actions else 0
    is_level, is_valve = np.eye(len(sensors))[level], np.eye(len(bounds))[valve]
    low, high = np.transpose(bounds)
    middle, unit = (low + high) / 2, (high - low)[valve] / 100
    card = ModelCard(
        format_version=POLICY_FORMAT_VERSION,
        checksum=BLANK_CHECKSUM,
        observation_size=len(sensors),
        observation_names=sensors,
        observation_deviations=np.where(is_level, 128, 1),
        action_size=len(bounds),
        action_names=actions,
        action_low=low,
        action_high=high,
        environment={"id": env},
        dataset={"name": "point"},
        calibration={"observation_means": np.where(is_level, 1000, 7), "tail_start": THRESHOLD},
    )
    layout = MemoryLayout(card)
    places = np.eye(layout.size)
    constants = {
        "proposed_action": np.zeros((0, len(bounds))),  # with a default, an input is optional
        "memory": np.zeros((0, layout.size)),
        "to_level": is_level[:, None],
        "minus_target": [-1000],
        "gains": -gain * unit * is_valve[None],
        "middle": middle,
        "low": low,
        "high": high,
        "novelty_weights": [1 / 128] + [1 / 64] * len(bounds),
        "to_prediction": places[:, layout.observation] + places[:, layout.action] @ np.outer(is_valve, is_level) / unit,
        "idle_move": is_level * middle[valve] / unit,
        "to_kept_evidence": places[:, layout.evidence] * 7 / 8,
        "to_new_evidence": np.eye(len(sensors), layout.channels) / 8,
        "no_evidence": np.zeros((1, layout.channels)),
    } | {"least": -1e6, "most": 1e6, "quarter": 0.25, "half": 0.5, "one": 1, "threshold": THRESHOLD}
    arrays = {name: np.float32(value) for name, value in constants.items()}
    arrays |= {"first_row": np.int64([0]), "second_axis": np.int64([1])}
    model = onnx.parser.parse_model(
        GRAPH.format(sensors=len(sensors), actions=len(bounds), size=layout.size, channels=layout.channels)
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    model.metadata_props.add(key=METADATA_KEY, value=card_to_json(card))
    Path(path).write_bytes(sealed(model.SerializeToString()))
    return Path(path)


def edited(policy, path, edit):
    """A copy of a policy file, after `edit` has changed its graph."""
    model = onnx.load(policy)
    edit(model.graph)
    Path(path).write_bytes(sealed(model.SerializeToString()))
    return Path(path)
