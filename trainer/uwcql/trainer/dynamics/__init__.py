"""Models of the plant, learned from logged steps: an ensemble to imagine in, and the detector's small pair."""
