import numpy as np
import onnx
import pytest

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.serving.runtime.graph import open_session
from uwcql.trainer.exporting.policy_graph import compose
from uwcql.trainer.graphs.composing import as_model, attach, keep_outputs, share_equal_constants
from uwcql.trainer.graphs.text import graph_from_text


def run(graph, **inputs):
    onnx.checker.check_model(model := as_model(graph), full_check=True)
    results = open_session(model.SerializeToString()).run(None, {name: np.float32(v) for name, v in inputs.items()})
    return {output.name: result.tolist() for output, result in zip(graph.output, results, strict=True)}


def scaling(source, result, factor):
    """Every such part calls its constant and its inner tensor the same."""
    body = f"inner = Mul({source}, factor)\n{result} = Identity(inner)"
    return graph_from_text(f"float[n] {source}", f"float[n] {result}", body, {"factor": factor})


def test_parts_meet_by_name_and_a_part_can_be_replaced():
    whole = onnx.GraphProto(name="whole")
    attach(whole, "first", scaling("x", "y", 2.0))
    attach(whole, "second", scaling("y", "z", 3.0))
    assert run(whole, x=[1]) == {"y": [2], "z": [6]}
    attach(whole, "second", scaling("y", "z", 5.0))
    keep_outputs(whole, ["absent", "z", "y"])
    assert list(run(whole, x=[1]).items()) == [("z", [10]), ("y", [2])]


@pytest.mark.parametrize(("factor", "constants"), [(2.0, 1), ([2.0], 2), (3.0, 2)])
def test_only_equal_constants_are_shared(factor, constants):
    whole = onnx.GraphProto(name="whole")
    attach(whole, "first", scaling("x", "y", 2.0))
    attach(whole, "second", scaling("y", "z", factor))
    share_equal_constants(whole)
    assert (len(whole.initializer), run(whole, x=[1])["z"]) == (constants, [2 * np.ravel(factor)[0]])


def test_any_actor_and_detector_compose_with_no_critic():
    actor = graph_from_text("float[batch, 1] observation", "float[batch, 1] action", "action = Neg(observation)", {})
    detector = graph_from_text(
        "float[batch, 1] scored_action, float[remembered, 1] last_observation, float[remembered, 1] last_action",
        "float[batch, 1] novelty, float[remembered, 2] surprise",
        "novelty = Identity(scored_action)\nsurprise = Concat <axis = 1> (last_action, last_observation)",
        {},
    )
    policy = compose(ModelCard(observation_size=1, action_size=1), actor, detector)
    assert run(policy, observation=[[2]]) == {"action": [[-2]], "novelty": [[-2]], "surprise": []}
    answers = run(policy, observation=[[2]], proposed_action=[[5]], memory=[[3, 4, *[0] * 7]])
    assert answers == {"action": [[-2]], "novelty": [[5]], "surprise": [[4, 3]]}
