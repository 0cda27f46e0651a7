"""Carries 64-bit integers and doubles as pairs of the runtime's 32-bit tensors, where that changes a result."""
