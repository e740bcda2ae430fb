"""A graph network on sampled subgraphs of varying size. It knows nothing of Tessalloc."""

import argparse
from random import Random

import torch
from torch import Tensor, nn

WIDTH = 256


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Sequential(
            nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        ends = torch.cat([nodes.index_select(0, edges[0]), nodes.index_select(0, edges[1])], 1)
        return nodes + torch.zeros_like(nodes).index_add(0, edges[1], self.message(ends))


def train(seed: int, epochs: int) -> None:
    sizes = Random(seed)
    layers = nn.ModuleList(Layer() for _ in range(4)).cuda()
    optimizer = torch.optim.Adam(layers.parameters())
    for epoch in range(1, epochs + 1):
        embeddings = []  # kept for the evaluation at the epoch's end
        for _ in range(40):
            count = min(18000, int(5000 * sizes.lognormvariate(0, 0.5)))
            edges = torch.randint(count, (2, int(count * sizes.uniform(6, 14))), device="cuda")
            nodes = torch.randn(count, WIDTH, device="cuda")
            for layer in layers:
                nodes = layer(nodes, edges)
            embeddings.append(nodes[: count // 2].detach().clone())
            nodes.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch} done", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--memory-mib", type=int, help="behave as on a card of this size")
    options = parser.parse_args()
    if options.memory_mib:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (options.memory_mib << 20) / total))
    try:
        train(options.seed, options.epochs)
    finally:
        print(f"peak allocated MiB: {torch.cuda.max_memory_allocated() >> 20}")
        print(f"peak reserved MiB: {torch.cuda.max_memory_reserved() >> 20}")
        print(f"cache flushes: {torch.cuda.memory_stats().get('num_alloc_retries', 0)}")


if __name__ == "__main__":
    main()
