"""Checks a written folder on the real engine."""
