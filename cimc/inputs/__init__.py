"""What a model takes, and how a user's data becomes that. It imports no torch."""
