"""Stand-ins for numbers and arrays, and the record of what is done with them."""
