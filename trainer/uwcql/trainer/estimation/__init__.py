"""Judging a policy from logged data alone."""
