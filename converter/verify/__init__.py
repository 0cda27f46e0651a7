"""Running both models and explaining where they differ."""
