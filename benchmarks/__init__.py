"""Osculate beside the fastest peers, through every interface: `make bench`."""
