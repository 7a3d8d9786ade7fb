"""The torch modules of a compiled graph."""
