"""Operators that users add: their schema, their loading and the calls to them."""
