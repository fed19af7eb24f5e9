"""An episode's memory: the graph's `next_memory`, and its stand-in for files that lack it."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal, assert_equal
from tiny_policies import edited

from uwcql.serving import LocalPolicy
from uwcql.serving.runtime.graph import PolicyGraph


@pytest.fixture
def older_policy(tiny_policy):
    return edited(tiny_policy, "older.onnx", lambda graph: graph.output.pop())


@pytest.mark.parametrize(("rows", "remembered"), [(1, 1), (3, 0), (3, 2), (100, 100), (100, 40)])
def test_a_file_without_next_memory_gets_the_same_one(tiny_policy, older_policy, rows, remembered):
    inputs = {"observation": np.float32([[1100, 7]] * rows)}
    if remembered:
        inputs["memory"] = np.float32([[1092, 7, 50, *[8] * 10]] * remembered)
    expected = [[1100, 7, 25, 8, *[7] * 9]] * remembered + [[1100, 7, 25, *[0] * 10]] * (rows - remembered)
    for path in (tiny_policy, older_policy):
        graph = PolicyGraph(path.read_bytes(), path)
        memory, evidence = graph.run(["next_memory", "evidence"], inputs)
        assert_array_equal(memory, expected)
        assert_array_equal(evidence, memory[:remembered, 3:])
        assert_array_equal(graph.run(["action", "next_memory"], inputs)[1], expected)


def test_a_file_without_next_memory_gives_the_same_episode(tiny_policy, older_policy):
    episodes = [LocalPolicy(path, fallback_action=50).episode() for path in (tiny_policy, older_policy)]
    for index in range(20):
        newer, older = (episode.act([[1000 + 9 * (index % 2), 7], [1000, 7]]) for episode in episodes)
        assert_equal(tuple(newer), tuple(older))
    assert newer.fallback.tolist() == [True, False]


def test_a_lane_remembers_whatever_the_graph_returns(tiny_policy):
    def remember_a_level_8_higher(graph):
        graph.node[-1].output[0] = "plain_memory"
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32([8] + [0] * 12), "shift"))
        graph.node.append(onnx.helper.make_node("Add", ["plain_memory", "shift"], ["next_memory"]))

    episode = LocalPolicy(edited(tiny_policy, "shifted.onnx", remember_a_level_8_higher)).episode()
    assert [episode.act([1000, 7]).alarm_level for _ in range(2)] == [0, 8 / 8 / 4]
