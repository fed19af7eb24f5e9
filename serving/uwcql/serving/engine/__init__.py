"""Serving many models to many callers, whatever carries their requests."""
