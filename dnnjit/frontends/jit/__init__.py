"""`@jit` and `dnnjit.ops`: Python functions of arrays."""
