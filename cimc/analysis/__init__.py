"""What a compiled model costs, where it loses accuracy, and its summary."""
