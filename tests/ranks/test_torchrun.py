import json
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.support import finish, free_port, launch, python, rows
from tests.support.receivers import values

JOB = Path(__file__).with_name("job.py")
TORCHRUN = ("-m", "torch.distributed.run")
ONE_NODE = (*TORCHRUN, "--standalone", "--local-addr=127.0.0.1")


def stragglers(summary):
    return [(f["rank"], f["section"][-1]) for f in summary["findings"] if f["kind"] == "straggler"]


@pytest.mark.parametrize(
    ("ranks", "words", "expected"),
    [
        (2, ["slow-forward"], [(1, "forward")]),
        (4, ["slow-data"], [(1, "data")]),
        (2, ["fsdp", "slow-data"], [(1, "data")]),
        (2, [], []),
    ],
)
def test_rank_0_prints_one_report_that_names_the_straggler(tmp_path, http, ranks, words, expected):
    if "fsdp" in words and torch.__version__ < "2.13":
        pytest.skip("this FSDP needs a GPU")
    env = http.env | {"STEPTIME_RUN_DIR": str(tmp_path)}
    out, err = python(*ONE_NODE, f"--nproc-per-node={ranks}", JOB, *words, env=env)
    summary = json.loads(out)
    assert err.count("Sections") == 1 and stragglers(summary) == expected
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    train = summary["loops"]["train"]
    assert (train["steps"], len(summary["ranks"])) == (20, ranks)
    assert train["throughput"]["samples"]["mean"] == approx(
        32 * ranks / train["step_s"]["mean"], rel=0.02
    )
    assert rows(summary)["train/only rank 0"]["count"] == 1

    steps = [span for span in http.spans if span.name.startswith("train")]
    assert len({(s.trace_id, values(s.attributes)["steptime.step"]) for s in steps}) == 20
    assert len(steps) == 20 * ranks and summary["export"]["sent"] == len(http.spans)
    places = {
        (r["steptime.rank"], r["steptime.local_rank"], r["steptime.run_id"]) for r in http.resources
    }
    assert places == {(rank, rank, summary["run"]["id"]) for rank in range(ranks)}


def test_two_agents_as_two_nodes_with_no_shared_folder(tmp_path):
    common = (*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    nodes = [
        launch(
            *common,
            f"--node-rank={n}",
            JOB,
            "slow-forward",
            env={"STEPTIME_RUN_DIR": f"{tmp_path}/{n}"},
        )
        for n in range(2)
    ]
    (out, _), (_, err) = map(finish, nodes)
    assert stragglers(json.loads(out)) == [(1, "forward")] and "Sections" not in err
    assert "steptime:" not in err
    assert "straggler" in python("-m", "otel_steptime", "report", tmp_path / "0")[0]


def test_ranks_that_the_script_spawns_meet_through_its_process_group(tmp_path):
    out, err = python(
        JOB, "slow-forward", "spawn", free_port(), env={"STEPTIME_RUN_DIR": str(tmp_path)}
    )
    assert stragglers(json.loads(out)) == [(1, "forward")] and err.count("Sections") == 1
    assert len(list(tmp_path.glob("rank-*.done"))) == 2


def test_a_killed_rank_is_named_and_the_restart_gets_a_run_of_its_own(tmp_path):
    command = (*ONE_NODE, "--nproc-per-node=2", "--max-restarts=1", JOB, "kill")
    env = {"STEPTIME_RUN_DIR": str(tmp_path), "STEPTIME_EXIT_TIMEOUT": "12"}
    out, err = python(*command, env=env)
    first, second = json.loads((tmp_path / "summary.json").read_text()), json.loads(out)
    assert "No report from rank 1" in err and first["run"]["missing_ranks"] == [1]
    assert second["run"]["missing_ranks"] == [] and second["run"]["id"] != first["run"]["id"]
    assert (tmp_path / second["run"]["id"] / "summary.json").exists()


def test_a_rank_that_hangs_is_not_waited_for_but_the_folder_has_it_later(tmp_path):
    out, _ = python(
        *ONE_NODE, "--nproc-per-node=2", JOB, "hang", env={"STEPTIME_RUN_DIR": str(tmp_path)}
    )
    assert json.loads(out)["run"]["missing_ranks"] == [1]
    page = python("-m", "otel_steptime", "report", tmp_path, "--format=html")[0]
    assert "Ranks by section" in page and "No report" not in page
