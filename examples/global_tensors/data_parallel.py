"""Every device has the whole model and a part of the batch. The loop is the ordinary one."""

from gpt import GPT, batches, report, share

import jflow as flow

devices = flow.placement.all("cuda")
model = GPT().to_global(devices, flow.sbp.broadcast)
optimizer = flow.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)


@flow.oneflow_compile
def step(tokens, targets):
    optimizer.zero_grad()
    loss = model(tokens, targets)
    loss.backward()
    optimizer.step()
    return loss


losses = [step(*batch).item() for batch in batches(placement=devices, sbp=flow.sbp.split(0))]
report(losses, parameters=share(model.parameters()))
