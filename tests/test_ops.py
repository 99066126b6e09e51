"""Every op against PyTorch, on the samples of its op_db. Set JFLOW_TEST_ALL_SAMPLES=1 to run all of them."""

import math
from pathlib import Path

import pytest
import torch

import jflow as flow
from jflow.engine import sites
from jflow.ops.declare import OPS
from tests.op_table import transforms
from tests.op_table.checks import Trial, as_given, check, with_special_values, with_ties
from tests.op_table.exchange import TOLERANCES, assert_matches, flow_dtype, map_tensors, tensors_in, to_flow
from tests.op_table.row import EXHAUSTIVE
from tests.op_table.table import ELSEWHERE, ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [*INTEGERS, *TOLERANCES]
# One dtype for each way that a kernel can branch. The host path, which compiles nothing, tries them all.
COMPILED_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


@pytest.fixture(autouse=True)
def _whole_programs_at_full_precision(monkeypatch):
    # One line here runs every row, which the engine would take for a loop that never repeats.
    monkeypatch.setattr(sites, "CREDIT", math.inf)
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)


def rows(keep=lambda row: True):
    return pytest.mark.parametrize(
        "row", [row for row in ROWS if keep(row)], ids=lambda row: row.label or row.name
    )


def check_varied(row, trials, device):
    # Other values in the same shapes run the same program again, at no cost in compiling.
    for vary in [as_given, with_ties] + [with_special_values] * row.special:
        check(row, trials, device, vary)


@rows()
def test_compiled_values_and_gradients(row):
    main = row.samples(row.main_dtype, 5)
    trials = [Trial(sample, row.order if at == 0 else min(row.order, 1)) for at, sample in enumerate(main)]
    for dtype in COMPILED_DTYPES:
        if dtype != row.main_dtype:
            trials += [Trial(sample, min(row.order, dtype.is_complex)) for sample in row.samples(dtype, 1)]
    assert trials
    check_varied(row, trials, "cuda")


@rows(lambda row: row.host or all(OPS[name].host != "never" for name in row.kernels))
def test_host_values_need_no_program(row):
    before = flow.runtime.report().runs
    trials = [Trial(s) for dtype in DTYPES for s in row.samples(dtype, 30 if dtype == row.main_dtype else 2)]
    check_varied(row, trials, "cpu")
    assert flow.runtime.report().runs == before


@pytest.mark.filterwarnings("error:.*dtype")
@rows(lambda row: row.kernels and row.name != "contiguous")  # whose samples already are
def test_kernels_and_their_gradients_lower_with_x64_off(row):
    calls, missing = set(), set(row.kernels)
    for sample in (each for dtype in (row.main_dtype, *COMPILED_DTYPES) for each in row.samples(dtype, 30)):
        found = transforms.calls_of(transforms.record, row, sample)
        if EXHAUSTIVE or missing & {call.name for call in found}:
            calls |= found
            missing -= {call.name for call in found}
        if not (missing or EXHAUSTIVE):
            break
    assert not missing
    transforms.lower_in_32_bits(calls)


@pytest.mark.filterwarnings("error:.*dtype")
def test_random_kernels_lower_with_x64_off():
    def draws():
        x, on_gpu = flow.rand(2, 3, device="cuda"), {"device": "cuda"}
        plain = flow.randn(2, **on_gpu), flow.randint(5, (2,), **on_gpu), flow.randperm(3, **on_gpu)
        picks = x.multinomial(2), x.multinomial(2, replacement=True), x.bernoulli()
        return plain, picks, x.clone().exponential_(), flow.nn.functional.dropout(x)

    calls = transforms.calls_of(draws)
    assert {call.name for call in calls} >= {name for name in OPS if name.startswith("draw_")}
    transforms.lower_in_32_bits(calls)


DIFFERENTIABLE = [row for row in ROWS if row.order and row.supports(torch.float32)]
# These transforms know no particular op, so an ordinary run takes a spread of the rows.
SPREAD = {id(row) for row in DIFFERENTIABLE[:: 1 if EXHAUSTIVE else 12]}


@pytest.mark.parametrize("check", [transforms.check_vmap_of_jvp, transforms.check_jax_derivatives])
@rows(lambda row: id(row) in SPREAD)
def test_transforms(row, check):
    for case in transforms.cases(row):
        check(case)


def forms(row):
    """The other ways to make the row's call that PyTorch has, as `(library, *args, **kwargs)`."""

    def method(name):
        return lambda library, self, *args, **kwargs: getattr(self, name)(*args, **kwargs)

    def in_place(library, self, *args, **kwargs):
        assert getattr(self, f"{row.name.partition('.')[0]}_")(*args, **kwargs) is self
        return self

    def out(library, *args, **kwargs):
        result = row.function(library, *args, **kwargs)
        targets = tuple(library.empty(0, dtype=each.dtype) for each in tensors_in(result))
        several = isinstance(result, tuple)
        returned = row.function(library, *args, **kwargs, out=targets if several else targets[0])
        assert all(first is second for first, second in zip(tensors_in(returned), targets))
        return targets

    names = [row.path, *(alias.name for alias in row.info.aliases if "." not in alias.name)]
    found = {f"Tensor.{name}": method(name) for name in names if hasattr(torch.Tensor, name)}
    for name in names[1:]:
        found[name] = lambda library, *args, name=name, **kwargs: getattr(library, name)(*args, **kwargs)
    if hasattr(torch.Tensor, f"{row.path}_"):
        found["in place"] = in_place
    if row.info.supports_out:
        found["out="] = out
    return found


@rows(lambda row: row.info and row.kernels and not row.call and "." not in row.path)
def test_methods_aliases_in_place_and_out(row):
    for name, form in forms(row).items():
        for sample in row.samples(row.main_dtype, 4):
            try:
                expected = form(torch, *map_tensors(torch.clone, sample.args), **sample.kwargs)
            except (RuntimeError, TypeError, AttributeError):
                continue  # such as a result in place that is larger than its target
            args, kwargs = to_flow(sample, "cpu")
            try:
                assert_matches(form(flow, *args, **kwargs), expected, row.slack * TOLERANCES[torch.float32])
            except Exception as error:
                error.add_note(name)
                raise


def test_every_op_has_a_row():
    assert {name for row in [*ROWS, *ELSEWHERE] for name in row.kernels} == set(OPS)
    assert [row.path for row in ELSEWHERE if not (Path(__file__).parent / row.path).exists()] == []


@pytest.mark.parametrize("name", ["add", "div", "where"])
def test_promotion_follows_pytorch(name):
    operands = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(), (1,)]]
    for first in operands:
        for second in [*operands, True, 1, 1.0, 1j]:
            expected = torch.result_type(first, second)
            if expected == torch.complex32:  # jflow has no such dtype
                expected = torch.complex64
            if name == "div" and expected in INTEGERS:
                expected = torch.float32
            condition = [torch.tensor(True)] if name == "where" else []
            result = getattr(flow, name)(*to_flow([*condition, first, second], "cpu"))
            assert result.dtype == flow_dtype(expected), (first, second)
