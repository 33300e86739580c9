"""Sections inside PyTorch's compilers and profiler, and the private names that we read."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import otel_steptime as st
from otel_steptime._util import torch_state
from tests.support import rows


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        # Older compilers cannot enter a context manager that was made outside.
        self.held = st.section("held") if torch.__version__ >= "2.14" else None

    @st.section("decorated")
    def forward(self, x):
        with st.section("bare"), self.held or st.section("held"):
            st.count()
            return self.linear(x).sin()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def test_sections_under_fullgraph_neither_break_nor_recompile_nor_count(start):
    start()
    block, x, counter = Block(), torch.ones(2), CompileCounter()
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for _run in range(2):
        start()
        for _ in st.steps(range(3)):
            result = compiled(x)
        assert set(rows()) == {"train", "train/data"}
        with st.step():
            assert torch.equal(result, block(x))
    assert counter.frame_count == 1


def test_a_wrapped_loader_can_be_used_inside_a_compiled_function(run):
    loader = st.steps([1, 2])

    def function(x):
        for item in loader:
            x = x + item
        return x + len(loader) + loader.index(2)

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == 6


def test_a_graph_break_in_a_section_leaves_both_halves_compiled(run):
    def function(x):
        with st.section("a"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    counter = CompileCounter()
    torch.compile(function, backend=counter)(torch.ones(2))
    assert counter.frame_count == 2


def test_decorated_functions_do_not_share_a_recompile_limit(run):
    counter = CompileCounter()
    for index in range(12):
        function = st.section("f")(eval(f"lambda x: x + {index}"))
        assert torch.compile(function, backend=counter, fullgraph=True)(torch.zeros(1)) == index
    assert counter.frame_count == 12


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from torch: make test-lowest")
def test_jit_tracing_sees_no_section_even_under_the_profiler(run):
    block, x = Block(), torch.ones(2)
    with st.step(), torch.profiler.profile():
        traced = torch.jit.trace(block, x)
        assert torch.equal(traced(x), block(x)) and "profiler" not in str(traced.graph)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_copying_and_saving_a_module_work(run, reentrant):
    block, x = Block(), torch.ones(2, requires_grad=True)
    with st.step():
        block(x).sum().backward()
        expected, x.grad = x.grad, None
        with st.section("backward"):
            checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, expected)
        assert torch.equal(block(x), copy.deepcopy(block)(x))
        torch.save(block, io.BytesIO())
    assert rows()["train/backward/decorated"]["count"] == 2
    assert not any(row["errors"] for row in rows().values())


def test_sections_show_in_the_profiler_only_while_it_records(run):
    assert not torch_state.profiling()
    with torch.profiler.profile() as profile:
        assert torch_state.profiling()
        with st.step(), st.section("forward"):
            torch.ones(2).sum()
    assert {"train", "forward"} <= {event.name for event in profile.events()}


def test_a_cuda_build_can_tell_which_devices_have_a_context():
    assert hasattr(torch._C, "_cuda_hasPrimaryContext") == torch.backends.cuda.is_built()


def test_our_forward_hook_acts_as_a_registered_one_and_leaves_no_trace():
    calls, module = [], torch.nn.Linear(2, 2)
    before = copy.deepcopy({name: value for name, value in vars(module).items() if "hook" in name})
    torch_state.set_forward_hook(module, lambda *_: calls.append("ours"))
    module(torch.ones(2))
    with pytest.raises(RuntimeError):
        module(torch.ones(3))
    torch_state.set_forward_hook(module, None)
    module(torch.ones(2))
    assert calls == ["ours", "ours"]
    assert {name: vars(module)[name] for name in before} == before
