"""Real libraries give the same bits under Tessalloc at 1.03 of their live peak, and break no rule.

`python -m real_jobs` also runs the other allocators, for docs/benchmarks.md.
"""

import pytest
import torch

import real_jobs
from real_jobs import JOBS, ROOMY_MIB

pytestmark = pytest.mark.xdist_group("real_jobs")


@pytest.fixture(scope="module")
def stock():
    return real_jobs.run("default", dict.fromkeys(JOBS, ROOMY_MIB))


@pytest.fixture(scope="module")
def ours(stock):
    return real_jobs.run("tessalloc", {job: each.tight_mib for job, each in stock.items()})


def assert_clean(outcome, allocator):
    assert not outcome.violations and not outcome.error, outcome.violations + outcome.error
    assert outcome.allocator == allocator


@pytest.mark.parametrize("job", JOBS)
def test_the_default_allocator_is_clean_given_room(job, stock):
    assert_clean(stock[job], "native")
    for results, _ in stock[job].values:
        assert len(results) >= 3
        assert all(torch.tensor(each).isfinite().all() for each in results)
        assert results[0] != results[1]


@pytest.mark.parametrize("job", JOBS)
def test_tessalloc_is_clean_and_bit_identical_on_a_tight_device(job, stock, ours):
    assert_clean(ours[job], "tessalloc")
    assert ours[job].values == stock[job].values


def test_the_ranks_of_ddp_end_with_the_same_weights(stock):
    first, second = stock["ddp"].values
    assert first == second
