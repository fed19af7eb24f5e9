"""A run's metrics, written as JSON lines and for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.utils.tensorboard import SummaryWriter

from uwcql.trainer.runs.folder import TENSORBOARD, RunFolder

Record = Mapping[str, float | None]


@contextmanager
def metrics_log(run: RunFolder) -> Iterator[Callable[[Record], None]]:
    """Yields a function that logs a record, which has a `step`."""
    # An earlier attempt's events may run past its checkpoint, so they are written anew from the lines that were kept.
    for events in (run.path / TENSORBOARD).glob("events.out.tfevents.*"):
        events.unlink()
    with SummaryWriter(run.path / TENSORBOARD, purge_step=0) as board:

        def show(record: Record) -> None:
            for name, value in record.items():
                if name != "step" and value is not None:
                    board.add_scalar(name, value, record["step"])

        def log(record: Record) -> None:
            run.log(record)
            show(record)
            board.flush()

        for record in run.logged():
            show(record)
        yield log
