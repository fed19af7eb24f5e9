"""Time the three parts that we wrote although a library has them: Adam, SOAP and the packed messages.

pip install pytorch-optimizer    # for its SOAP
python benchmarks/own_parts.py
"""

import argparse
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import torch

from uwcql.protos.packed_pb2 import PackedRequest
from uwcql.protos.policy_pb2 import ActRequest
from uwcql.protos.tensors import read_tensor, write_tensor
from uwcql.trainer import load_dataset
from uwcql.trainer.algorithms.recipes import parse_config
from uwcql.trainer.data.loading import describe
from uwcql.trainer.dynamics import descent, fitting
from uwcql.trainer.optimizers.adam import Adam
from uwcql.trainer.optimizers.soap import COVARIANCE_MOMENTUM, MOMENTUM, REFRESH_STEPS, SQUARE_MOMENTUM, Soap
from uwcql.trainer.settings.automatic import resolve_hardware
from uwcql.trainer.training import learner
from uwcql.trainer.training.replay import Replay

NUDGES = {"uwcql": {"nudge_size": 30}, "bc": {}}
ROUNDS = 15
FITTED_ROWS, JUDGED_ROWS = 80_000, 10_000
FIRST_STEP = (
    "import time, torch; weight = torch.ones(1, requires_grad=True); started = time.perf_counter(); "
    "torch.optim.Adam([weight], fused=True).step(); print(time.perf_counter() - started)"
)


class LibraryOptimizer:
    """A `torch.optim` optimiser behind our interface, with its gradients found as cheaply as ours."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._group = optimizer, optimizer.param_groups[0]
        self.learning_rate = self._group["lr"]

    def minimize(self, loss: torch.Tensor, learning_rate: float | None = None) -> None:
        weights = self._group["params"]
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient.contiguous()
        if learning_rate is not None:
            self._group["lr"] = learning_rate
        self._optimizer.step()


class LibrarySoap:
    """pytorch-optimizer's, given matrices and vectors, since it would also rotate our axis of members."""

    def __init__(self, weights: list[torch.Tensor], _precision: torch.dtype) -> None:
        from pytorch_optimizer import SOAP

        self._weights, self._views = weights, [weight.detach().squeeze() for weight in weights]
        settings = {"shampoo_beta": COVARIANCE_MOMENTUM, "precondition_frequency": REFRESH_STEPS, "weight_decay": 0}
        self._optimizer = SOAP(self._views, betas=(MOMENTUM, SQUARE_MOMENTUM), **settings)

    def minimize(self, loss: torch.Tensor, learning_rate: float) -> None:
        for view, gradient in zip(self._views, torch.autograd.grad(loss, self._weights), strict=True):
            view.grad = gradient.squeeze()
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()


def in_turns(contenders: dict[str, Callable[[], object]], calls: int) -> dict[str, float]:
    """The median microseconds of a call of each."""
    rounds = [{name: timeit.timeit(call, number=calls) for name, call in contenders.items()} for _ in range(ROUNDS)]
    return {name: 1e6 * statistics.median(each[name] for each in rounds) / calls for name in contenders}


def compare_adam() -> None:
    def library(network: torch.nn.Module, rate: float) -> LibraryOptimizer:
        return LibraryOptimizer(torch.optim.Adam(network.parameters(), torch.tensor(rate), fused=True))

    def two_updates(algo: str, optimizer: Callable[..., object]) -> Callable[[], object]:
        config = resolve_hardware(parse_config({"algo": algo, "device": "cpu", "model_share": 0} | NUDGES[algo]))
        with mock.patch.object(learner, "Adam", optimizer):
            trained = learner.Learner(config, card)
        trained.agent.scales.fit(dataset, config.normalize_values)
        replay, generator = Replay(dataset, trained.agent.scales, config), torch.Generator()
        return lambda: [trained.update(trained.prepare(step), replay, generator) for step in (1, 2)]

    card = describe(dataset := load_dataset())
    print("| an update, µs | our Adam | torch.optim.Adam, fused |\n|---|---|---|")
    for algo in ("uwcql", "bc"):
        times = in_turns({"ours": two_updates(algo, Adam), "library": two_updates(algo, library)}, calls=50)
        print(f"| {algo} | {times['ours'] / 2:,.0f} | {times['library'] / 2:,.0f} |")
    first = statistics.median(float(subprocess.check_output([sys.executable, "-c", FIRST_STEP])) for _ in range(3))
    print(f"\ntorch.optim.Adam's first use in a process takes {first:.2f} s, for its imports.\n")


def compare_soap() -> None:
    def adam(weights: list[torch.Tensor], _precision: torch.dtype) -> LibraryOptimizer:
        return LibraryOptimizer(torch.optim.Adam(weights, betas=(MOMENTUM, SQUARE_MOMENTUM), fused=True))

    dataset = load_dataset()
    columns = [torch.from_numpy(each) for each in (dataset.observations, dataset.actions, dataset.next_observations)]
    steps, rate = parse_config({}).dynamics_steps, descent.LEARNING_RATE
    print("| optimiser | updates | learning rate | seconds | held-out loss |\n|---|---|---|---|---|")
    for name, optimizer, count, learning_rate in (
        ("our SOAP", Soap, steps, rate),
        ("pytorch-optimizer's SOAP", LibrarySoap, steps, rate),
        *(("torch.optim.Adam", adam, steps * factor, rate / less) for factor in (2, 4) for less in (1, 2)),
    ):
        with mock.patch.multiple(descent, Soap=optimizer, LEARNING_RATE=learning_rate):
            started = time.perf_counter()
            model = fitting.fit_dynamics(*(column[:FITTED_ROWS] for column in columns), steps=count, seed=0)
            seconds = time.perf_counter() - started
        missed = model.errors(*(column[-JUDGED_ROWS:] for column in columns))
        loss = descent.student_loss(missed.errors, missed.deviations(), descent.FREEDOM)
        print(f"| {name} | {count:,} | {learning_rate:g} | {seconds:.1f} | {loss:.2f} |", flush=True)
    print()


def compare_messages() -> None:
    def packed(array: np.ndarray) -> np.ndarray:
        request = PackedRequest()
        write_tensor(request.observation, array)
        return read_tensor(PackedRequest.FromString(request.SerializeToString()).observation, "observation")

    def plain(array: np.ndarray) -> np.ndarray:
        request = ActRequest()
        if array.ndim > 1:
            request.observation.shape.extend(array.shape)
        request.observation.values.extend(array.ravel().tolist())
        tensor = ActRequest.FromString(request.SerializeToString()).observation
        return np.array(tensor.values, np.float32).reshape(tensor.shape[:] or -1)

    print("| an array to bytes and back, µs | packed | plain message |\n|---|---|---|")
    for shape in ((17,), (376,), (256, 17)):
        array = np.random.default_rng(0).random(shape, np.float32)
        assert np.array_equal(packed(array), plain(array))
        times = in_turns({"packed": partial(packed, array), "plain": partial(plain, array)}, calls=200)
        print(f"| {' by '.join(map(str, shape))} values | {times['packed']:.1f} | {times['plain']:.1f} |")


def main() -> None:
    comparisons = {"adam": compare_adam, "soap": compare_soap, "messages": compare_messages}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=comparisons)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    for name in [only] if only else comparisons:
        comparisons[name]()


if __name__ == "__main__":
    main()
