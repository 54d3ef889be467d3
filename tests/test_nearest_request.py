"""A miss under tune="cached" names the nearest stored request."""

import numpy as np
import pytest

import graphconv
from graphconv import CacheWarning, NoPlanError, Options
from graphconv.cache import nearest


@pytest.fixture(autouse=True)
def clear_index(monkeypatch):
    monkeypatch.setattr(nearest, "_fields_by_digest", {})


def convolve(length=20, kernel=3, tune="heuristic", deterministic=True, **keywords):
    x, w = np.ones((1, 2, length), np.float32), np.ones((2, 2, kernel), np.float32)
    graphconv.conv1d(x, w, options=Options(deterministic, tune=tune), **keywords)


def get_miss_message(**keywords):
    with pytest.raises(NoPlanError, match="warm it first") as error:
        convolve(tune="cached", **keywords)
    return str(error.value)


def test_same_layer_at_the_closest_size_is_nearest(cache_dir):
    for length in range(8, 40, 3):
        convolve(length)
    convolve(21, kernel=5)
    message = get_miss_message(length=21)
    assert f"the nearest stored request is {cache_dir / 'plans'}" in message
    assert "  x.shape: (1, 2, 20) (here: (1, 2, 21))" in message
    assert "w.shape" not in message


@pytest.mark.parametrize(
    ("keywords", "difference"),
    [
        ({"deterministic": False}, "deterministic: True (here: False)"),
        ({"activation": "relu"}, "epilogue: none (here: apply relu)"),
    ],
)
def test_only_differing_fields_are_listed(keywords, difference):
    convolve()
    convolve(21)
    assert get_miss_message(**keywords).endswith(f"which differs in:\n  {difference}")


def test_shipped_directory_is_searched(cache_dir, tmp_path, monkeypatch):
    convolve()
    monkeypatch.setenv("GRAPHCONV_SHIPPED_CACHE", str(cache_dir.rename(tmp_path / "shipped")))
    assert f"request is {tmp_path / 'shipped'}" in get_miss_message(length=21)


def test_empty_cache_is_named(cache_dir):
    assert get_miss_message().endswith(f"no stored request was found in {cache_dir}")


def test_corrupt_record_is_not_named(cache_dir):
    convolve()
    (path,) = cache_dir.rglob("*.json")
    path.write_text(path.read_text().replace('"winner":"', '"winner":"x'))
    convolve(30)
    with pytest.warns(CacheWarning):
        assert "x.shape: (1, 2, 30)" in get_miss_message(length=21)


@pytest.mark.parametrize("text", ["", '{"request":[]}', '{"request":{"problem":{"inputs":1}}}'])
def test_malformed_record_is_ignored(cache_dir, text):
    convolve()
    next(cache_dir.rglob("*.json")).write_text(text)
    assert "no stored request was found" in get_miss_message(length=21)


@pytest.mark.parametrize(
    ("is_indexed", "expected"),
    [(True, "request (not compared: 1) is"), (False, "(not compared: 2)")],
)
def test_requests_are_read_once_and_only_until_the_timeout(monkeypatch, is_indexed, expected):
    convolve(10)
    if is_indexed:
        get_miss_message(length=21)
    convolve(20)
    monkeypatch.setattr(nearest, "MAX_READ_SECONDS", -1)
    assert expected in get_miss_message(length=21)
