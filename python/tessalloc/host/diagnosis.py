"""Says what is short, where the memory went, and what cures it."""

from dataclasses import dataclass

from tessalloc._support.sizes import format_size
from tessalloc.host.sampling import DESCRIPTORS, MEMORY, SHM, Member, Resource

SMALL_SHM = 256 << 20  # a few batches of images
SHM_CURE = "Enlarge it (docker run --shm-size=8g), or lower num_workers or prefetch_factor"
DESCRIPTORS_CURE = (
    "Raise `ulimit -n`. Each tensor from a loader's worker holds one while it lives, so clone what "
    "you keep"
)
_WORTH_NAMING = 0.1  # of the job's memory
_MANY_OBJECTS = 100  # a worker that frees what it makes stays well below


@dataclass
class Causes:
    copies: int = 0
    slack: int = 0
    garbage: int = 0


def attribute(members: list[Member]) -> Causes:
    """A page that a fork copies on a write adds nothing to its anonymous memory; garbage does."""
    causes = Causes()
    slack_of = {each.pid: int(each.report.get("slack_bytes", 0)) for each in members}
    for member in members:
        report, slack = member.report, slack_of[member.pid]
        at_start = int(report.get("anonymous_at_start", 0))
        if report.get("is_fork"):
            own, slack = member.private, slack - slack_of.get(member.parent, 0)
        else:
            own = member.private - at_start * member.is_worker
        slack = max(0, min(slack, own if member.is_worker else member.share))
        causes.slack += slack
        if member.is_worker:
            uncollected = report.get("uncollected", 0) - report.get("uncollected_at_start", 0)
            grown = max(0, min(own, member.anonymous - at_start) - slack)
            garbage = grown if uncollected >= _MANY_OBJECTS else 0
            causes.garbage += garbage
            causes.copies += max(0, own - slack - garbage)
    return causes


def _where_memory_went(resource: Resource, members: list[Member]) -> list[str]:
    if not members:
        return []
    total, causes = sum(each.share for each in members), attribute(members)
    largest = max(members, key=lambda each: each.share)
    lines = [
        f"The job's {len(members)} process(es) hold {format_size(total)}; "
        f"the largest, {largest.pid}, holds {format_size(largest.share)}."
    ]
    workers = sum(each.is_worker for each in members)
    explanations = [
        (
            causes.copies,
            f"per-worker copies, in {workers} worker(s). Keep the dataset's records in a "
            "tessalloc.SharedList",
        ),
        (
            causes.garbage,
            "uncollected garbage: workers run with gc.disable(), which a fork inherits. Call "
            "gc.enable() in the loader's worker_init_fn",
        ),
        (
            causes.slack,
            "allocator slack: freed, but kept by malloc. Let Tessalloc preload its jemalloc, with "
            "no long decay in MALLOC_CONF, and copy the small results that you keep",
        ),
    ]
    for size, text in sorted(explanations, reverse=True):
        if size > _WORTH_NAMING * total:
            lines.append(f"{format_size(size)} is {text}.")
    if resource.used > 2 * total:
        lines.append(
            f"{format_size(resource.used - total)} is outside them: other programs, tmpfs."
        )
    if resource.cache > _WORTH_NAMING * resource.limit:
        lines.append(f"A further {format_size(resource.cache)} is page cache, which is harmless.")
    return lines


def usage(resource: Resource) -> str:
    if resource.name == DESCRIPTORS:
        return f"{resource.name} ({resource.used} of {resource.limit} in process {resource.pid})"
    return f"{resource.name} ({format_size(resource.used)} of {format_size(resource.limit)} in use)"


def explain(resource: Resource, members: list[Member]) -> list[str]:
    if resource.name in MEMORY:
        return _where_memory_went(resource, members)
    return [f"{SHM_CURE if resource.name == SHM else DESCRIPTORS_CURE}."]


def page_cache_note(resource: Resource) -> str:
    return (
        f"{resource.name} looks full, but {format_size(resource.cache)} of "
        f"{format_size(resource.limit)} is page cache. That is harmless, and no leak: the kernel "
        "takes it back when memory is needed."
    )
