"""Process-wide settings under which the benchmarks run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_empty_cache(*, include_triton: bool = False) -> Iterator[None]:
    """Point this process and its children at an empty, temporary disk cache."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["GRAPHCONV_CACHE_DIR"] = directory
        if include_triton:
            os.environ["TRITON_CACHE_DIR"] = f"{directory}/triton"
        yield


def configure_torch(*, cudnn_benchmark: bool) -> None:
    """Disable TF32 in convolutions, as graphconv does by default, and set cuDNN's autotuning."""
    import torch  # Not at module level: `benchmarks.startup` measures processes without torch.

    torch.backends.cudnn.benchmark = cudnn_benchmark
    torch.backends.cudnn.conv.fp32_precision = "ieee"
