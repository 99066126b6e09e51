"""Causal attention over a sequence that is split among devices, with keys and values passed round a ring.

Without GPUs: JFLOW_VIRTUAL_DEVICES=8 python -m examples.ring_attention
"""

import math
from collections.abc import Callable

import jflow as flow


def ring_attention(query: flow.Tensor, key: flow.Tensor, value: flow.Tensor) -> flow.Tensor:
    """One device's part. Each tensor is (batch, heads, this device's tokens, width)."""
    count, own = flow.parallel.axis_size(), flow.parallel.axis_index()
    ring = [(device, (device + 1) % count) for device in range(count)]
    tokens = query.shape[2]
    ahead = flow.arange(tokens) - flow.arange(tokens)[:, None]  # of a query, within one block
    query = query / math.sqrt(query.shape[-1])
    peak, total, output = flow.tensor(-math.inf), 0.0, 0.0
    for turn in range(count):
        if turn:
            key, value = flow.comm.ppermute(key, ring), flow.comm.ppermute(value, ring)
        source = (own - turn) % count
        scores = (query @ key.transpose(2, 3)).masked_fill(ahead > (own - source) * tokens, -math.inf)
        # A running softmax. Its peak only keeps exp in range, so it needs no gradient.
        before, peak = peak, flow.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - peak).exp(), (before - peak).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        output = output * decay + weights @ value
    return output / total


def attention_on(placement: flow.placement) -> Callable[..., flow.Tensor]:
    return flow.parallel.shard_map(ring_attention, placement, flow.sbp.split(2), flow.sbp.split(2))


def main() -> list[float]:
    """How far the output and the three gradients are from those of one device."""
    flow.manual_seed(0)
    inputs = [flow.randn(2, 4, 256, 16, device="cuda", requires_grad=True) for _ in range(3)]
    results = []
    for output in (
        attention_on(flow.placement.all("cuda"))(*inputs).to_local(),
        flow.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True),
    ):
        results.append([output, *flow.autograd.grad(output.square().sum(), inputs)])
    errors = flow.stack([(ring - plain).abs().max() for ring, plain in zip(*results)]).tolist()
    for name, error in zip(("output", "query's gradient", "key's gradient", "value's gradient"), errors):
        print(f"{name}: differs by at most {error:.1e}")
    return errors


if __name__ == "__main__":
    main()
