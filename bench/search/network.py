"""The tensors and operators of a model's passes, in the order in which PyTorch makes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bench.harness.program import Kind, Program, Tensor
from bench.search.job import Model, Offloading

HALF, FLOAT = 2, 4
UPLOAD_STREAM = 1


@dataclass
class Layer:
    width: int
    inner: int
    key_width: int
    thinning: int  # the model's positions for each of this layer's
    weights: list[Tensor] = field(default_factory=list)

    @property
    def weight_sizes(self) -> list[int]:
        """Queries with keys and values, attention's output, the two of the block, and a norm."""
        columns = (self.width + 2 * self.key_width, self.width, 2 * self.inner, self.inner, 1)
        return [HALF * self.width * each for each in columns]

    def row(self, positions: int) -> int:
        """The bytes of an activation that is one number wide."""
        return HALF * max(1, positions // self.thinning)


def layers_of(model: Model) -> list[Layer]:
    def layer(scale: int) -> Layer:
        return Layer(model.width * scale, model.inner * scale, model.key_width * scale, scale**2)

    return [layer(2 ** (index * model.stages // model.layers)) for index in range(model.layers)]


def weight_bytes(model: Model) -> int:
    layers = sum(sum(layer.weight_sizes) for layer in layers_of(model))
    return layers + HALF * model.width * model.classes


class Network:
    """Loads the model. `among_temporaries` is called once in every layer of every pass."""

    def __init__(
        self,
        program: Program,
        model: Model,
        among_temporaries: Callable[[], None],
        offloading: Offloading | None = None,
        name: str = "weight",
        after_loading_layer: Callable[[], None] = lambda: None,
    ) -> None:
        self.program, self.model, self.layers = program, model, layers_of(model)
        self._among_temporaries, self._offloading = among_temporaries, offloading
        self.embedding = program.upload(name, HALF * model.width * model.classes)
        for index, layer in enumerate(self.layers):
            if not (offloading and index % offloading.every == 0):
                layer.weights = [program.upload(name, size) for size in layer.weight_sizes]
            after_loading_layer()

    def unload(self) -> None:
        self.program.free(self.embedding, *(w for layer in self.layers for w in layer.weights))

    def each_layer(self, backwards: bool = False) -> Iterator[tuple[int, Layer]]:
        """An offloaded layer has its storage while it is the current one."""
        program = self.program
        for index, layer in list(enumerate(self.layers))[:: -1 if backwards else 1]:
            if layer.weights:
                yield index, layer
                continue
            user = program.stream
            with program.on_stream(UPLOAD_STREAM if self._offloading.ahead else user):
                storage = [program.upload("offloaded weight", n) for n in layer.weight_sizes]
            if self._offloading.ahead:
                program.add(Kind.WAIT_STREAM, UPLOAD_STREAM)
                for tensor in storage:
                    program.record_stream(tensor, user)
            yield index, layer
            program.free(*storage)

    def linear(self, name: str, row: int, inputs: int, outputs: int) -> Tensor:
        reads = (row + HALF * outputs) * inputs
        return self.program.result(name, row * outputs, reads, row * inputs * outputs)

    def embed(self, positions: int) -> Tensor:
        return self.program.result("hidden state", HALF * positions * self.model.width)

    def layer_forward(
        self,
        layer: Layer,
        positions: int,
        saved: list[Tensor] | None = None,
        attend: Callable[[Layer], list[Tensor]] = lambda _: [],
    ) -> Tensor:
        """What the backward pass needs goes to `saved`, or without one is freed after its use.
        `attend` extends a key-value cache, and returns its own temporaries."""
        program, row, width = self.program, layer.row(positions), layer.width

        def used(*tensors: Tensor) -> None:
            program.free(*tensors) if saved is None else saved.extend(tensors)

        normed = program.result("norm", row * width)
        projected = self.linear("projection", row, width, width + 2 * layer.key_width)
        temporaries = attend(layer)
        attended = program.result("attention", row * width, projected.size)
        statistics = program.empty("attention statistics", row * width // 32)
        program.free(*temporaries)
        mixed = self.linear("attention output", row, width, width)
        used(normed, projected, attended, statistics)
        middle = program.result("residual", row * width)
        program.free(mixed)
        gated = self.linear("feed-forward", row, width, 2 * layer.inner)
        active = program.result("activation", row * layer.inner, gated.size)
        self._among_temporaries()
        lowered = self.linear("feed-forward output", row, layer.inner, width)
        used(gated, active)
        output = program.result("hidden state", row * width)
        program.free(lowered)
        used(middle)
        return output

    def layer_backward(
        self, layer: Layer, positions: int, saved: list[Tensor], gradient_sizes: list[int]
    ) -> list[Tensor]:
        """Frees `saved`, and returns the gradients of the parameters."""
        program, row, width = self.program, layer.row(positions), layer.width
        flowing = self.linear("activation gradient", row, width, 2 * layer.inner)
        gradients = [
            program.result("gradient", size, row * width, row * size // HALF)
            for size in gradient_sizes
        ]
        for tensor in reversed(saved):
            following = program.result("activation gradient", tensor.size, 0, tensor.size * width)
            program.free(flowing, tensor)
            flowing = following
        program.free(flowing)
        return gradients

    def logits(self, positions: int) -> Tensor:
        last = self.layers[-1]
        return self.linear("logits", last.row(positions), last.width, self.model.classes)

    def infer(
        self,
        positions: int,
        predicted: int,
        attend: Callable[[int, Layer], list[Tensor]] = lambda *_: [],
    ) -> Tensor:
        """A pass without gradients. Returns the logits of `predicted` positions."""
        hidden = self.embed(positions)
        for index, layer in self.each_layer():
            output = self.layer_forward(layer, positions, None, lambda x, i=index: attend(i, x))
            self.program.free(hidden)
            hidden = output
        logits = self.logits(predicted)
        self.program.free(hidden)
        return logits
