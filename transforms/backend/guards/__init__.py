"""The guards: rewrites that make up for faults of the runtime. A guard is left out only on proof."""
