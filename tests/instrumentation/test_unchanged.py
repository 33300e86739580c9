"""PyTorch does the same under the instrumentation as without it."""

import copy
import gc
import inspect
import io
import pickle
import warnings
import weakref
from collections import abc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dill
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
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    compiled(argument), compiled(argument)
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
    if torch.__version__ < "2.8":
        pytest.skip("this compiler does not trace subclasses")
    return graphs(lambda x: x.to(torch.float64) * 2, torch.ones(2).as_subclass(Subclass))


def a_strict_export():
    return str(torch.export.export(Casts(), (torch.ones(2),), strict=True).graph)


def a_symbolic_trace():
    return str(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))).graph)


def a_symbolic_trace_of_copies():
    class Moves(nn.Module):
        def forward(self, x):
            return x + torch.ones(2).to(x.device) + torch.ones(2).to(x.dtype)

    traced = torch.fx.symbolic_trace(Moves())
    return [node.name for node in traced.graph.nodes], traced(torch.ones(2)).tolist()


def a_jit_trace():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [(nn.Linear(2, 2), torch.ones(4, 2)), (nn.GRU(2, 2), torch.ones(3, 4, 2))]
        graphs = [torch.jit._trace.trace(*each).graph for each in models]  # as `add_graph` does
    return [[node.kind() for node in each.nodes()] for each in graphs], len(caught)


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


def a_closure_with_arguments_and_attributes():
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            closure.calls += 1
            kept = copy.deepcopy(closure)
            return closure(2, power=3), closure.__name__, str(inspect.signature(closure)), kept(1)

    def loss(base, power=1):
        return base**power

    loss.calls = 0
    return Sharp(Casts().parameters()).step(loss), loss.calls


def an_optimizer_that_takes_a_model_first():
    class Given(torch.optim.SGD):
        def step(self, model, batch):
            model(batch).sum().backward()
            return type(model), len(list(model.parameters()))

    model = Casts()
    return Given(model.parameters()).step(model, torch.ones(2))


def pickling_what_we_wrap():
    scaler = torch.amp.GradScaler("cpu")
    functions = torch.save, torch.serialization.save, torch.autograd.backward, torch.export.export
    assert all(pickle.loads(pickle.dumps(each)) is each for each in functions)
    methods = torch.ones(2).to, torch.ones(2).cuda, scaler.step, DataLoader([1]).__iter__
    return [pickle.loads(pickle.dumps(each)).__name__ for each in methods]


def the_names_and_signatures_of_what_we_wrap():
    functions = torch.save, torch.autograd.backward, torch.export.export, DataLoader.__iter__
    functions += (torch.amp.GradScaler.step,)
    return [(f.__name__, f.__qualname__, f.__doc__, inspect.signature(f)) for f in functions]


def copying_an_iterator():
    with pytest.raises(NotImplementedError) as refusal:
        copy.deepcopy(iterator := iter(DataLoader([1])))
    return refusal.value.args, repr(iterator).split()[0]


