"""One model, trained under JAX's own transforms, then examined with flow.func."""

import jax
import jax.numpy as jnp

import jflow as flow
from jflow import func, nn


def main() -> None:
    flow.manual_seed(0)
    points = jax.random.normal(jax.random.key(0), (256, 2))
    labels = (points[:, 0] * points[:, 1] > 0).astype(int)
    model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    # To JAX: the whole training run is one scan.
    apply, state = flow.functional(model)

    def loss(params, buffers, key):
        logits, after = apply((params, buffers), points, key=key)
        return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean(), after

    def step(state, key):
        (value, after), grads = jax.value_and_grad(loss, has_aux=True)(*state, key)
        return after._replace(params=jax.tree.map(lambda p, g: p - 0.5 * g, state.params, grads)), value

    state, losses = jax.lax.scan(step, state, jax.random.split(jax.random.key(1), 200))
    print(f"loss under jax.lax.scan: {losses[0]:.3f}, then {losses[-1]:.3f}")

    # And back: the module takes the trained state, and the arrays become tensors with no copy.
    apply.load(state)
    x, y = flow.from_jax(points), flow.from_jax(labels)
    model.to(x.device).eval()
    print(f"accuracy: {(model(x).argmax(1) == y).float().mean().item():.0%}")

    # Which point pulls hardest on the last layer?
    def sample_loss(weight, point, label):
        logits = func.functional_call(model, {"4.weight": weight}, point[None])
        return nn.functional.cross_entropy(logits, label[None])

    gradients = func.vmap(func.grad(sample_loss), in_dims=(None, 0, 0))(model[4].weight, x, y)
    hardest = jnp.linalg.norm(gradients.jax(), axis=(1, 2)).argmax()
    print(f"the largest per-sample gradient is at {points[hardest]}")


if __name__ == "__main__":
    main()
