"""Changes what a model takes, as the options of a conversion ask: other sizes, pixels, and state."""
