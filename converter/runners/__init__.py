"""Runs a model of either format anywhere: on the bundled executors, on a real engine, or on another machine."""
