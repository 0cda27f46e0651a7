"""The results of each command as text, JSON, JUnit XML, Markdown and HTML."""
