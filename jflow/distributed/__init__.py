"""PyTorch's names for communication between ranks, and the launcher."""

# ruff: noqa: F401
# isort: skip_file
from jflow.distributed.job import (
    Backend, destroy_process_group, get_backend, get_global_rank, get_group_rank, get_local_rank,
    get_process_group_ranks, get_rank, get_world_size, group, init_process_group, is_available,
    is_gloo_available, is_initialized, is_nccl_available, new_group, set_timeout,
)  # fmt: skip
from jflow.distributed.objects import (
    all_gather_object, broadcast_object_list, gather_object, recv_object_list, scatter_object_list,
    send_object_list,
)  # fmt: skip
from jflow.distributed.tensors import (
    P2POp, Work, all_gather, all_gather_into_tensor, all_reduce, all_to_all, all_to_all_single, barrier,
    batch_isend_irecv, broadcast, gather, irecv, isend, recv, reduce, reduce_scatter, reduce_scatter_tensor,
    scatter, send,
)  # fmt: skip
from jflow.parallel.collectives import ReduceOp
from jflow.parallel.groups import ProcessGroup
