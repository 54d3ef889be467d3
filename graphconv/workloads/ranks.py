"""Detection of this process's rank in a torchrun or Slurm job."""

import os
from typing import NamedTuple

from graphconv.errors import InvalidValueError

# torchrun has precedence, because Slurm may launch it. SLURM_NTASKS is unsuitable as the world
# size: it is also set in a batch script, where a single process would skip most of the work.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class ProcessRank(NamedTuple):
    """A process's index in its job (`global_rank`) and on its machine (`local_rank`)."""

    global_rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "ProcessRank":
        for names in _LAUNCHER_VARIABLES:
            values = [os.environ.get(name, "") for name in names]
            if not all(values):
                continue
            if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
                settings = ", ".join(map("=".join, zip(names, values, strict=True)))
                raise InvalidValueError(
                    f"{settings} is not a valid rank; set non-negative integers with "
                    f"{names[0]} < {names[1]}, or unset these variables"
                )
            return cls(*map(int, values))
        return cls()
