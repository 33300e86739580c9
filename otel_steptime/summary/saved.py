"""A process's totals as JSON text, for the run folder and for the ranks' store."""

from __future__ import annotations

import dataclasses
import json

from otel_steptime.summary import codec
from otel_steptime.summary.totals import Totals

FORMAT = 1


def totals_to_json(totals: Totals) -> str:
    if totals.identity.rank:  # the job's history is rank 0's
        loops = [
            dataclasses.replace(
                loop,
                history=[],
                slowest=[dataclasses.replace(step, timeline=[]) for step in loop.slowest[:8]],
            )
            for loop in totals.loops
        ]
        totals = dataclasses.replace(totals, loops=loops)
    return json.dumps({"format": FORMAT, "totals": codec.dump(totals)}, separators=(",", ":"))


def totals_from_json(text: str | bytes) -> Totals:
    data = json.loads(text)
    return totals_from_data(data if isinstance(data, dict) else {})


def totals_from_data(data: dict[str, object]) -> Totals:
    if str(version := data.get("format")) != str(FORMAT):
        raise codec.MalformedError(f"its format is {version!r}, and this version reads {FORMAT}")
    return codec.load(Totals, data.get("totals"))
