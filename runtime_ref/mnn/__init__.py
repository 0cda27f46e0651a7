"""The reference executor for .mnn files."""
