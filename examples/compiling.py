"""Train with a compiled step and with nn.Graph, then save the compiled model's code and load it again."""

import copy
import tempfile
from pathlib import Path

import jflow as flow
from jflow import nn

device = "cuda" if flow.cuda.is_available() else "cpu"
flow.manual_seed(0)
points = flow.randn(2048, 2, device=device)
labels = (points[:, 0] * points[:, 1] > 0).long()
batches = list(zip(points.split(64), labels.split(64))) * 8
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
twin = copy.deepcopy(model)

optimizer = flow.optim.Adam(model.parameters(), lr=0.02)
scheduler = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))


@flow.oneflow_compile
def step(x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


for x, y in batches:
    loss = step(x, y)
    scheduler.step()
print(f"compiled step: loss {loss.item():.4f}")


class Training(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        optimizer = flow.optim.Adam(model.parameters(), lr=0.02)
        self.add_optimizer(
            optimizer, lr_sch=flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        )

    def build(self, x, y):
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        return loss


graph = Training(twin)
for x, y in batches:
    loss = graph(x, y)
print(f"nn.Graph: loss {loss.item():.4f}")

with tempfile.TemporaryDirectory() as folder, flow.no_grad():
    file = Path(folder, "model.graph")
    served = flow.oneflow_compile(model.eval())
    served(points)
    served.save_graph(file)

    served = flow.oneflow_compile(twin.eval())  # other weights, and usually another process
    served.load_graph(file)
    print(f"accuracy {(served(points).argmax(1) == labels).float().mean().item():.3f}")
