"""Loading and capture of models, and reading of data."""
