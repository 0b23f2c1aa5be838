"""What the factor at the answer tells: covariance, bands and profiles."""
