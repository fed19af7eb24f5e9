"""Improving a cloned policy on imagined steps, and choosing between the two."""
