"""A run's settings: their defaults, their limits and their TOML form."""
