"""The settings that the published algorithms share."""

# Every step is drawn alike, targets look one step ahead, rewards are not scaled, and the networks are plain.
PUBLISHED_DEFAULTS = {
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
