"""What several modules of rules share."""
