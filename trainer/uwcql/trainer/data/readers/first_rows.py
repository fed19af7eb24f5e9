"""What the top of a table shows: rows of units under the header, and a clock that the user has not named."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from uwcql.trainer.data.readers.cells import is_number, looks_like_a_time
from uwcql.trainer.data.readers.no_reading import means_no_reading
from uwcql.trainer.data.readers.totals import Batch, holds_text

# Some loggers add a description and a kind of sampling to the units.
MOST_HEADINGS = 3
_CLOCK_NAME = re.compile(
    r"(t|(elapsed|local|utc)?[\s_]?(date|time|(date|time)[\s_/-]?(time|stamp))|seconds|when|zeit(stempel)?|datum)"
    r"([\s_]+(utc|[mun]?s)|\s*[(\[].*)?",
    re.IGNORECASE,
)


def without_units(batches: Iterable[Batch], numeric: Sequence[int], row_word: str, notes: list[str]) -> Iterator[Batch]:
    """Yield the batches without any first rows of units, and add a note on each. `numeric` columns show them."""
    allowed = MOST_HEADINGS
    for batch, numbers in batches:
        while allowed and len(batch):
            if _are_units([batch.column(column)[:1] for column in numeric]):
                notes.append(f"Skipped {row_word} {numbers[0]}, which has units or headings in place of readings")
                batch, numbers, allowed = batch[1:], numbers[1:], allowed - 1
            else:
                allowed = 0
        yield batch, numbers


def _are_units(cells: Sequence[pa.Array]) -> bool:
    filled = [cell for cell in cells if not cell.null_count]
    if not filled or not all(holds_text(cell.type) for cell in filled):
        return False
    texts = [cell.cast(pa.string())[0].as_py().strip() for cell in filled]
    if any(is_number(text) or looks_like_a_time(text) for text in texts if text != "1" and not text[:1].isalpha()):
        return False  # only 1 can be a unit, that of a quantity with no dimension
    words = [text for text in texts if not means_no_reading(text)]
    return any(re.match(r"\W*[^\W\d]|1/", word) for word in words) or all(re.fullmatch(r"\W+", text) for text in texts)


def clock_hint(unused: Sequence[str], dated: Sequence[str]) -> Iterator[str]:
    """A sentence on an `unused` column that looks like a clock, by its name or since it is among the `dated` ones."""
    if clocks := [*dated, *filter(_CLOCK_NAME.fullmatch, unused)]:
        yield (
            f"The column {clocks[0]} looks like a clock, and without it no gap is seen. "
            f"If it is one, say --column {shlex.quote(f'time={clocks[0]}')}; if not, --column time="
        )
