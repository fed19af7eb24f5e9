"""Judging policies by rollouts in a learned model, against what the log earned."""
