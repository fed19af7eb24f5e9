import gymnasium as gym
import numpy as np
import pyarrow as pa
import pytest
from helpers import write_hdf5
from hypothesis import given, settings
from hypothesis import strategies as st

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.data.loading import load_and_report
from uwcql.trainer.data.reading import Reading

LIMIT = gym.spec("Point-v0").max_episode_steps
seeds = st.integers(0, 1000)
# Each episode's length, and whether it ends in a fall.
plans = st.lists(st.tuples(st.integers(6, 15), st.booleans()), min_size=4, max_size=6)
quick = settings(max_examples=15)


def rollouts(plan=((12, False), (7, True), (12, False), (9, True)), seed=0, sparse=False):
    rng, parts = np.random.default_rng(seed), []
    for length, falls in plan:
        actions = rng.uniform(-1, 1, (length, 3))
        path = np.float32(np.vstack([rng.uniform(-100, 100, 3), actions]).cumsum(axis=0))
        is_last = np.arange(length) == length - 1
        rewards = is_last & falls if sparse else rng.uniform(1, 2, length)
        parts.append((path[:-1], actions, np.float32(rewards), path[1:], is_last & falls, is_last & (not falls)))
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def read(arrays, **options):
    if isinstance(arrays, dict):
        arrays = {name: array for name, array in arrays.items() if array is not None}
    dataset, notes = load_and_report(arrays, Reading(**options))
    return dataset.summary(), notes


def each(arrays, change):
    return {name: None if array is None else change(array) for name, array in arrays.items()}


def last_rows(arrays):
    return np.flatnonzero(arrays["terminals"] | arrays["timeouts"])


def assert_mended(spoiled, truth, words, **options):
    summary, notes = read(spoiled, **options)
    assert summary == read(truth)[0]
    assert len(notes) == 1
    assert words in notes[0]


def assert_untouched(arrays, **options):
    assert read(arrays, **options) == (read(arrays, repairs=False, **options)[0], [])


def with_autoreset_rows(arrays):
    ends = last_rows(arrays)[:-1]
    added = {
        "observations": arrays["next_observations"][ends],
        "next_observations": arrays["observations"][ends + 1],
        "actions": 0.5,
    }
    return {name: np.insert(array, ends + 1, added.get(name, 0), axis=0) for name, array in arrays.items()}


def side_by_side(environments, seed=0, steps=30):
    """Arrays of steps by environments, and the same with each environment's rows together."""
    plans = [[(10 + index, True), (steps - 10 - index, False)] for index in range(environments)]
    truth = rollouts([episode for plan in plans for episode in plan], seed)
    return each(truth, lambda array: array.reshape(environments, steps, *array.shape[1:]).swapaxes(0, 1)), truth


def in_turn(grid):
    return each(grid, lambda array: array.reshape(-1, *array.shape[2:]))


def as_table(arrays):
    wide = {"obs": "observations", "next_obs": "next_observations", "action": "actions"}
    columns = {f"{role}_{index}": arrays[name][:, index] for role, name in wide.items() for index in range(3)}
    flags = {"reward": arrays["rewards"], "terminated": arrays["terminals"], "truncated": arrays["timeouts"]}
    return pa.table(columns | flags)


@pytest.mark.parametrize(
    "names",
    [
        "obs action reward next_obs terminated truncated",
        "states acts rews next_states is_terminal TimeLimit.truncated",
        "obs_buf act_buf rew_buf obs2_buf terminal timeout",
        "Observation Action Reward obs_next terminateds truncateds",
    ],
)
def test_other_names(names):
    truth = rollouts()
    assert read(dict(zip(names.split(), truth.values(), strict=True))) == read(truth)


@pytest.mark.parametrize(
    "marks",
    [
        lambda fell, cut, ends: {"done": fell, "truncated": cut},
        lambda fell, cut, ends: {"dones": np.float32(fell | cut), "timeouts": cut},
        lambda fell, cut, ends: {"done": fell | cut, "terminated": fell},
        lambda fell, cut, ends: {"not_done": ~fell, "episode_starts": np.roll(fell | cut, 1)},
        lambda fell, cut, ends: {"discount": 0.99 * ~fell, "episode_id": np.roll(fell | cut, 1).cumsum().astype(str)},
        lambda fell, cut, ends: {"terminals": fell, "episode_starts": np.r_[0, ends[:-1] + 1], "discount": 0.99},
        lambda fell, cut, ends: {"terminals": fell, "episode_ends": ends + 1, "episodes": 4},
        lambda fell, cut, ends: {"terminals": fell, "episode_ends": ends},
        lambda fell, cut, ends: {"terminals": fell, "episode_lengths": np.diff(ends, prepend=-1)},
        lambda fell, cut, ends: {"is_terminal": fell, "is_last": fell | cut, "is_first": np.roll(fell | cut, 1)},
        lambda fell, cut, ends: {"terminals": fell, "timeouts": cut, "dones": ~fell, "states": np.zeros(3)},
    ],
)
def test_other_ways_to_mark_the_ends(marks):
    truth = rollouts() | {"next_observations": None}
    marked = marks(truth["terminals"], truth["timeouts"], last_rows(truth))
    assert read(truth | {"terminals": None, "timeouts": None} | marked) == read(truth)


