"""The graph: editing, running, printing, verification and saving."""
