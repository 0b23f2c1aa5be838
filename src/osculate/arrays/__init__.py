"""Vector operations and flattening, for each array library."""
