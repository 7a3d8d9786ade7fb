"""From a module and an example call to a graph."""
