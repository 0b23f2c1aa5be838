"""The least-squares loop."""
