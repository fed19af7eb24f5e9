"""`train`: batches, updates, and the loop around them."""
