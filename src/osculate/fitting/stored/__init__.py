"""A fit as a data frame, as JSON and as a pickle."""
