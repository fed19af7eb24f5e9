import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uwcql.trainer.data.episodes import Episodes


@given(st.lists(st.lists(st.booleans(), max_size=5), min_size=1, max_size=6).filter(any))
def test_all_that_it_works_out_agrees_with_plain_lists(flags):
    episodes, rows = Episodes(np.array([len(each) for each in flags])), np.concatenate(flags).astype(bool)
    assert [rows[start:end].tolist() for start, end in zip(episodes.starts, episodes.ends, strict=True)] == flags
    assert episodes.ages().tolist() == [age for each in flags for age in range(len(each))]
    assert episodes.per_step(np.arange(len(flags))).tolist() == [at for at, each in enumerate(flags) for _ in each]
    assert episodes.counts(rows).tolist() == episodes.sums(rows).tolist() == [sum(each) for each in flags]
    assert episodes.select(rows).lengths.tolist() == [sum(each) for each in flags if any(each)]
