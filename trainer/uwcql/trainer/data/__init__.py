"""Reading and collecting datasets. Nothing here imports torch."""
