"""What historians, spreadsheets and programs write in place of a reading.

Any other word may stand for a value, as "closed" does, and a phrase with a digit may hold one.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

# A phrase counts if it has one of these, so "timeout" covers "I/O Timeout". A space stands for any gap, or none.
_WORDS = [
    *(r"bad\w*", "timed? out", r"\w*fail\w*", "err", "error", r"fault\w*", "invalid", "undefined", "unknown"),
    *("missing", "absent", "empty", "blank", "void", r"n[/.]? [ad]", "nat", "null", "nil", "none", "unavailable"),
    *(r"no (good|data|value|result|sample|signal|reading|comm|conn)\w*", r"not (a\b|av|conn|found|init|meas|valid)\w*"),
    *(r"uncertain\w*", "questionable", "suspect", "stale", r"out of (serv|range)\w*", "(over|under) (range|flow)"),
    *(r"shut down", "intf shut", "off line", r"disconn\w*", "disabled", "inactive", "scan off", "off scan"),
    *("(pt|point) created", "configure", "comms? (lost|loss)", "unit down", "wrong type", r"calibrat\w*"),
]
_FORMS = [
    r"[\W_]*",  # nothing, or dashes
    r"(\[-?\d+\])?(\D*[\W_])?({})([\W_]\D*)?".format("|".join(_WORDS).replace(" ", r"[\s_-]*")),
    r"#[^\W\d].*|err:\d+",  # a spreadsheet's error
    r"[+-]?(nan|inf|infinity)|-?1[.,]#(ind|inf|[qs]nan)\d*|\\N",
]
_NO_READING = re.compile("|".join(_FORMS), re.IGNORECASE)
_LONGEST = 100
_STARTS_AS_A_NUMBER = r"^[^#\[A-Za-z]*\d[^#]*$"


def means_no_reading(cell: str | None) -> bool:
    text = (cell or "").strip()
    return len(text) <= _LONGEST and bool(_NO_READING.fullmatch(text))


def texts_for_no_reading(cells: pa.Array) -> list[str]:
    """The distinct texts among `cells` that mean that there was no reading."""
    words = cells.filter(pc.invert(pc.match_substring_regex(cells, _STARTS_AS_A_NUMBER))).unique()
    return [*filter(means_no_reading, words.to_pylist())]


def has_no_reading(cells: pa.Array) -> pa.Array:
    return pc.is_in(cells, pa.array([None, *texts_for_no_reading(cells)], pa.string()))
