"""The passes that fit steps, weights and gains to data."""
