"""The tape: a model recorded once, then run with exact derivatives in compiled code."""
