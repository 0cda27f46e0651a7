"""Chooses the kernels of the runtime, and builds the primitives that it has no kernel for from others."""
