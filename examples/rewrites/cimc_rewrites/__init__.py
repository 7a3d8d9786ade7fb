"""Example passes. Add one with `cimc.compile(..., passes=lambda standard: standard.after(NAME, ThePass()))`."""
