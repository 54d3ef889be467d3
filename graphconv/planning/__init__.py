"""Selecting a candidate for a problem: filtering, validation, autotuning and caching."""
