"""Derivatives that the user did not give: differences, and torch's and JAX's passes."""