def the_protocols_of_an_iterator_and_a_closure():
    class Streams(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    def protocols(thing):
        kinds = abc.Sized, abc.Iterator, abc.Callable, abc.Container, abc.Hashable
        return [isinstance(thing, k) for k in kinds], bool(thing), hasattr(thing, "__len__")

    class Asks(torch.optim.SGD):
        def step(self, closure):
            return protocols(closure), closure == closure, {closure: 1}[closure]

    iterators = [iter(kind([1, 2])) for kind in (DataLoader, Streams)]
    return [*map(protocols, iterators), Asks(Casts().parameters()).step(lambda: 1)]


def pickling_the_scripts_own_classes_by_value():
    class Own(DataLoader):
        def __iter__(self):
            return iter([7])

    class WithoutUs(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("otel_steptime")
            return super().find_class(module, name)

    return list(WithoutUs(io.BytesIO(cloudpickle.dumps(Own([1])))).load())


def saving_the_scripts_own_loader_with_dill():
    script = {"__name__": "__main__", "DataLoader": DataLoader}
    exec("class Own(DataLoader):\n def __iter__(self): return iter([7])", script)
    return list(dill.loads(dill.dumps(script["Own"]([1]))))


def pickling_the_scripts_own_optimizer_by_value():
    class Own(torch.optim.Optimizer):
        def step(self):
            return 7

    (optimizer := Own(Casts().parameters(), {})).step()
    saved = cloudpickle.dumps(optimizer)
    return b"otel_steptime" in saved, pickle.loads(saved).step()


class Mixes(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (batch * 2 for batch in DataLoader(range(4), 2))


def a_loader_inside_a_worker():
    loader = DataLoader(Mixes(), None, num_workers=1, persistent_workers=True)
    return [batch.tolist() for _ in range(2) for batch in loader]


def dropping_what_was_trained():
    def trial():
        model, loader = nn.Linear(2, 2), DataLoader(torch.ones(4, 2))
        optimizer = torch.optim.SGD(model.parameters())
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        return list(
            map(weakref.ref, (model, model.weight, loader, loader.dataset, batch, optimizer))
        )

    trial_before, held = trial(), trial()
    gc.collect()
    return [each() for each in trial_before + held]


def a_sampler_that_shuffles_to_count():
    class Buckets(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(6).tolist())

        def __len__(self):
            return len(torch.randperm(6))

    torch.manual_seed(0)
    return [batch.tolist() for batch in DataLoader(range(6), 2, sampler=Buckets())]


def unusual_loaders():
    class Rewinds:
        def __iter__(self):
            self.left = [1, 2]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    class Own(DataLoader):
        __hash__ = None

        def __iter__(self):
            self.worker_init_fn = print
            return Rewinds()

    iterator = iter(loader := Own([1]))
    return list(iterator), list(iterator), loader.worker_init_fn


def swapping_a_weight():
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(2, 2)))
    return model.weight.tolist()


class Saves(nn.Linear):
    def forward(self, x):
        file = io.BytesIO()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.save, self, file).result()
        twin = copy.deepcopy(self)
        return file.getvalue(), twin._forward_hooks, twin._forward_hooks_always_called


def saving_a_model_in_its_forward_pass():
    torch.manual_seed(0)
    return Saves(2, 2)(None)


@pytest.mark.parametrize(
    "case",
    [
        moving_a_lazy_module,
        what_a_subclass_is_told,
        compiling_under_a_default_device,
        compiling_for_a_subclass,
        a_strict_export,
        a_symbolic_trace,
        a_symbolic_trace_of_copies,
        a_jit_trace,
        a_fused_encoder_layer,
        the_class_of_an_iterator,
        setting_an_iterators_attribute,
        compiling_a_cast_inside_and_outside_a_module,
        a_closure_with_arguments_and_attributes,
        an_optimizer_that_takes_a_model_first,
        pickling_what_we_wrap,
        the_names_and_signatures_of_what_we_wrap,
        copying_an_iterator,
        saving_a_model_in_its_forward_pass,
        the_protocols_of_an_iterator_and_a_closure,
        pickling_the_scripts_own_classes_by_value,
        saving_the_scripts_own_loader_with_dill,
        pickling_the_scripts_own_optimizer_by_value,
        a_loader_inside_a_worker,
        dropping_what_was_trained,
        swapping_a_weight,
        a_sampler_that_shuffles_to_count,
        unusual_loaders,
    ],
)
def test_the_result_is_the_same(run, case):
    expected = case()
    with st.instrument():
        assert case() == expected


def test_it_adds_no_warning_filter(run):
    with st.instrument():  # the first time, PyTorch's compiler adds filters of its own
        pass
    before = list(warnings.filters)
    with st.instrument():
        assert warnings.filters == before
    assert warnings.filters == before


@pytest.mark.parametrize("wrap", [st.steps, st.fetches])
def test_a_wrapped_loader_has_a_length_or_takes_next_only_if_the_loader_does(run, wrap):
    listed, streamed = wrap([1, 2]), wrap(iter([1, 2]))
    assert len(listed) == 2 and not isinstance(listed, abc.Iterator)
    assert not hasattr(streamed, "__len__")
    assert [next(streamed), next(streamed), next(streamed, None)] == [1, 2, None]


def test_a_decorated_function_survives_cloudpickle(run):
    assert pickle.loads(cloudpickle.dumps(st.section("a")(lambda x: x + 1)))(1) == 2


def test_our_own_objects_can_be_pickled(run):
    things = st.compile_backend("eager"), st.fastest(abs, round), st.steps([1, 2]), st.MultiTimer()
    backend, fastest, steps, _ = pickle.loads(pickle.dumps(things))
    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2
    assert (fastest(-1), list(steps)) == (1, [1, 2])
