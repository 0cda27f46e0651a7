"""Holds the passes that do not depend on the target."""
