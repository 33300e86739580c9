"""How our code comes to run before and after a call of the job's."""

import importlib
import sys
import traceback

import pytest
import torch

from otel_steptime._util.patches import Patches, around


@pytest.fixture
def events():
    return []


@pytest.fixture
def divide(events):
    def before(*args, **kwargs):
        events.append((args, kwargs))
        return lambda result, error: events.append((result, error))

    return around(lambda a, b: a / b, before)


def test_it_sees_the_arguments_and_the_result(divide, events):
    assert divide(6, b=3) == 2
    assert events == [((6,), {"b": 3}), (2, None)]


def test_it_sees_an_exception_and_leaves_no_frame_in_the_traceback(divide, events):
    with pytest.raises(ZeroDivisionError) as caught:
        divide(1, 0)
    assert events[1:] == [(None, caught.value)]
    if sys.version_info >= (3, 11):  # before that, `raise` puts the frame back
        assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


def test_clean_up_that_is_interrupted_runs_again(events):
    def after(result, error):
        events.append(type(error))
        if error is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        around(dict, lambda: after)()
    assert events == [type(None), KeyboardInterrupt]


def test_torch_compile_traces_only_the_original(divide, events):
    compiled = torch.compile(lambda x: divide(x, 2), backend="eager", fullgraph=True)
    assert compiled(torch.tensor(6.0)) == 3 and events == []


def test_every_patch_that_waits_for_a_module_is_applied(tmp_path, monkeypatch, events):
    (tmp_path / "imported_late.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    patches = Patches()
    patches.when_imported("imported_late", lambda module: events.append("first"))
    patches.when_imported("imported_late", lambda module: events.append("second"))
    importlib.import_module("imported_late")
    patches.undo()
    del sys.modules["imported_late"]
    assert events == ["first", "second"]
