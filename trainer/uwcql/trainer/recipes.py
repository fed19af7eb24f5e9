"""Where the paper preset and each baseline differ from the default settings in `TrainConfig`."""

from typing import Any

# What their authors share: every step drawn alike, one-step targets, raw rewards, and plain networks.
_PUBLISHED = {
    "actor_learning_rate": 3e-4,
    "actor_decay": False,
    "actor_delay": 1,
    "return_preference": 0.0,
    "opening_preference": 0.0,
    "critic_width": 256,
    "critic_learning_rate": 3e-4,
    "critic_return_preference": 0.0,
    "layer_norm": False,
    "normalize_values": False,
    "discount": 0.99,
    "trace_decay": 0.0,
    "target_update_rate": 0.005,
}

RECIPES: dict[str, dict[str, Any]] = {
    "uwcql": {},
    "paper": _PUBLISHED | {"steps": 1_000_000, "actor_delay": 2, "sampled_actions": 10},
    "cql": _PUBLISHED | {"actor_learning_rate": 1e-4, "conservative_weight": 5.0, "sampled_actions": 10},
    "td3bc": _PUBLISHED | {"actor_delay": 2},
    "fisher-brc": _PUBLISHED,
    # Cloning has no published recipe to keep to, so it keeps the default's learning rate and decay.
    "bc": {"actor_delay": 1, "return_preference": 0.0, "opening_preference": 0.0},
}

_WITH_A_CRITIC = ("uwcql", "paper", "cql", "td3bc", "fisher-brc")
_READERS = {
    _WITH_A_CRITIC: (
        "actor_delay critic_learning_rate critic_return_preference layer_norm normalize_values discount trace_decay "
        "target_update_rate dropout_rate dropout_samples ensemble_size"
    ),
    ("uwcql",): "penalized_share sample_noise uncertainty_weights nudge_size nudge_urgency nudge_limit",
    ("uwcql", "td3bc"): "target_noise target_noise_clip",
    ("uwcql", "cql"): "conservative_weight",
    ("uwcql", "paper", "cql"): "sampled_actions",
    ("paper",): "bellman_weight",
    ("td3bc",): "cloning_weight",
    ("fisher-brc",): "slope_weight reward_bonus behaviour_share behaviour_learning_rate",
}
# The recipes that read a setting, for those that not all read.
READ_ONLY_BY = {name: recipes for recipes, names in _READERS.items() for name in names.split()}
