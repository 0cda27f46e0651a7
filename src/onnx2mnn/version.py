"""The release number."""

VERSION = "0.4.5"
