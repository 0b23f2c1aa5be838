"""The `osculate` command."""
