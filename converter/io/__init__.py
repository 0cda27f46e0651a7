"""Safe output, locks, paths and child processes."""
