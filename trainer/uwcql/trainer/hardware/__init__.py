"""Fitting the work to the machine: its GPUs, its threads and its precision."""
