"""This process's place among the ranks, and the key-value store through which they meet.

Under torchrun that is the agent's store, which is there before the process group and after it.
Otherwise rank 0 opens a store of its own, and names it in the process group's. Holding on to the
group's store instead would keep its stale keys alive for the job's next `init_process_group`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from otel_steptime.diagnostics import guard, signals_blocked
from otel_steptime.process import process
from otel_steptime.ranks import launch
from otel_steptime.settings import variable
from otel_steptime.sinks import folder, ids
from otel_steptime.stats.totals import Identity
from otel_steptime.torch_state import process_group_store

_STORE_TIMEOUT = timedelta(seconds=3)
_POLL_S = 0.02


class Group:
    def __init__(self, service: str, run_id: str | None, *, alone: bool) -> None:
        self._ordinal = next(process.run_ordinals)
        place = launch.Launch() if alone else launch.detect()
        if run_id and launch.attempt():
            run_id += f".{launch.attempt()}"
        if place.world_size > 1:
            run_id = run_id or launch.run_id(self._ordinal)
        self._id_is_shared = run_id is not None
        run_id = run_id or ids.new_run_id()
        self.identity = Identity(service, run_id, socket.gethostname(), **vars(place))
        self.searching = not alone
        self._store: Any = None
        self._prefix = f"steptime/{launch.attempt()}/{self._ordinal}/"
        if place.world_size > 1 and variable("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self.searching = False
            with guard("reaching torchrun's store"):
                self._join_agent()
        self.search()

    @property
    def id_is_final(self) -> bool:
        """False while this may be a rank that has yet to hear the run's id from rank 0."""
        if not self.searching or self._id_is_shared:
            return True
        multiprocessing = sys.modules.get("multiprocessing")
        spawned = multiprocessing is not None and multiprocessing.parent_process() is not None
        return not (spawned or self.identity.rank or variable("LOCAL_RANK") not in (None, "0"))

    def _join_agent(self) -> None:
        store = _tcp_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        me = f"{self.identity.host}:{os.getpid()}"
        if store.compare_set(f"{self._prefix}owner/{self.identity.rank}", "", me).decode() != me:
            # A rank's subprocess, which has only inherited the variables.
            self.identity = Identity(self.identity.service, ids.new_run_id(), self.identity.host)
            return
        agreed = store.compare_set(self._prefix + "id", "", self.identity.run_id).decode()
        self._joined(store, agreed)

    def search(self) -> bool:
        """Join the ranks if the job's process group is up, and say whether it is. Never waits."""
        theirs = process_group_store() if self.searching else None
        if theirs is not None:
            self._join(theirs)
        return theirs is not None

    def _join(self, theirs: Any) -> None:
        self.searching = False
        with guard("meeting the other ranks"):
            distributed = sys.modules["torch.distributed"]
            self.identity = dataclasses.replace(
                self.identity,
                rank=distributed.get_rank(),
                world_size=distributed.get_world_size(),
                local_rank=launch.number("LOCAL_RANK") or self.identity.local_rank,
            )
            if self.identity.world_size == 1:
                return
            if self.identity.rank == 0:
                self._host(theirs)
            elif theirs.check([self._prefix + "host"]):
                self._visit(json.loads(theirs.get(self._prefix + "host")))
            else:
                self.searching = True  # rank 0 is later, or is not timed

    def _host(self, theirs: Any) -> None:
        name = self.identity.host
        address = variable("MASTER_ADDR") or name
        store = _tcp_store("127.0.0.1", 0, is_master=True)
        self._joined(store, self.identity.run_id)
        card = {"id": self.identity.run_id, "name": name, "address": address, "port": store.port}
        theirs.set(self._prefix + "host", json.dumps(card))

    def _visit(self, card: dict[str, Any]) -> None:
        address = "127.0.0.1" if card["name"] == self.identity.host else card["address"]
        self.identity = dataclasses.replace(self.identity, run_id=str(card["id"]))
        self._joined(_tcp_store(str(address), int(card["port"])), self.identity.run_id)

    def _joined(self, store: Any, run_id: str | None) -> None:
        store.add(self._prefix + "joined", 1)
        self.identity = dataclasses.replace(self.identity, run_id=run_id)
        self._store = store

    def post(self, totals: str, *, last: bool) -> None:
        if self._store is not None:
            try:
                self._store.set(f"{self._prefix}totals/{self.identity.rank}", totals)
                self._store.add(self._prefix + "posted", int(last))
            except RuntimeError:  # rank 0 has gone, and its report names us as missing
                self._store = None

    def collect(self, deadline: Callable[[], float], shared: Path | None) -> Iterator[bytes]:
        """On rank 0: the other ranks' totals, from the store or else from the run folder."""
        others = range(1, self.identity.world_size)
        if self._store is not None:
            with guard("collecting the ranks' totals"):
                # Only for ranks that are timed: many jobs call setup on rank 0 alone.
                while self._count("posted") < self._count("joined") - 1 and _wait(deadline):
                    pass
        elif shared is not None and self._id_is_shared:
            for rank in others:
                while not folder.done_file(shared, rank).exists() and _wait(deadline):
                    pass
        for rank in others:
            key = f"{self._prefix}totals/{rank}"
            with guard("collecting the ranks' totals"):
                store, self._store = self._store, None  # a store that fails is not asked again
                posted = store.get(key) if store is not None and store.check([key]) else None
                self._store = store
                if posted is not None:
                    yield posted
                elif shared is not None and folder.done_file(shared, rank).exists():
                    yield folder.totals_file(shared, rank).read_bytes()

    def _count(self, name: str) -> int:
        return int(self._store.add(self._prefix + name, 0))


def _wait(deadline: Callable[[], float]) -> bool:
    time.sleep(_POLL_S if time.monotonic() < deadline() else 0)
    return time.monotonic() < deadline()


def _tcp_store(host: str, port: int, *, is_master: bool = False) -> Any:
    distributed = importlib.import_module("torch.distributed")
    with signals_blocked() if is_master else contextlib.nullcontext():  # a server has a thread
        return distributed.TCPStore(
            host, port, is_master=is_master, timeout=_STORE_TIMEOUT, wait_for_workers=False
        )
