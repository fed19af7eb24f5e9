"""What other libraries call the arrays, and how their flags become `terminals` and `timeouts`."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Flags
from uwcql.trainer.data.readers.episode_ends import CUTS, FINALS, at_limit, since_last
from uwcql.trainer.data.readers.flat_arrays import OPTIONAL, REQUIRED
from uwcql.trainer.data.wording import counted, first_few

_USUAL_NAMES = {
    **{"obs": "observations", "action": "actions", "reward": "rewards", "next_obs": "next_observations"},
    **dict.fromkeys(("terminated", "terminations"), "terminals"),
    **dict.fromkeys(("truncated", "truncations"), "timeouts"),
}
# Each serves only if the array is not there under a usual name, or an earlier one of these. A plural serves too.
_RARER_NAMES = {
    "observations": "observation obs_buf state",
    "actions": "act act_buf",
    "rewards": "rew rew_buf",
    "next_observations": "next_observation observation_next observations_next obs_next new_obs obs2 obs2_buf "
    "next_state new_state",
    "terminals": "terminal termination terminateds is_terminal is_terminated",
    "timeouts": "timeout time_out truncation truncateds is_truncated timelimit_truncated",
    "episodes": "episode episode_id episode_index episode_idx eps_id traj_id trajectory_id",
}
# Other ways to tell where and how episodes end. A file with both `terminals` and `timeouts` needs none.
_OTHER_MARKS = {
    "dones": "done done_buf dones_float is_done",
    "not_dones": "not_done",
    "discounts": "discount",
    "firsts": "episode_start is_first",
    "lasts": "is_last",
    "ends": "episode_end",
    "lengths": "episode_length traj_length",
}
FLAGS = {"terminals", "timeouts", "episode_terminals", "dones", "not_dones", "firsts", "lasts", "ends"}
_LIKE_A_FLAG = re.compile(r"done|termina|trunc|timeout|fail|fell|fall|crash|success|reset|(\b|_)ends?\b", re.IGNORECASE)


def find_arrays(keys: Iterable[str], repairs: bool = True) -> dict[str, str]:
    """Map our name for each array to its key among `keys`. Raises if a required one is missing, or one comes twice."""
    keys, found = list(keys), dict[str, str]()
    for key in keys:
        name = _USUAL_NAMES.get(key.lower(), key.lower())
        if name in (*REQUIRED, *OPTIONAL) and found.setdefault(name, key) != key:
            raise UwcqlError(f"it has two arrays for {name}: {found[name]} and {key}.")
    if not repairs and found.keys() >= {*REQUIRED, "rewards", "terminals"}:
        return found
    spelled = {re.sub(r"[-. ]", "_", key.lower()): key for key in keys}
    for name, others in (_RARER_NAMES | _OTHER_MARKS).items():
        if name in _OTHER_MARKS and found.keys() >= {"terminals", "timeouts"}:
            break
        spellings = (other + ending for other in others.split() for ending in ("", "s"))
        if present := [spelled[spelling] for spelling in spellings if spelling in spelled]:
            found.setdefault(name, present[0])
    if missing := [name for name in REQUIRED if name not in found]:
        raise UwcqlError(f"it lacks the arrays {', '.join(missing)}; it has {', '.join(keys[:20]) or 'none'}.")
    # Beside observations, states are the simulator's own.
    if "state" in found.get("next_observations", "").lower() and "state" not in found["observations"].lower():
        del found["next_observations"]
    return found


def about_unknown_flags(keys: Iterable[str], found: Mapping[str, str]) -> tuple[str, ...]:
    """A sentence on the arrays that may stand for terminals, if no array of a known name does."""
    unknown = [key for key in keys if key not in found.values() and _LIKE_A_FLAG.search(key)]
    if not unknown or found.keys() & {"terminals", "dones", "not_dones"}:
        return ()
    return (f"Ignored {first_few(unknown, ', ')}. An array that flags falls or goals must be called terminals",)


def by_step(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays, with lists of the episodes' starts, ends or lengths turned into flags."""
    arrays, rows = dict(stored), len(stored["observations"])
    for name in ("discounts", "episodes"):  # these may be a setting or a count
        if name in arrays and arrays[name].shape[:1] != (rows,):
            del arrays[name]
    if "episodes" in arrays:
        arrays["episodes"] = np.unique(arrays["episodes"], return_inverse=True)[1]
    if (lengths := arrays.pop("lengths", None)) is not None and lengths.dtype.kind in "iuf" and lengths.sum() == rows:
        arrays.setdefault("ends", lengths.cumsum().astype(np.int64))
    for name in ("firsts", "ends"):
        listed = arrays.get(name)
        if listed is None or listed.ndim != 1 or listed.dtype.kind not in "iu" or not 0 < len(listed) < rows:
            continue
        if (np.diff(listed.astype(np.int64)) > 0).all() and listed[0] >= 0 and listed[-1] <= rows:
            # An end is the last row itself or, if the last end is the number of rows, the one after.
            arrays[name] = np.isin(np.arange(rows) + (name == "ends" and listed[-1] == rows), listed)
    return arrays


