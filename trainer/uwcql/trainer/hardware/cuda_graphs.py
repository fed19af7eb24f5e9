"""Replaying an update as one CUDA graph: its hundreds of small kernels take longer to launch than to run."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

# CUDA's libraries allocate on their first calls, which a capture does not allow.
WARM_UP_CALLS = 3


class GraphedUpdate[Kind: Hashable, Result]:
    """Calls `update`, through a graph for each kind of update. Each call overwrites that kind's last result.

    For one kind, `update` must always run the same operations, and must never wait for or copy from the CPU.
    """

    def __init__(self, update: Callable[[Kind], Result]) -> None:
        self._update = update
        self._calls: Counter[Kind] = Counter()
        self._graphs: dict[Kind, tuple[torch.cuda.CUDAGraph, Result]] = {}
        self._stream = torch.cuda.Stream()

    def __call__(self, kind: Kind) -> Result:
        self._calls[kind] += 1
        if self._calls[kind] <= WARM_UP_CALLS:
            return self._warm_up(kind)
        if kind not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                self._graphs[kind] = graph, self._update(kind)
        graph, result = self._graphs[kind]
        graph.replay()
        return result

    def _warm_up(self, kind: Kind) -> Result:
        """Run an ordinary update, on the stream that the graph will later be captured on."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._update(kind)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result
