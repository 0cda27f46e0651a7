"""Reference executors for both formats, written in NumPy."""
