"""A run on disk. docs/formats.md describes its files."""