def test_a_flag_of_an_unknown_name_is_not_ignored_in_silence():
    arrays = rollouts()
    assert "Ignored has_crashed" in read(arrays | {"terminals": None, "has_crashed": arrays["terminals"]})[1][0]


def test_done_alone_is_a_time_limit_only_at_a_common_longest_length():
    def done_alone(truth):
        return truth | {"terminals": None, "timeouts": None, "done": truth["terminals"] | truth["timeouts"]}

    truth = rollouts([(20, False), (8, True), (20, False), (20, False)])
    assert_mended(done_alone(truth), truth, "Took 3 `done` flags for time limits")
    goals = rollouts([(length, True) for length in (20, 19, 20, 19, 20, 18)])
    assert read(done_alone(goals)) == read(goals)


@pytest.mark.parametrize("on_arrival", [False, True], ids=["rlds", "dreamer"])
def test_a_row_for_each_final_observation(on_arrival):
    truth = rollouts()
    ends = last_rows(truth)
    is_last = np.insert(np.zeros(ends[-1] + 1, bool), ends + 1, True)
    steps = {
        "observation": np.insert(truth["observations"], ends + 1, truth["next_observations"][ends], axis=0),
        "action": np.roll(np.insert(truth["actions"], ends + 1, 0, axis=0), on_arrival, axis=0),
        "reward": np.roll(np.insert(truth["rewards"], ends + 1, 0), on_arrival),
        "is_terminal": np.roll(np.insert(truth["terminals"], ends + 1, False), 1),
        "is_first": np.roll(is_last, 1),
        "is_last": is_last,
    }
    summary, notes = read(steps)
    assert (summary, len(notes)) == (read(truth)[0], on_arrival)


@quick
@given(plans, seeds, st.booleans())
def test_autoreset_rows_are_left_out(plan, seed, sparse):
    truth = rollouts(plan, seed, sparse)
    spoiled = with_autoreset_rows(truth)
    assert_mended(spoiled, truth, f"Left out {len(plan) - 1} rows that Gymnasium's autoreset added")
    assert_mended(as_table(spoiled), truth, "autoreset")
    # Those rows give every final observation but the last.
    summary, _ = read(spoiled | {"next_observations": None})
    assert (summary.transitions, summary.episodes) == (len(truth["rewards"]) - (not plan[-1][1]), len(plan))


@quick
@given(plans, seeds)
def test_resets_without_a_flag_end_episodes(plan, seed):
    truth = rollouts([(10, False), *plan], seed)
    assert_mended(truth | {"timeouts": np.zeros_like(truth["timeouts"])}, truth, "with no flag")


def test_a_reset_without_a_flag_is_found_among_flagged_ones_and_noise():
    truth = rollouts([(12, False)] * 4)
    truth["next_observations"] += np.float32(1e-3)
    assert_mended(truth | {"timeouts": truth["timeouts"] & (np.arange(48) != 23)}, truth, "Ended 1 episode")


@quick
@given(st.integers(2, 6), seeds, st.booleans())
def test_environments_are_told_apart(environments, seed, has_next):
    grid, truth = side_by_side(environments, seed)
    if not has_next:
        grid["next_observations"] = truth["next_observations"] = None
    assert_mended(grid, truth, f"30 steps by {environments} environments")
    assert_mended(each(grid, lambda array: array.swapaxes(0, 1)), truth, "by 30 steps")
    if has_next:
        assert_mended(in_turn(grid), truth, f"Untangled {environments} interleaved")


@pytest.mark.parametrize("plan", [[(20, False)] * 6, [(9, True), (31, True), (25, True), (15, True), (40, True)]])
def test_interleaving_shows_without_next_observations(plan):
    truth = rollouts(plan) | {"next_observations": None}
    grid = each(truth, lambda array: array.reshape(3, 40, *array.shape[1:]).swapaxes(0, 1))
    assert_mended(in_turn(grid), truth, "Untangled 3 interleaved")
    unflagged = in_turn(grid) | {"terminals": None, "timeouts": None}
    assert "as if 3 environments were interleaved" in read(unflagged)[1][0]


