"""d3rlpy's side of training_speed.py. It runs in the peers' environment, since d3rlpy pins an older Gymnasium.

Usage: d3rlpy_cql.py DATASET_FILE STEPS WARM_UP MODE. The last line printed is transitions a second.
"""

import sys
import time

import d3rlpy
import h5py
import torch
from d3rlpy.algos.qlearning.torch import ddpg_impl

MODES = ("eager", "compiled", "eager-bfloat16", "compiled-bfloat16")


def main(dataset_file: str, steps: int, warm_up: int, mode: str) -> None:
    with h5py.File(dataset_file) as file:
        arrays = {name: file[name][()] for name in ("observations", "actions", "rewards", "terminals", "timeouts")}
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    torch.distributions.Distribution.set_default_validate_args(False)
    compiled = mode.startswith("compiled")
    if compiled:
        # d3rlpy ignores compile_graph off CUDA. Lift that check, and keep torch.compile without the CUDA graph.
        d3rlpy.algos.CQL.compiled = True
        ddpg_impl.CudaGraphWrapper = torch.compile
    # Its defaults: batch 256, twin critics, two hidden layers of 256, and 3 x 10 sampled actions.
    # A zero alpha_learning_rate spares it the Lagrange step, which the other trainers do not take.
    cql = d3rlpy.algos.CQLConfig(alpha_learning_rate=0, compile_graph=compiled).create(device="cpu")
    cql.build_with_dataset(dataset)
    if mode.endswith("bfloat16"):
        # d3rlpy has no such option, and reports its losses through NumPy, which lacks the type.
        for name in ("compute_target", "compute_critic_loss", "compute_actor_loss"):
            setattr(cql.impl, name, torch.autocast("cpu", torch.bfloat16)(getattr(cql.impl, name)))
        ddpg_impl.asdict_as_float = lambda losses: {name: loss.item() for name, loss in vars(losses).items()}
    times: list[float] = []
    cql.fit(
        dataset,
        n_steps=warm_up + steps,
        n_steps_per_epoch=warm_up + steps,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    seconds = times[-1] - times[warm_up - 1]
    print(cql.batch_size * steps / seconds)


if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[4] not in MODES or min(map(int, sys.argv[2:4])) < 1:
        sys.exit(f"usage: d3rlpy_cql.py DATASET_FILE STEPS WARM_UP {'|'.join(MODES)} (STEPS and WARM_UP from 1)")
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
