"""Three Paddle training loops whose shapes vary. Loaders yield shapes, so no data is copied."""

from collections.abc import Callable, Iterator, Sequence
from random import Random

import numpy as np
from paddle.nn import functional

import paddle
from paddle import nn

EPOCHS = 3
STEPS = 16

# Each yields after every step, so that steps can be timed.
Workload = Callable[[Random], Iterator[None]]


class Shapes(paddle.io.Dataset):
    def __init__(self, draw: Callable[[], Sequence[int]], count: int) -> None:
        self._draw, self._count = draw, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, _: int) -> np.ndarray:
        return np.array(self._draw())


def batches(draw: Callable[[], Sequence[int]], count: int = STEPS) -> Callable[[], Iterator[list]]:
    """Gives one pass at each call."""
    loader = paddle.io.DataLoader(Shapes(draw, count), batch_size=1)
    return lambda: (np.array(batch)[0].tolist() for batch in loader)


def update(optimizer: paddle.optimizer.Optimizer, loss: paddle.Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()


class UNet(nn.Layer):
    def __init__(self, classes: int, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Layer:
            return nn.Sequential(
                *(nn.Conv2D(inputs, outputs, 3, padding=1), nn.BatchNorm2D(outputs), nn.ReLU()),
                *(nn.Conv2D(outputs, outputs, 3, padding=1), nn.BatchNorm2D(outputs), nn.ReLU()),
            )

        self.down = nn.LayerList(map(stage, (3, *widths), widths))
        self.up = nn.LayerList(
            stage(wide + narrow, narrow)
            for wide, narrow in zip(widths[::-1], widths[-2::-1], strict=False)
        )
        self.head = nn.Conv2D(widths[0], classes, 1)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        skips = []
        for down in self.down:
            skips.append(x := down(functional.max_pool2d(x, 2) if skips else x))
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = functional.interpolate(x, skip.shape[2:], mode="bilinear")
            x = up(paddle.concat([x, skip], 1))
        return self.head(x)


def segmentation(random: Random) -> Iterator[None]:
    """Multi-scale crops."""
    model = UNet(19)
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    epoch = batches(lambda: (8 * random.randint(32, 80), 8 * random.randint(48, 128)))
    for _ in range(EPOCHS):
        for height, width in epoch():
            labels = paddle.zeros([2, height, width], "int64")
            logits = model(paddle.randn([2, 3, height, width])).transpose([0, 2, 3, 1])
            update(optimizer, functional.cross_entropy(logits, labels))
            yield


def sequences(random: Random) -> Iterator[None]:
    """A Transformer, on batches padded to their longest."""
    words, width = 16000, 512
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width)
    model = nn.Sequential(
        nn.Embedding(words, width), nn.TransformerEncoder(layer, 6), nn.Linear(width, words)
    )
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    epoch = batches(
        lambda: (random.randint(12, 24), min(640, int(random.lognormvariate(5.5, 0.5))))
    )
    for _ in range(EPOCHS):
        for shape in epoch():
            tokens = paddle.zeros(shape, "int64")
            update(optimizer, functional.cross_entropy(model(tokens), tokens))
            yield


def train_and_eval(random: Random) -> Iterator[None]:
    """ResNet-50 at varying resolutions, evaluated on larger batches after each epoch."""
    model = paddle.vision.models.resnet50()
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    epoch = batches(lambda: (48, 3, *[32 * random.randint(5, 9)] * 2))
    evaluation = batches(lambda: (192, 3, *[32 * random.randint(7, 11)] * 2), 4)
    for _ in range(EPOCHS):
        model.train()
        for shape in epoch():
            labels = paddle.zeros(shape[:1], "int64")
            update(optimizer, functional.cross_entropy(model(paddle.randn(shape)), labels))
            yield
        model.eval()
        with paddle.no_grad():
            for shape in evaluation():
                model(paddle.randn(shape))


WORKLOADS: dict[str, Workload] = {
    workload.__name__: workload for workload in (segmentation, sequences, train_and_eval)
}
