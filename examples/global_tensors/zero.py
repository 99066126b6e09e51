"""Data parallelism in which each device keeps only its share of the parameters and the optimizer's state."""

from gpt import GPT, Training, batches, report, share

import jflow as flow

devices = flow.placement.all("cuda")
model = GPT().to_global(devices, flow.sbp.broadcast)
graph = Training(model)
graph.config.enable_zero(stage=3, shard_min_size=64)

losses = [graph(*batch).item() for batch in batches(placement=devices, sbp=flow.sbp.split(0))]
moments = [state[name] for state in graph.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
report(losses, parameters=share(model.parameters()), moments=share(moments))
