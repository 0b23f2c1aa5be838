"""Lead a function's names to wrappers for one call, and clear up after it."""
