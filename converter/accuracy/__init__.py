"""Measures how far two results are apart, and says how far is acceptable. The searches and the commands share it."""
