"""Parsing, formatting and matching the names of candidates."""

import pytest

from graphconv.engines.candidate_id import CandidateId

NAME = "repack-crsk/split/cudnn:eng28_k2=5_k6=-1"


@pytest.mark.parametrize("name", [NAME, "cpu:matmul", "triton:boxed-wgrad_m64_exact", "cudnn"])
def test_name_round_trips_through_parsing_and_formatting(name):
    assert str(CandidateId.parse_name(name)) == name


def test_name_is_parsed_into_its_parts():
    expected = CandidateId("cudnn", "eng28", ("k2=5", "k6=-1"), ("repack-crsk", "split"))
    assert CandidateId.parse_name(NAME) == expected


@pytest.mark.parametrize(
    ("exclusion", "is_match"),
    [
        *(
            (name, True)
            for name in (NAME, "cudnn", "cudnn:eng28", "split", "repack", "repack-crsk")
        ),
        *((name, False) for name in ("cudnn:eng2", "eng28", "triton", "repack-float32", "")),
    ],
)
def test_exclusion_matches_an_engine_a_family_a_rewrite_or_a_candidate(exclusion, is_match):
    assert CandidateId.parse_name(NAME).matches_exclusion(exclusion) == is_match
