"""Chooses a plan on the user's samples: how narrow each weight can be, and what half precision needs."""
