"""Names the group of ranks that a process belongs to, so that they agree and no other job does.

In doubt two processes are of different jobs: that costs a second copy, never wrong data.
"""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from tessalloc._os import ancestors, other_processes, processes

# A variable that numbers the ranks, and the one that counts them. The first that is set decides.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "LOCAL_RANK": "WORLD_SIZE",
    "PADDLE_TRAINER_ID": "PADDLE_TRAINERS_NUM",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
_RENDEZVOUS = ("MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
# What tells apart the jobs that one parent starts.
_MARKS = (
    *_RENDEZVOUS,
    *("MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)
# What launchers vary from rank to rank. TESSALLOC_ variables name each rank's watchdog.
# Python gives Windows' variables in capitals.
_PER_RANK_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?RANK$|CUDA_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$"
    r"|FLAGS_(selected|SELECTED)_|(SLURM|OMPI|PMIX?|MPI|TORCHELASTIC|PADDLE|TESSALLOC)_"
)
_PER_RANK_OPTION = re.compile(r"\0--(local[-_])?rank[=\0]\d+")


class Rank(NamedTuple):
    group: str
    number: int


class _Numbering(NamedTuple):
    variable: str
    number: int
    size: int | None


def name() -> str:
    """The name that the user has given the job, if any."""
    return os.environ.get("TESSALLOC_JOB", "").strip()


def _numbering(given: Mapping[str, str]) -> _Numbering | None:
    """None for LOCAL_RANK=-1, a job of one rank, or a batch script, which Slurm numbers too."""
    variable = next((each for each in _RANKS if given.get(each, "").strip()), None)
    if variable is None:
        return None
    number, count = given[variable].strip(), given.get(_RANKS[variable], "").strip()
    if not number.isdecimal():
        return None
    if not count:
        return _Numbering(variable, int(number), None) if variable == "RANK" else None
    if not count.isdecimal() or int(count) <= max(int(number), 1):
        return None
    return _Numbering(variable, int(number), int(count))


def _marks(numbering: _Numbering) -> str:
    return repr((numbering.variable, numbering.size, [os.environ.get(mark) for mark in _MARKS]))


def announced() -> Rank | None:
    """The rank that the environment gives, if it also says how many meet, and where."""
    numbering = _numbering(os.environ)
    if numbering and numbering.size and any(map(os.environ.get, _RENDEZVOUS)):
        return Rank(_marks(numbering), numbering.number)
    return None


def starter() -> int | None:
    """The process that started this one."""
    with contextlib.suppress(*other_processes.UNREADABLE):
        if found := ancestors.starter_of(other_processes.find(os.getpid())):
            return int(found.pid)
    return None


def _passes_rank_on(ancestor: Any, numbering: _Numbering) -> bool:
    """A wrapper, such as a shell script. A Python program with that number is the rank itself."""
    with contextlib.suppress(*other_processes.UNREADABLE):  # Slurm's process is not ours to read
        is_python = ancestors.program_of(ancestor).name.startswith("python")
        return not is_python and _numbering(ancestor.environ()) == numbering
    return False


def _invocation(rank: Any) -> object:
    """How it was started, less what differs between the ranks of one launch."""
    variables = sorted(each for each in os.environ.items() if not _PER_RANK_VARIABLE.match(each[0]))
    return _PER_RANK_OPTION.sub("", "\0".join(rank.cmdline())), rank.cwd(), variables


def rank_by_environment(pid: int) -> Rank | None:
    """Of this process, or of the one whose loader it works for."""
    if (numbering := _numbering(os.environ)) is None:
        return None
    with contextlib.suppress(*other_processes.UNREADABLE):  # an ancestor has ended or is hidden
        rank = other_processes.find(pid)
        launcher, is_certain = ancestors.starter_of(rank), announced() is not None
        while launcher and _passes_rank_on(launcher, numbering):
            launcher = ancestors.starter_of(launcher)
            is_certain = False  # a wrapper may start several jobs
        if launcher:
            invocation = None if is_certain else _invocation(rank)
            group = (processes.identity(launcher.pid), _marks(numbering), invocation)
            return Rank(repr(group), numbering.number)
    return None


def rank_in_process_group() -> Rank | None:
    """The first rank to ask leaves a random name in the group's store. Nobody waits for that."""
    distributed = sys.modules["torch.distributed"]
    if distributed.get_world_size() > 1:
        with contextlib.suppress(RuntimeError, AttributeError):  # a fake group, or MPI's, has none
            store = distributed.distributed_c10d._get_default_store()
            if group := store.compare_set("tessalloc/job", "", secrets.token_hex(16)):
                return Rank(repr(group), distributed.get_rank())
    return None
