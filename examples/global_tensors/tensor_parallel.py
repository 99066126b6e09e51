"""Every device has the whole batch, and some of the heads, hidden units and words."""

from gpt import GPT, Training, batches, report, share

import jflow as flow
from jflow.sbp import broadcast, split

devices = flow.placement.all("cuda")
model = GPT().to_global(devices, broadcast)
for layer in (model.embedding.tokens, model.head.words):
    layer.to_global(sbp=split(0))  # the vocabulary does not divide evenly, and need not
for block in model.blocks:
    for widening, narrowing in ((block.qkv, block.project), (block.up, block.down)):
        widening.to_global(sbp=split(0))
        narrowing.weight.data = narrowing.weight.to_global(sbp=split(1))

graph = Training(model)
losses = [graph(*batch).item() for batch in batches(placement=devices, sbp=broadcast)]
report(losses, parameters=share(model.parameters()))
