"""The `inspect` command: what a file holds, and a program that runs it."""
