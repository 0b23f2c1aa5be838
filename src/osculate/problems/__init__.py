"""What is solved: objectives, residuals, bounds, losses and the metric of the variables."""
