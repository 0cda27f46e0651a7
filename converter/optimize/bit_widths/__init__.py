"""Chooses, on the user's samples, how narrow each weight can be and which layers can run in int8."""
