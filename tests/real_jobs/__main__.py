"""Runs the jobs roomy and at 1.03 of their live peak, under each allocator, and prints a table."""

import argparse
import sys

import real_jobs
from real_jobs import JOBS, MIB, ROOMY_MIB, Outcome

COLUMNS = [
    ("default", "tight"),
    ("expandable", "tight"),
    ("tessalloc", "roomy"),
    ("tessalloc", "tight"),
]


def verdict(outcome: Outcome, reference: Outcome) -> str:
    if outcome.violations:
        return "VIOLATION"
    if outcome.error:
        return "OOM" if "OutOfMemoryError" in outcome.error else "ERROR"
    return "same" if outcome.values == reference.values else "DIFFERENT"


def main() -> int:
    parser = argparse.ArgumentParser("python -m real_jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--lag", type=int, default=1, metavar="SEED", help="of the schedule")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")

    roomy = dict.fromkeys(options.jobs or JOBS, ROOMY_MIB)
    references = real_jobs.run("default", roomy, options.lag)
    for job, outcome in references.items():
        if problem := outcome.violations + outcome.error:
            sys.exit(f"{job} fails under the default allocator, given room:\n{problem}")
    rooms = {"roomy": roomy, "tight": {job: each.tight_mib for job, each in references.items()}}
    rows = {job: [job, f"{each.live / MIB:.0f}"] for job, each in references.items()}
    failed = False
    for allocator, room in COLUMNS:
        for job, outcome in real_jobs.run(allocator, rooms[room], options.lag).items():
            rows[job].append(found := verdict(outcome, references[job]))
            if found != "same" and (found != "OOM" or allocator == "tessalloc"):
                failed = True
                details = outcome.violations + outcome.error
                print(f"{job}, {allocator}, {room}: {found}\n{details}", file=sys.stderr)

    heads = ["Job", "Live peak, MiB", *(", ".join(column) for column in COLUMNS)]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for row in rows.values():
        print("| " + " | ".join(row) + " |")
    return int(failed)


sys.exit(main())
