"""The jobs that the suites start, each in a process of its own."""

from pathlib import Path

FOLDER = Path(__file__).parent
MEASURE_TORCH = FOLDER / "measure_torch.py"
MEASURE_PADDLE = FOLDER / "measure_paddle.py"
