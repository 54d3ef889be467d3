"""Shared test code: a reference implementation, array backends, test cases and mock engines."""
