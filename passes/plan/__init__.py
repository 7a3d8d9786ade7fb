"""The passes that decide widths, placement and tiles."""
