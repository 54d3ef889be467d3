"""Random problems over the whole support matrix, on every device and engine.

$GRAPHCONV_TEST_PROBLEMS sets their count per device, and $GRAPHCONV_TEST_SEED sets the seed.
"""

import os
from importlib.util import find_spec
from itertools import cycle, product

import pytest

from tests.support import backends
from tests.support.candidates import sample_alternative_plan
from tests.support.cases import Example
from tests.support.failures import check_each
from tests.support.strategies import FLOAT_DTYPES, KINDS, QUANTIZED_DTYPES, cases, sample_cases

SHARDS = [
    *product(KINDS, (1, 2, 3), FLOAT_DTYPES),
    *product(["forward"], (1, 2, 3), QUANTIZED_DTYPES),
]


@backends.on_each_device
@pytest.mark.parametrize("shard", SHARDS, ids=lambda shard: "{}-{}d-{}".format(*shard))
def test_random_valid_problems_match_the_reference(backend, shard):
    total_count = int(os.environ.get("GRAPHCONV_TEST_PROBLEMS", 1000 if backend.is_gpu else 300))
    count = -(-total_count // len(SHARDS))
    seed = int(os.environ.get("GRAPHCONV_TEST_SEED", 0)) * len(SHARDS) + SHARDS.index(shard)
    array_backends = [backend]
    if find_spec("torch"):
        array_backends.append(backends.load_backend(f"torch_{backend.device}"))
    sampled_cases = sample_cases(cases(*shard), count, seed)
    assert len(sampled_cases) == count

    def check_example(example):
        example.run_and_verify()
        if example.case.seed % 4 == 0 and (plan := sample_alternative_plan(example)):
            example.run_and_verify(plan=plan)

    check_each(map(Example, sampled_cases, cycle(array_backends)), check_example)
