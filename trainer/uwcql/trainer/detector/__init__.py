"""Fitting what `uncertainty` and the alarm rest on."""
