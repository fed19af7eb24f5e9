"""d3rlpy's side of training_speed.py. It runs in an environment of its own, since d3rlpy pins an older Gymnasium."""

import sys
import time

import d3rlpy
import h5py


def main(dataset_file: str, steps: int, warm_up: int) -> None:
    with h5py.File(dataset_file) as file:
        arrays = {name: file[name][()] for name in ("observations", "actions", "rewards", "terminals", "timeouts")}
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    # Its defaults: batch 256, twin critics, two hidden layers of 256, and 3 x 10 sampled actions.
    cql = d3rlpy.algos.CQLConfig().create(device="cpu:0")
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
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