def with_usual_flags(arrays: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Flat arrays whose only flags are `terminals`, `timeouts` and the like, and a sentence on each guess."""
    usual = {name: array for name, array in arrays.items() if name in (*REQUIRED, *OPTIONAL, CUTS)}
    marks = [usual["timeouts"]] if "timeouts" in usual else []
    if "firsts" in arrays:
        marks.append(np.append(arrays["firsts"][1:], False))
    marks += [arrays[name] for name in ("lasts", "ends") if name in arrays]
    if "episodes" in arrays:
        changes = np.append(np.diff(arrays["episodes"]) != 0, False)
        is_shuffled = "next_observations" in arrays and changes.mean() > 0.5
        marks += [] if is_shuffled else [changes]
    dones = arrays.get("dones", ~arrays["not_dones"] if "not_dones" in arrays else None)
    if is_dm_env := "discounts" in arrays and dones is None and not arrays.keys() & {"terminals", "lasts"}:
        usual["terminals"] = arrays["discounts"] == 0

    notes: list[str] = []
    if dones is not None and "terminals" in usual:
        marks.append(dones & ~usual["terminals"])
    elif dones is not None and "timeouts" in usual and usual["timeouts"].any():
        usual["terminals"] = dones & ~usual["timeouts"]
    elif dones is not None:
        ends = np.logical_or.reduce([dones, usual[CUTS], *marks])
        usual["terminals"], notes = terminals_among(dones, ends)
        marks += [dones] * len(notes)
    if marks:
        usual["timeouts"] = np.logical_or.reduce(marks)
    if "next_observations" not in usual and (is_dm_env or "lasts" in arrays):
        notes += _align_time_steps(usual, np.logical_or.reduce([usual[CUTS], *marks]), "lasts" in arrays)
    return usual, notes


def terminals_among(dones: Flags, ends: Flags) -> tuple[Flags, list[str]]:
    """The `dones` that are terminals. Gym's flag is also true at a time limit: a longest length that many share."""
    limit = int(since_last(ends, np.flatnonzero(dones)).max(initial=0))
    if limit < 2 or len(rows := at_limit(dones, ends, limit)) < (2 if dones.sum() == 2 else 3):
        return dones, []
    terminals = dones.copy()
    terminals[rows] = False
    return terminals, [
        f"Took {counted(len(rows), '`done` flag')} for time limits, as all come after {limit:,} steps and no episode "
        "is longer. If they are falls or goals, call them `terminated`"
    ]


def _align_time_steps(arrays: dict[str, np.ndarray], ends: Flags, is_rlds: bool) -> list[str]:
    """Rearrange the rows of RLDS and dm_env, which give an episode's final observation a row of its own."""
    terminals, rewards = arrays.get("terminals", np.zeros_like(ends)), arrays.get("rewards")
    ends = ends | terminals
    firsts, notes = np.roll(ends, 1), []
    is_idle = np.count_nonzero(arrays["actions"], axis=1) == 0
    is_unpaid = is_idle if rewards is None else rewards == 0
    is_blank = is_idle & is_unpaid
    if is_blank[firsts].all() and 100 * is_blank[~firsts].sum() < len(firsts):
        for name in arrays.keys() & {"actions", "rewards"}:
            arrays[name] = np.roll(arrays[name], -1, axis=0)
        notes.append("Moved each action and reward up a row, as each episode starts with a row that has neither")
    elif not (is_rlds and is_unpaid[ends].all()):
        return []
    # The flag stood at the final observation, and belongs to the step that led there.
    arrays[FINALS] = terminals & ~firsts
    arrays["terminals"], arrays["timeouts"] = np.roll(arrays[FINALS], -1), ends
    return notes
