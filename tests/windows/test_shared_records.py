"""Tensors as records, and lists in checkpoints, with Windows' builds of torch."""

import sys

import pytest
import torch

from conftest import run
from programs import succeeded
from tests.python import test_shared_records as common
from tests.python.test_shared_records import (  # noqa: F401
    test_a_message_is_a_reference_and_a_copy_shares_the_records,
    test_every_other_pickle_holds_the_records_after_the_job,
    test_tensors_of_every_shape_come_back_as_fresh_copies,
    test_torch_load_reads_a_checkpoint_by_default_without_tessalloc,
    test_views_take_about_their_own_size_wherever_they_are,
)

with_allowed_globals = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="weights_only takes no further globals before torch 2.6"
)
test_a_checkpoint_that_holds_only_a_reference_gives_its_weights = with_allowed_globals(
    common.test_a_checkpoint_that_holds_only_a_reference_gives_its_weights
)
test_weights_only_still_refuses_a_record_that_runs_code = with_allowed_globals(
    common.test_weights_only_still_refuses_a_record_that_runs_code
)


@pytest.mark.short
def test_a_loaders_worker_shares_with_its_parent_from_its_first_line(script):
    job = script("""
        import os, tessalloc, torch

        def builder(key):
            return tessalloc.SharedList.once(key, lambda: [os.getpid()])[0]

        at_import = builder("at import")

        class Rows:
            def __init__(self):
                self.rows = tessalloc.SharedList(torch.arange(6).view(3, 2))
                self.ballast = bytes(200_000)  # more than the pipe to a new worker holds
            def __len__(self):
                return len(self.rows)
            def __getitem__(self, index):
                return self.rows[index].tolist(), self.rows._pack.name, at_import, builder("later")

        if __name__ == "__main__":
            rows, _ = Rows(), builder("later")
            read = list(torch.utils.data.DataLoader(rows, None, num_workers=1))
            assert [list(each) for each in read] == [list(rows[index]) for index in range(3)]
    """)
    succeeded(run(sys.executable, job))
