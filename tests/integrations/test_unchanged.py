"""PyTorch does the same under the instrumentation as without it."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import otel_steptime as st


class Casts(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x).to(torch.float32).relu()


class Subclass(torch.Tensor):
    pass


def graphs(function, argument):
    torch._dynamo.reset()
    counter = CompileCounter()
    torch.compile(function, backend=counter, fullgraph=True)(argument)
    return counter.frame_count, counter.op_count


def moving_a_lazy_module():
    return nn.LazyBatchNorm1d().to("meta").weight.device


def what_a_subclass_is_told():
    told = []

    class Listens(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            told.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    torch.ones(2).as_subclass(Listens).to(torch.float64)
    return told


def compiling_under_a_default_device():
    with torch.device("cpu"):
        return graphs(Casts(), torch.ones(2))


def compiling_for_a_subclass():
    if torch.__version__ < "2.7":
        pytest.skip("this compiler does not trace subclasses")
    return graphs(lambda x: x.to(torch.float64) * 2, torch.ones(2).as_subclass(Subclass))


def a_strict_export():
    return str(torch.export.export(Casts(), (torch.ones(2),), strict=True).graph)


def a_symbolic_trace():
    return str(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))).graph)


def a_fused_encoder_layer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(torch.ones(1, 3, 4))
    return any("encoder_layer_fwd" in event.name for event in profile.events())


def the_class_of_an_iterator():
    return isinstance(iter(DataLoader([1])), torch.utils.data.dataloader._BaseDataLoaderIter)


def setting_an_iterators_attribute():
    iterator = iter(DataLoader(range(8), 2))
    iterator._sampler_iter = iter([[6, 7]])
    return next(iterator).tolist()


def compiling_a_cast_inside_and_outside_a_module():
    torch._dynamo.reset()
    counter = CompileCounter()
    function = torch.compile(lambda x: x.to(torch.float64) + 1, backend=counter)
    for call in (function, type("Around", (nn.Module,), {"forward": staticmethod(function)})()):
        call(torch.ones(2))
    return counter.frame_count


@pytest.mark.parametrize(
    "case",
    [
        moving_a_lazy_module,
        what_a_subclass_is_told,
        compiling_under_a_default_device,
        compiling_for_a_subclass,
        a_strict_export,
        a_symbolic_trace,
        a_fused_encoder_layer,
        the_class_of_an_iterator,
        setting_an_iterators_attribute,
        compiling_a_cast_inside_and_outside_a_module,
    ],
)
def test_the_result_is_the_same(run, case):
    expected = case()
    with st.instrument():
        assert case() == expected
