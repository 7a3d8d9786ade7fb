"""The fused array product on NumPy arrays: in C where that was built, and portable with the same bits."""
