"""Writing policy files: `export` and `calibrate`."""
