"""Reading what torch saved without running its code, and importing the code that the user names."""
