"""BERT-base on short texts, where the host sets the pace.

For each line of its input it trains a few steps, and prints the CPU time of one in ms. So several
can take turns, and share whatever else the machine is doing.
"""

import random
import sys
import time

import torch
from transformers import BertConfig, BertForSequenceClassification

STEPS = 5


def main() -> None:
    with torch.device("cuda"):
        model = BertForSequenceClassification(BertConfig()).train()
    optimizer, rng = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), random.Random(1)
    for _ in sys.stdin:
        began = time.process_time()
        for _ in range(STEPS):
            ids = torch.randint(30000, (32, rng.randrange(24, 256)), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids[:, 0] % 2).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(1e3 * (time.process_time() - began) / STEPS, flush=True)


if __name__ == "__main__":
    main()
