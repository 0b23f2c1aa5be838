"""Derivatives that the user did not give: differences, autograd and the tape."""
