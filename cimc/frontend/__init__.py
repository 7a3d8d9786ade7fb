"""Loading a model file, in any of its forms."""
