"""Steps, phases and epochs, as they are found in loops that say nothing of them."""

import itertools
import re

import pytest
import torch
from torch.utils.data import DataLoader

import tessalloc
from helpers import MIB, empty
from tessalloc._adapters.torch import hooks
from tessalloc._training import passes, progress


def position():
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        empty(2000 * MIB)
    epoch, step, phase = re.search(
        r"epoch (\d+), step (\d+) \((.*?)\)", str(refusal.value)
    ).groups()
    return int(epoch), int(step), phase


@pytest.fixture
def since_start(monkeypatch):
    """The epoch and the step, counted from this test's start, and the phase."""
    monkeypatch.setattr(hooks, "_passes", passes.Passes())
    monkeypatch.setattr(hooks._loaders, "_passes", hooks._passes)
    monkeypatch.setattr(progress._progress, "script_ends_epochs", False)
    monkeypatch.setattr(progress._progress, "script_ends_steps", False)
    epochs, steps, _ = position()

    def now():
        epoch, step, phase = position()
        return epoch - epochs + 1, step - steps + 1, phase

    return now


def new_optimizer(kind=torch.optim.SGD):
    return kind([torch.nn.Parameter(torch.empty(1))], 0.1)


def loader(batches, **options):
    return DataLoader(range(batches), **options)


class Endless(DataLoader):
    """Shaped like YOLO's, whose one iterator outlives every epoch."""

    def __init__(self, batches):
        super().__init__(
            range(batches), batch_sampler=map(list, zip(itertools.cycle(range(batches))))
        )
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


@pytest.mark.parametrize("accumulation", [1, 3, 6])
@pytest.mark.parametrize(
    "make",
    [loader, Endless, lambda size: loader(size, num_workers=1, persistent_workers=True)],
    ids=["plain", "endless", "persistent"],
)
def test_training_and_evaluation_alternate(since_start, make, accumulation):
    train, evaluate, optimizer = make(6), make(2), new_optimizer()
    per_epoch = 6 // accumulation
    for epoch in (1, 2, 3):
        for index, _ in enumerate(train):
            assert since_start() == (
                epoch,
                (epoch - 1) * per_epoch + index // accumulation + 1,
                "train",
            )
            if (index + 1) % accumulation == 0:
                optimizer.step()
        for _ in evaluate:
            assert since_start() == (epoch, epoch * per_epoch + 1, "eval")


def test_a_new_loader_for_each_epoch_and_evaluation_in_the_middle(since_start):
    optimizer = new_optimizer()
    for epoch in (1, 2, 3):
        for index, _ in enumerate(loader(6)):
            optimizer.step()
            if index == 2:
                list(loader(3))
        assert since_start()[0] == epoch


def test_two_loaders_and_two_optimizers(since_start):
    large, small, optimizers = loader(9), loader(2), [new_optimizer(), new_optimizer()]
    cycled = itertools.chain.from_iterable(itertools.repeat(small))
    for epoch in (1, 2, 3):
        for _ in zip(large, cycled, strict=False):
            for optimizer in optimizers:
                optimizer.step()
        assert since_start()[:2] == (epoch, 9 * epoch + 1)


def test_a_subclassed_optimizer_steps_once(since_start):
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    new_optimizer()
    optimizer = new_optimizer(Clipped)
    for _ in range(3):
        optimizer.step()
    before = since_start()[1]
    optimizer.step()
    assert since_start()[1] == before + 1


def test_a_samplers_length_is_left_alone(since_start):
    class Shy(list):
        def __len__(self):
            raise AssertionError

    assert sum(1 for _ in loader(3, batch_sampler=Shy([[0], [1]]))) == 2


def test_what_the_script_says_replaces_what_is_found(since_start):
    train, optimizer = loader(2), new_optimizer()
    for _ in range(3):
        for _ in train:
            optimizer.step()
        with tessalloc.phase(" Sampling "):
            with tessalloc.phase("eval"):
                assert since_start()[2] == "eval"
            list(loader(2))
            assert since_start()[2] == "sampling"
        tessalloc.epoch_end()
    epoch, step, _ = since_start()
    tessalloc.step_end()
    optimizer.step()
    assert (epoch, since_start()[1]) == (4, step + 1)
    with pytest.raises(ValueError, match="one line"), tessalloc.phase("a\nb"):
        pass
