"""The CPU engine, which depends only on NumPy and uses a bounded amount of memory."""

from graphconv.engines.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]
