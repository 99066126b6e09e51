"""Half of the devices run the first layers, and half the last. Micro-batches keep both halves busy."""

from gpt import GPT, LAYERS, Training, batches, report

import jflow as flow

ranks = flow.placement.all("cuda").ranks
placements = [flow.placement("cuda", half) for half in (ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :])]

graph = Training(GPT())
layers = [graph.model.embedding, *graph.model.blocks, graph.model.head]
for position, layer in enumerate(layers):
    stage = int(position > LAYERS // 2)
    layer.to_global(placements[stage], flow.sbp.broadcast)
    layer.to(flow.nn.graph.GraphModule).set_stage(stage, placements[stage])
graph.config.set_gradient_accumulation_steps(2)

losses = [graph(*batch).mean().item() for batch in batches(placement=placements[0], sbp=flow.sbp.split(0))]
report(losses)
