"""A table's episode ids, which may be any text, as numbers."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uwcql.protos.tensors import Doubles
from uwcql.trainer.data.readers.no_reading import has_no_reading


def episode_numbers(cells: pa.ChunkedArray, repairs: bool) -> Doubles:
    """Each row's episode as a number from 0, or NaN if it has none.

    They count in the order of the ids, so the rows' order does not matter.
    """
    distinct = cells.unique()
    labels = pc.utf8_trim_whitespace(distinct).fill_null("")
    is_missing = pc.is_in(pc.utf8_lower(labels), pa.array(["", "nan"]))
    # Among ids that are words, one such as "shutdown" is an id too.
    if repairs and pc.all(pc.or_(has_no_reading(labels), pc.match_substring_regex(labels, r"\d"))).as_py():
        is_missing = has_no_reading(labels)
    is_known = pc.invert(is_missing).to_numpy(zero_copy_only=False)
    keys: list[Any] = labels.filter(is_known).to_pylist()
    # 1 and 1.0 are one id, as a spreadsheet may write either. 1.1 and 1.10 are two.
    if all(re.fullmatch(r"[+-]?\d{1,30}([.,]0*)?", key) for key in keys):
        keys = [int(re.split("[.,]", key)[0]) for key in keys]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    numbers = np.full(len(distinct), np.nan)
    numbers[is_known] = [ranks[key] for key in keys]
    ids: Doubles = numbers.take(np.asarray(pc.index_in(cells, distinct), np.int64))
    return ids
