"""A small GPT that knows nothing of devices, its data, and its losses on one device.

Each example beside it spreads this model in one way, and runs as one process or as a job:

    JFLOW_VIRTUAL_DEVICES=4 python zero.py
    JFLOW_VIRTUAL_DEVICES=1 python -m jflow.distributed.launch --nproc_per_node 2 zero.py

With several GPUs, leave the variable out.
"""

import jflow as flow
import jflow.nn.functional as F
from jflow import nn

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH, STEPS = 61, 8, 64, 8, 2, 16, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        # Heads come first in qkv's rows, so that a split of the rows is a split of the heads.
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (HEADS, 3, -1)).transpose(1, 2).unbind(3)
        x = x + self.project(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions(flow.arange(LENGTH, device=tokens.device))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.words = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x, targets):
        return F.cross_entropy(self.words(self.norm(x)).flatten(0, 1), targets.flatten())


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        flow.manual_seed(0)
        self.embedding = Embedding()
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = Head()

    def forward(self, tokens, targets):
        return self.head(self.blocks(self.embedding(tokens)), targets)


class Training(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.optimizer = model, flow.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
        self.add_optimizer(self.optimizer)

    def build(self, tokens, targets):
        loss = self.model(tokens, targets)
        loss.backward()
        return loss


def batches(**where):
    """Runs of consecutive tokens, each with the token that follows."""
    for step in range(STEPS):
        runs = [[(7 * row + step + at) % VOCABULARY for at in range(LENGTH + 1)] for row in range(BATCH)]
        yield (
            flow.tensor([run[:-1] for run in runs], **where),
            flow.tensor([run[1:] for run in runs], **where),
        )


def share(tensors):
    """The part of these global tensors' bytes that this rank, or the first device, holds."""
    tensors = list(tensors)
    return sum(each.to_local(flow.env.get_rank()).nbytes for each in tensors) / sum(t.nbytes for t in tensors)


def report(losses, **shares):
    if flow.env.get_rank() == 0:
        graph = Training(GPT().cuda())
        print("one device:", *(f"{graph(*batch).item():.5f}" for batch in batches(device="cuda")))
        print("spread:    ", *(f"{loss:.5f}" for loss in losses))
        print(*(f"{name} on the first device: {part:.1%}" for name, part in shares.items()), sep="\n")
