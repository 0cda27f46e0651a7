"""Holds the guards, which are rewrites that make up for faults of the runtime. One is left out only on proof."""
