"""A chip, as data."""
