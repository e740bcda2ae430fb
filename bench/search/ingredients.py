"""Turns a job into a program. Each ingredient is a generator that yields after every round."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, cycle
from random import Random

from bench.harness.program import STREAMS, Kind, Program, Tensor
from bench.search import job as parts
from bench.search.job import Job
from bench.search.network import FLOAT, HALF, Layer, Network

KIB = 1 << 10
INPUT_STREAM, REDUCE_STREAM, CAPTURE_STREAM, FIRST_WORKER = 2, 3, 4, 5
PROMPT_CHUNK = 16  # positions of each sequence
Rounds = Iterator[None]


def widest(spread: int) -> float:
    """How far `varied` can exceed its median. Real jobs truncate their inputs too."""
    return math.exp(2 * spread / 100)


def varied(draw: Random, median: int, spread: int) -> int:
    return max(1, int(median * min(widest(spread), draw.lognormvariate(0, spread / 100))))


class Stage:
    """What the ingredients share: the main model, and those ingredients that act within passes."""

    def __init__(self, job: Job) -> None:
        self.job, self.program = job, Program(job.without)
        self.streams = job.ingredients.get("streams", parts.Streams())
        self.is_capturing = False
        self._survivors = survivors(self, job.ingredients.get("survivors"), self.draw("survivors"))
        self._workers = cycle(range(FIRST_WORKER, STREAMS)[: self.streams.workers] or [0])
        # A graph holds the addresses of the weights, so they cannot be offloaded.
        offloading = None if "graphs" in job.ingredients else job.ingredients.get("offloading")
        self.network = Network(self.program, job.model, self.among_temporaries, offloading)
        self.program.add(Kind.WAIT_FOR_STREAM)

    def draw(self, name: str) -> Random:
        """One for each ingredient, so that taking one away leaves the others as they were."""
        return Random(f"{self.job.seed} {name}")

    def among_temporaries(self) -> None:
        if not self.is_capturing:
            next(self._survivors, None)

    def on_next_worker(self) -> contextlib.AbstractContextManager[None]:
        return self.program.on_stream(next(self._workers))

    @contextlib.contextmanager
    def batch(self, positions: int) -> Iterator[None]:
        program, user = self.program, self.program.stream
        if self.streams.input_kib:
            with program.on_stream(INPUT_STREAM):
                inputs = program.upload("input", positions * self.streams.input_kib * KIB)
            program.add(Kind.WAIT_STREAM, INPUT_STREAM)
            program.record_stream(inputs, user)
        else:
            inputs = program.result("input", 8 * positions)
        yield
        program.free(inputs)

    def reduce(self, gradients: list[Tensor]) -> None:
        program = self.program
        with program.on_stream(REDUCE_STREAM):
            program.add(Kind.WAIT_STREAM, 0)
            program.free(program.result("reduce buffer", sum(each.size for each in gradients)))
        for gradient in gradients:
            program.record_stream(gradient, REDUCE_STREAM)

    def read_back(self, logits: Tensor) -> None:
        """Samples from them, and waits for the answer."""
        program = self.program
        scores = program.result("scores", logits.size * FLOAT // HALF)
        answer = program.result("answer", 8, scores.size)
        program.add(Kind.WAIT_FOR_STREAM)
        program.free(logits, scores, answer)


def survivors(stage: Stage, options: parts.Survivors | None, draw: Random) -> Iterator[None]:
    """Yields after every layer."""
    kept: list[Tensor] = []
    for layer in count() if options else ():
        if layer % options.every == 0:
            size = varied(draw, options.kib * KIB, options.spread)
            kept.append(stage.program.result("survivor", size))
            if len(kept) > options.most:
                stage.program.free(kept.pop(draw.randrange(options.most)))
        yield


def trained_sizes(layer: Layer, adapter_rank: int) -> list[int]:
    if not adapter_rank:
        return layer.weight_sizes
    return [HALF * adapter_rank * width for width in (layer.width, layer.inner)]


def _gradients(stage: Stage, options: parts.Training, positions: int) -> list[Tensor]:
    program, network = stage.program, stage.network
    inputs, saved = [network.embed(positions)], []
    for _, layer in network.each_layer():
        saved.append(None if options.checkpointing else [])
        inputs.append(network.layer_forward(layer, positions, saved[-1]))
    logits = network.logits(positions)
    log_odds = program.result("log-probabilities", logits.size * FLOAT // HALF)
    flowing = program.result("logits gradient", log_odds.size)
    program.free(log_odds, logits, flowing, inputs.pop())
    gradients = []
    for index, layer in network.each_layer(backwards=True):
        if (tensors := saved[index]) is None:
            program.free(network.layer_forward(layer, positions, tensors := []))
        sizes = trained_sizes(layer, options.adapter_rank)
        gradients += (new := network.layer_backward(layer, positions, tensors, sizes))
        program.free(inputs.pop())
        if stage.streams.reduces:
            stage.reduce(new)
    if stage.streams.reduces:
        program.add(Kind.WAIT_STREAM, REDUCE_STREAM)
    return gradients


def training(stage: Stage, options: parts.Training, draw: Random) -> Rounds:
    program = stage.program
    for step in count(1):
        positions = options.batch * varied(draw, options.length, options.spread)
        with stage.batch(positions):
            gradients = _gradients(stage, options, positions)
        if step == 1:  # Adam makes its two moments at its first step
            for gradient in gradients * 2:
                program.result("optimizer state", gradient.size * FLOAT // HALF)
        program.launch(11 * sum(gradient.size for gradient in gradients))
        program.add(Kind.END_STEP)
        program.free(*gradients)
        if options.reads_loss:
            program.add(Kind.WAIT_FOR_STREAM)
        yield
        if options.epoch_rounds and step % options.epoch_rounds == 0:
            program.add(Kind.END_EPOCH)


def evaluation(stage: Stage, options: parts.Evaluation, draw: Random) -> Rounds:
    program = stage.program
    for round_ in count(1):
        if round_ % options.every == 0:
            kept = []
            with stage.on_next_worker():
                for _ in range(options.batches):
                    positions = options.batch * varied(draw, options.length, options.spread)
                    with stage.batch(positions):
                        logits = stage.network.infer(positions, positions)
                    kept.append(program.result("prediction", logits.size // 16, logits.size))
                    program.free(logits)
                program.add(Kind.WAIT_FOR_STREAM)
            program.free(*kept)
        yield


def decoding(stage: Stage, options: parts.Decoding, draw: Random) -> Rounds:
    program, batch = stage.program, options.batch
    cache: dict[tuple[int, str], Tensor] = {}
    length = 0

    def attend(index: int, layer: Layer) -> list[Tensor]:
        row = HALF * batch * length
        for key in (index, "keys"), (index, "values"):
            longer = program.result("key-value cache", row * layer.key_width)
            if key in cache:
                program.free(cache[key])
            cache[key] = longer
        if not options.repeats_keys:
            program.launch(2 * row * layer.key_width)
            return []
        return [program.result("repeated keys", row * layer.width) for _ in "kv"]

    for round_ in count():
        if not cache or (options.restart_rounds and round_ % options.restart_rounds == 0):
            program.free(*cache.values())
            cache.clear()
            length = varied(draw, options.length, options.spread)
            positions = batch * (length if options.whole_prompt else min(length, PROMPT_CHUNK))
            with stage.batch(positions):
                stage.read_back(stage.network.infer(positions, batch, attend))
        for _ in range(options.tokens):
            length += 1
            stage.read_back(stage.network.infer(batch, batch, attend))
        yield


def serving(stage: Stage, options: parts.Serving, draw: Random) -> Rounds:
    program = stage.program
    caches: list[list[Tensor]] = []
    length = 0

    def attend(_: int, layer: Layer) -> list[Tensor]:
        caches[-1].append(program.result("request cache", 2 * layer.row(length) * layer.key_width))
        return []

    while True:
        for _ in range(options.requests):
            if len(caches) == options.concurrent:
                program.free(*caches.pop(draw.randrange(len(caches))))
            length = varied(draw, options.length, options.spread)
            caches.append([])
            with stage.on_next_worker(), stage.batch(length):
                stage.read_back(stage.network.infer(length, 1, attend))
        yield


def swapping(stage: Stage, options: parts.Swapping, draw: Random) -> Rounds:
    program, main = stage.program, stage.job.model

    def resized(share: float) -> parts.Model:
        scale = math.sqrt(share * options.percent / 100)
        widths = {
            name: 64 * max(1, round(getattr(main, name) * scale / 64))
            for name in ("width", "inner", "key_width")
        }
        return replace(main, classes=max(1, int(main.classes * scale)), **widths)

    def add_adapter() -> None:
        if options.adapter_kib and round_ < len(models):
            program.upload("adapter", options.adapter_kib * KIB)

    models = [resized(draw.uniform(0.3, 1) if index else 1) for index in range(options.models)]
    for round_ in count():
        model = models[round_ % len(models)]
        guest = Network(
            program, model, stage.among_temporaries, None, "swapped weight", add_adapter
        )
        stage.read_back(guest.infer(options.length, 1))
        guest.unload()
        yield


def graphs(stage: Stage, options: parts.Graphs, draw: Random) -> Rounds:
    program, pool, captured = stage.program, stage.program.new_handle(), []
    lengths = [max(1, options.length >> halvings) for halvings in range(options.sizes)]
    with program.on_stream(CAPTURE_STREAM):
        for length in sorted(lengths, reverse=not options.rising):
            program.free(stage.network.infer(length, 1))  # the warm-up that a capture needs
            program.add(Kind.WAIT_FOR_DEVICE)  # as torch.cuda.graph does
            program.add(Kind.EMPTY_CACHE)
            captured.append(program.new_handle())
            program.add(Kind.BEGIN_CAPTURE, pool, captured[-1])
            stage.is_capturing = True
            stage.network.infer(length, 1)
            stage.is_capturing = False
            program.add(Kind.END_CAPTURE, pool, captured[-1])
    while True:
        for _ in range(options.replays):
            program.add(Kind.REPLAY, draw.choice(captured))
            stage.read_back(program.result("logits", HALF * stage.job.model.classes))
        yield


def pools(stage: Stage, options: parts.Pools, draw: Random) -> Rounds:
    program = stage.program
    while True:
        pool, buffers = program.new_handle(), []
        program.add(Kind.CREATE_POOL, pool)
        for _ in range(options.drop_rounds) if options.drop_rounds else count():
            draw.shuffle(buffers)
            program.free(*buffers[options.buffers // 2 :])
            del buffers[options.buffers // 2 :]
            program.add(Kind.ENTER_POOL, pool)
            while len(buffers) < options.buffers:
                size = varied(draw, options.kib * KIB, options.spread)
                buffers.append(program.result("pool buffer", size))
            program.add(Kind.LEAVE_POOL, pool)
            yield
        program.free(*buffers)
        program.add(Kind.DROP_POOL, pool)


def empty_cache(stage: Stage, options: parts.EmptyCache, _: Random) -> Rounds:
    for round_ in count(1):
        if round_ % options.every == 0:
            stage.program.add(Kind.EMPTY_CACHE)
        yield


IN_ORDER: tuple[Callable[..., Rounds], ...] = (
    *(graphs, pools, training, evaluation, decoding, serving, swapping, empty_cache),
)


def program_of(job: Job) -> Program:
    stage = Stage(job)
    running = [
        start(stage, job.ingredients[name], stage.draw(name))
        for start in IN_ORDER
        if (name := start.__name__) in job.ingredients
    ]
    for round_ in range(job.rounds):
        if round_ == job.rounds // 2:
            stage.program.add(Kind.END_WARM_UP)
        for ingredient in running:
            next(ingredient)
    return stage.program
