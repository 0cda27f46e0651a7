"""Choosing the kernels of the runtime, and spelling out the primitives that it has no kernel for."""
