"""Holds the numerical methods that turn float weights into integer codes."""
