"""Runs both models, and explains where they differ."""
