"""A torch.compile backend that records each graph on its way to the real one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from otel_steptime import attributes, torch_state
from otel_steptime.record.section import Section


def compile_backend(backend: str | Callable[..., Any] = "inductor") -> Callable[..., Any]:
    """For `torch.compile(model, backend=...)`: `backend`, with a "compile" section a graph."""
    import torch

    names = torch.compiler.list_backends(exclude_tags=())
    if not callable(backend) and backend not in names:
        raise ValueError(f"backend must be a callable or one of {names}, got {backend!r}")

    def logged_backend(graph: Any, example_inputs: list[Any], **options: Any) -> Any:
        operators = sum(node.op.startswith("call_") for node in graph.graph.nodes)
        section = Section("compile", "compile", {attributes.OPERATORS: operators}).__enter__()
        try:
            compiled = torch_state.compile_with(backend, graph, example_inputs, options)
        except BaseException as error:
            section.finish(error)
            raise
        section.noted().always_export = True
        section.finish()
        return compiled

    return logged_backend
