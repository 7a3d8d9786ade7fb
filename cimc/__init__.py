"""cimc."""
