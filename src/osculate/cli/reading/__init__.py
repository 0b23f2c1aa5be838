"""From a file of text to the arrays of a fit."""
