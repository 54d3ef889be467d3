"""Failure reporting for slow tests, where one run should show every failure of a loop."""

from contextlib import contextmanager


@contextmanager
def add_failure_note(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def check_each(items, check):
    items, errors = list(items), []
    assert items
    for item in items:
        try:
            check(item)
        except Exception as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup(f"{len(errors)} of {len(items)} failed", errors)
