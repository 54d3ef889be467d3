"""Execution of a convolution from its arguments, for the public functions and torch's operators."""
