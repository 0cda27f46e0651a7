"""Converting many models at once."""
