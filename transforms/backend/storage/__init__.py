"""Storing weights as the storage plan says."""
