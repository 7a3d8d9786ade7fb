"""The pass manager, and the observers that print, time and dump."""
