"""Training: recipes, the stages, and the small objects that also serve a user's own loop."""
