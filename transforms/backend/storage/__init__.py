"""Storing weights as the plan says."""
