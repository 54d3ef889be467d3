"""Executing programs: schedules, workspace, prepacked constants and the warm-call path."""
