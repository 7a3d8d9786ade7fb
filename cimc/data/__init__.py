"""Reading data files, and batching."""
