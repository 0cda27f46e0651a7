"""Explains a difference: which node causes it, and how."""
