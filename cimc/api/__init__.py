"""What `cimc/__init__.py` offers: compile, train, evaluate, sweep, export and load."""
