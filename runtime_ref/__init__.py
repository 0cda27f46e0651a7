"""Has a reference executor for each of the two formats, written in NumPy."""
