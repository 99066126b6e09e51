"""The kernels that the op table has no rows for."""

import jflow as flow
from jflow.core import functions
from jflow.engine.capture import Capture
from jflow.ops import optimizers
from jflow.ops.declare import Op
from tests.op_table.transforms import lower_in_32_bits


def test_optimizer_clipping_and_scaler_kernels_lower_with_x64_off():
    tensors = [flow.ones(2, dtype=dtype, requires_grad=True) for dtype in (flow.float32, flow.float64)]
    for tensor in tensors:
        tensor.grad = flow.ones_like(tensor)
    makers = [
        lambda: flow.optim.SGD(tensors, 0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
        lambda: flow.optim.SGD(tensors, 0.1, momentum=0.9, nesterov=True),
        lambda: flow.optim.Adam(tensors, amsgrad=True),
        lambda: flow.optim.AdamW(tensors),
    ]

    def scaled():
        scaler = flow.amp.GradScaler("cpu")
        scaler.scale(flow.ones(()))
        scaler.step(flow.optim.SGD(tensors, 0.1))
        scaler.update()

    works = [
        *(make().step for make in makers),
        lambda: flow.nn.utils.clip_grad_norm_(tensors, 1.0),
        lambda: flow.nn.utils.clip_grad_norm_(tensors, 1.0, float("inf")),
        lambda: flow.nn.utils.clip_grad_value_(tensors, 1.0),
        lambda: functions.total_norm(tensors, 2.0),
        scaled,
    ]
    capture = Capture()  # a step would otherwise run, and leave no calls to see
    try:
        for work in works:
            work()
        calls = {node[1] for node in capture.log if node}
    finally:
        capture.release(at_once=False)
    kernels = {name for name, each in vars(optimizers).items() if isinstance(each, Op)}
    assert kernels <= {call.name for call in calls}
    lower_in_32_bits(list(calls))
