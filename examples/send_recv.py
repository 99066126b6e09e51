"""Pass tensors between processes.

python -m jflow.distributed.launch --nproc_per_node 2 examples/send_recv.py
"""

import jflow as flow

rank, size = flow.env.get_rank(), flow.env.get_world_size()
device = flow.device("cuda" if flow.cuda.is_available() else "cpu")

# Shape, dtype and the kind of device travel with the elements.
if rank == 0:
    flow.comm.send(flow.tensor([1, 2], device=device), size - 1)
if rank == size - 1:
    y = flow.comm.recv(0)
    print(f"rank {rank} got {y.tolist()}, {y.dtype}, on {y.device}")

# A send does not wait, so every rank of a ring can send first.
token, total = flow.tensor([rank], device=device), 0
for _ in range(size):
    flow.comm.send(token, (rank + 1) % size)
    flow.comm.recv((rank - 1) % size, out=token)
    total += token.item()

flow.comm.all_reduce(token)
print(f"rank {rank}: the ring gives {total}, and all_reduce {token.item()}")
