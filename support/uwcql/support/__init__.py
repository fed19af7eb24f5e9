"""Helpers that several parts share: defaults, atomic writes, and telling when memory has run out."""
