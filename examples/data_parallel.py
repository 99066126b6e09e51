"""Train a small GPT on several ranks, beside a copy that takes each whole batch on one device.

python -m jflow.distributed.launch --nproc_per_node 2 examples/data_parallel.py
"""

import copy

import jflow as flow
from jflow import nn

TEXT = flow.tensor(list(b"each rank takes its share of the batch, and all take the same step. " * 8))
VOCABULARY, CONTEXT, WIDTH, HEADS = 128, 16, 32, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).view(len(x), CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        return self.layers(self.tokens(tokens) + self.positions.weight)


def trainer(model):
    optimizer = flow.optim.AdamW(model.parameters(), lr=0.01)

    @flow.oneflow_compile
    def step(text):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()  # on a wrapped model, this averages the gradients
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def main():
    rank, ranks = flow.env.get_rank(), flow.env.get_world_size()
    device = "cuda" if flow.cuda.is_available() else "cpu"
    flow.manual_seed(0)  # so that all ranks draw the same batches
    model = nn.parallel.DistributedDataParallel(GPT().to(device))
    step, step_alone = trainer(model), trainer(copy.deepcopy(model.module))
    for number in range(31):
        starts = flow.randint(len(TEXT) - CONTEXT, (8 * ranks, 1))
        batch = TEXT[starts + flow.arange(CONTEXT + 1)].to(device)
        loss = step(batch.chunk(ranks)[rank]) / ranks
        flow.comm.all_reduce(loss)
        if rank == 0:
            alone = step_alone(batch)
            if number % 5 == 0:
                print(
                    f"step {number:2}: {loss.item():.4f} on {ranks} ranks, {alone.item():.4f} on one device"
                )


if __name__ == "__main__":
    main()
