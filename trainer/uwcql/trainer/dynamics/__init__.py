"""A model of the plant, learned from logged steps: what follows an action, and which action led to what followed."""
