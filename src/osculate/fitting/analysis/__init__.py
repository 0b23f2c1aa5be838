"""What follows a fit: derived quantities, intervals, contours, comparisons and pictures."""
