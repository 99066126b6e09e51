"""OneFlow's imperative API over JAX. Write an eager loop; it runs as cached XLA programs."""

# ruff: noqa: F401, F403
# isort: skip_file
from math import e, inf, nan, pi

from jflow.core.functions import *
from jflow.core.copying import *
from jflow.core.dlpack import *
from jflow.core.factories import *
from jflow.core.indexing import *
from jflow.core.random import *
from jflow.core.views import *
from jflow.core.overloads import *
from jflow.core.predicates import *
from jflow.core.dtypes import (
    bfloat16, bool, can_cast, cdouble, cfloat, complex64, complex128, double, dtype, finfo, float, float16,
    float32, float64, get_default_dtype, half, iinfo, int, int8, int16, int32, int64, long, promote_types,
    set_default_dtype, short, uint8,
)  # fmt: skip
from jflow.core.factories import typed_constructor as _typed
from jflow.core.layout import channels_last, contiguous_format, memory_format, preserve_format
from jflow.core.printing import set_printoptions
from jflow.core.tensor import Size, Tensor
from jflow.engine.devices import device
from jflow.engine.placements import placement
from jflow.engine.errors import OutOfMemoryError
from jflow.engine.schedule import synchronize
from jflow.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from jflow.amp import autocast, get_autocast_dtype, is_autocast_enabled
from jflow.backends import set_float32_matmul_precision
from jflow.compile import oneflow_compile
from jflow.custom import custom_op
from jflow.generated import codegen
from jflow.pure import functional
from jflow.func import vmap
from jflow import amp, autograd, backends, cuda, func, nn, optim, runtime, utils, vision
from jflow import comm, distributed, env, parallel, sbp

__version__ = "0.1.0"

BoolTensor, ByteTensor, CharTensor = _typed(bool), _typed(uint8), _typed(int8)
ShortTensor, IntTensor, LongTensor = _typed(int16), _typed(int32), _typed(int64)
HalfTensor, FloatTensor, DoubleTensor = _typed(float16), _typed(float32), _typed(float64)
