"""Stores weights as the plan says."""