def test_episode_ids_untangle_rows_too():
    truth = rollouts([(12, False)] * 3) | {"next_observations": None}
    order = np.random.default_rng(0).exponential(size=(3, 12)).cumsum(axis=1).ravel().argsort()
    assert_mended(each(truth | {"episode": np.arange(36) // 12}, lambda array: array[order]), truth, "Untangled 3")


def test_interleaving_that_cannot_be_undone_is_refused_by_name():
    grid, truth = side_by_side(4)
    with pytest.raises(UwcqlError, match="interleaved: 4 environments take turns"):
        read(as_table(in_turn(grid)))
    arrivals = np.random.default_rng(0).exponential(size=(4, 30)).cumsum(axis=1).ravel()
    with pytest.raises(UwcqlError, match="interleaved: several environments"):
        read(each(truth, lambda array: array[arrivals.argsort()]))


@quick
@given(plans, seeds, st.integers(1, 80), st.integers(0, 4), st.booleans())
def test_rows_that_were_never_filled_are_left_out(plan, seed, empty, unfinished, has_next):
    truth = each(rollouts(plan, seed), lambda array: array[: len(array) - unfinished])
    truth["next_observations"] = truth["next_observations"] if has_next else None
    spoiled = each(truth, lambda array: np.concatenate([array, np.zeros_like(array, shape=(empty, *array.shape[1:]))]))
    assert_mended(spoiled, truth, f"Left out {empty} row")


def test_padded_episodes_lose_their_padding():
    truth = rollouts()
    padded = each(
        truth,
        lambda array: np.stack(
            [
                np.concatenate([part, np.zeros_like(array[: 12 - len(part)])])
                for part in np.split(array, last_rows(truth)[:-1] + 1)
            ]
        ),
    )
    assert read(padded)[0] == read(truth)[0]


@quick
@given(plans, seeds, st.integers(1, 20))
def test_a_ring_buffer_starts_at_its_oldest_row(plan, seed, newest):
    truth = each(rollouts(plan, seed), lambda array: array[:-2])
    wrapped = each(truth, lambda array: np.roll(array, newest, axis=0))
    if last_rows(wrapped)[-1] < len(truth["rewards"]) - 1:
        assert_mended(wrapped, truth, "ring buffer")
    else:
        assert read(wrapped)[0].episodes == len(plan)


def test_a_half_filled_vector_buffer_in_a_file_names_a_hole_by_both_axes():
    grid, truth = side_by_side(3)
    grid["dones"] = grid.pop("terminals") | grid["timeouts"]
    grid = each(grid, lambda array: np.concatenate([array, np.zeros_like(array)]))
    assert read(write_hdf5("arrays.hdf5", grid))[0] == read(truth)[0]
    grid["actions"][5, 2, 1] = np.nan
    assert "(row [5, 2])" in read(grid)[1][-1]


@pytest.mark.parametrize("timeouts", [lambda cut: None, np.zeros_like, np.copy])
def test_terminals_at_the_time_limit_are_time_limits(timeouts):
    truth = rollouts([(LIMIT, False), (7, True), (LIMIT, False)])
    spoiled = truth | {"terminals": truth["terminals"] | truth["timeouts"], "timeouts": timeouts(truth["timeouts"])}
    assert_mended(spoiled, truth, "Took 2 terminals for time limits", env_id="Point-v0")
    assert_untouched(spoiled)


@pytest.mark.parametrize(
    "plan",
    [
        [(LIMIT, True), (LIMIT, False), (LIMIT, True)],
        [(LIMIT, True), (LIMIT - 1, True), (LIMIT, True), (LIMIT - 2, True)],
    ],
)
def test_a_goal_on_the_last_step_stays_a_terminal(plan):
    assert_untouched(rollouts(plan, sparse=True), env_id="Point-v0")


@quick
@given(st.lists(st.tuples(st.integers(1, 15), st.booleans()), max_size=8), seeds, st.booleans())
def test_sound_data_is_untouched(plan, seed, sparse):
    arrays, rng = rollouts([(30, False), (30, False), *plan], seed, sparse), np.random.default_rng(seed)
    rows, after = len(arrays["rewards"]), arrays["next_observations"]
    ends = last_rows(arrays)
    order, kept = rng.permutation(rows), np.union1d(np.flatnonzero(rng.random(rows) > 0.2), ends)
    three_on = np.minimum(np.arange(rows) + 2, ends[np.searchsorted(ends, np.arange(rows))])
    for variant in (
        arrays,
        arrays | {"timeouts": None},
        arrays | {"next_observations": None},
        arrays | {"next_observations": np.roll(arrays["observations"], -1, axis=0)},
        arrays | {"next_observations": after.astype(np.float16)},
        arrays | {"next_observations": np.where(rng.random((rows, 1)) < 0.3, np.nextafter(after, 0), after)},
        arrays | {"next_observations": after[three_on]},
        each(arrays, lambda array: array[order]),
        each(arrays, lambda array: array[kept]),
    ):
        assert_untouched(variant)


@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("length", [25, 100])
def test_a_plant_at_rest_is_untouched(has_next, length):
    """It is kicked away from zero, and comes back to exactly zero, where it neither acts nor pays."""
    path = np.r_[np.tile(np.r_[0, 4.5:0:-0.5, np.zeros(15)], 4), 0][:, None]
    arrays = {
        "observations": path[:-1],
        "next_observations": path[1:] if has_next else None,
        "actions": np.diff(path, axis=0),
        "rewards": -path[:-1, 0],
        "terminals": np.zeros(100),
        "timeouts": np.isin(np.arange(100), range(length - 1, 99, length)),
    }
    assert_untouched(arrays)


def test_runs_that_began_on_unmended_rows_get_them_again():
    truth = rollouts()
    spoiled = each(with_autoreset_rows(truth), lambda array: np.concatenate([array, np.zeros_like(array)]))
    summary, notes = read(spoiled, repairs=False)
    assert (summary.transitions, summary.episodes, notes) == (84, 5, [])
    assert read(spoiled)[0] == read(truth)[0]
