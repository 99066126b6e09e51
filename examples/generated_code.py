"""See the code that XLA generates for a function, then write a kernel of your own.

    python examples/generated_code.py [--device cuda] [--save FOLDER]

On a GPU the kernel needs Hopper (H100, H200) or later. On a CPU it runs in Pallas's interpret mode.
"""

import argparse

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jflow as flow

TILE = 1024  # elements for each block of 128 threads


def swish_tile(x_ref, out_ref):
    x = x_ref[...]
    out_ref[...] = x / (1 + jnp.exp(-x))


def on_hopper(x):
    def block(x_ref, out_ref):
        tile = pl.ds(jax.lax.axis_index("tile") * TILE, TILE)
        swish_tile(x_ref.at[tile], out_ref.at[tile])

    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(block, out_type=like_x, grid=(x.size // TILE,), grid_names=("tile",))(x)


def interpreted(x):
    like_x, tile = jax.ShapeDtypeStruct(x.shape, x.dtype), pl.BlockSpec((TILE,), lambda at: at)
    return pl.pallas_call(
        swish_tile, like_x, grid=(x.size // TILE,), in_specs=[tile], out_specs=tile, interpret=True
    )(x)


@flow.custom_op
def swish(x):
    """`x * sigmoid(x)`, as a Mosaic GPU kernel."""
    padded = jnp.pad(x.ravel(), (0, -x.size % TILE))
    result = jax.lax.platform_dependent(padded, cuda=on_hopper, default=interpreted)
    return result[: x.size].reshape(x.shape)


@swish.gradient
def swish_gradient(grad, x):
    gate = jax.nn.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def show_stages(device, folder):
    code = flow.codegen(lambda x: flow.log(x) + flow.exp(x), flow.rand(4096, device=device))
    print("log(x) + exp(x) runs as", code.kernels)
    print(code.stablehlo)
    if flow.device(device).jax.platform == "gpu":
        print(*(line for line in code.llvm_ir.splitlines() if "__nv_" in line), sep="\n")
        print(f"{len(code.ptx.splitlines())} lines of PTX make a cubin of {len(code.cubin)} bytes")
    if folder:
        print("saved", *code.save(folder))


def train_through_kernel(device):
    flow.manual_seed(0)
    first, second = flow.nn.Linear(1, 32).to(device), flow.nn.Linear(32, 1).to(device)
    optimizer = flow.optim.Adam([*first.parameters(), *second.parameters()], lr=0.03)
    x = flow.linspace(-3, 3, 256, device=device).unsqueeze(1)

    @flow.oneflow_compile
    def step(x):
        loss = flow.nn.functional.mse_loss(second(swish(first(x))), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(x).item() for _ in range(200)]
    print(f"fitting a sine through the kernel: loss {losses[0]:.3f} -> {losses[-1]:.4f}")
    return losses[-1]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    parser.add_argument("--save", metavar="FOLDER", help="keep every stage there")
    options = parser.parse_args(arguments)
    show_stages(options.device, options.save)
    return train_through_kernel(options.device)


if __name__ == "__main__":
    main()
