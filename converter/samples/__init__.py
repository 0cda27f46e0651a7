"""Provides a model's inputs: samples that the user gives, or generated ones."""
