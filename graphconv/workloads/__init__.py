"""Workloads: lists of problems, read from files or recorded, for warming and benchmarking."""

from graphconv.workloads.files import read
from graphconv.workloads.recorder import record
from graphconv.workloads.warming import Warmed, warm
from graphconv.workloads.workload import Workload

__all__ = ["Warmed", "Workload", "read", "record", "warm"]
