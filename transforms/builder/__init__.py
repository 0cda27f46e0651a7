"""The builder that rules and passes write graphs with."""
