"""Holds what the commands' reports share: text tables, JSON, JUnit XML, HTML templates and charts."""
