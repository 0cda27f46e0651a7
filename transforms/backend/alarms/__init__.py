"""Makes a call fail, or give NaN, where the runtime would give a plausible number for a faulty input."""
