"""`steptime try` on real processes: its verdicts, and that it changes nothing of the user's."""

import json
import signal
import sys

import psutil
import pytest

from tests.support import contents, eventually, finish, launch, python, script

pytestmark = pytest.mark.jobs

JOB = """
import os, sys, time, torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), float(os.environ.get("RATE", 0.001)))
loader = DataLoader(torch.randn(160, 4), 4, shuffle=True)
pause = 0.01 if "--fast" in sys.argv else 0.03
{setup}
for epoch in range(1000):
    for batch in loader:
        (model(batch) + 5).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(pause)
        {each}
"""


def write_job(folder, setup="", each=""):
    return script(folder, JOB.format(setup=setup, each=each), "train.py")


def try_(folder, *options, status=0, budget=100, env=None):
    command = "-m", "otel_steptime", "try", "--budget", budget, "--format", "json", *options
    out, err = python(*command, "train.py", cwd=folder, status=status, env=env)
    return json.loads(out) if status == 0 else None, err


def against(folder, flag):
    result, _ = try_(folder, "--vs", f"{sys.executable} train.py {flag}")
    (experiment,) = result["experiments"]
    return result, experiment


def test_a_faster_command_is_found_and_no_file_changes(tmp_path):
    (tmp_path / "last.pt").write_text("the real run's")
    (tmp_path / "log.txt").write_text("earlier lines")
    saves = 'torch.save([1], "last.pt"), torch.save([1], f"out/{epoch}.pt"), print(1, file=log)'
    write_job(tmp_path, 'os.makedirs("out", exist_ok=True); log = open("log.txt", "a")', saves)
    before = contents(tmp_path)
    result, experiment = against(tmp_path, "--fast")
    assert set(result) == {"schema", "baseline", "experiments", "best"}
    assert set(result["baseline"]) == {"step_s", "throughput"}
    keys = "name verdict speedup speedup_low speedup_high results reason edit file line"
    assert list(experiment) == keys.split()
    assert (experiment["verdict"], experiment["results"]) == ("faster", "identical")
    assert result["best"]["names"] == ["vs"]
    assert contents(tmp_path) == before


STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(640.0).view(-1, 4) / 640)
loader = DataLoader(Stream(), 4, num_workers=2 if "--fast" in sys.argv else 0)
optimizer.param_groups[0]["lr"] = 0
"""
STALE = """
class Items(TensorDataset):
    epoch = 0
data = Items(torch.randn(160, 4))
workers = dict(num_workers=1, persistent_workers="--fast" in sys.argv)
loader = DataLoader(data, 4, collate_fn=lambda x: torch.stack([y[0] for y in x]), **workers)
"""
OWN_GENERATOR = """
class Noisy(TensorDataset):
    generator = torch.Generator()
    def __getitem__(self, at):
        return self.tensors[0][at] + torch.randn(4, generator=self.generator) / 1000
workers = 1 if "--fast" in sys.argv else 0
loader = DataLoader(Noisy(torch.randn(160, 4) / 10), 4, shuffle=True, num_workers=workers)
"""


@pytest.mark.parametrize(
    ("setup", "each", "reason"),
    [
        ('optimizer.param_groups[0]["lr"] *= 100 if "--fast" in sys.argv else 1', "", "losses"),
        (STREAM, "", "repeats"),
        (STALE, "data.epoch = epoch + 1", "miss a change"),
        (OWN_GENERATOR, "", "no longer varies"),
    ],
    ids=["other losses", "a repeated stream", "stale workers", "a generator that workers copy"],
)
def test_a_change_of_the_results_is_never_called_faster(tmp_path, setup, each, reason):
    write_job(tmp_path, setup, each)
    result, experiment = against(tmp_path, "--fast")
    assert (experiment["verdict"], result["best"]) == ("changes_results", None)
    assert reason in experiment["reason"]


def test_a_crash_fails_that_experiment_alone(tmp_path):
    write_job(tmp_path, each='assert not optimizer.defaults["fused"], "no fusing"')
    result, _ = try_(tmp_path, "--only", "fused_optimizer,pin_memory")
    fused, pinned = sorted(result["experiments"], key=lambda each: each["name"])
    assert (fused["verdict"], pinned["verdict"]) == ("failed", "not_applicable")
    assert "no fusing" in fused["reason"]
    assert (fused["edit"], fused["line"]) == ("AdamW(..., fused=True)", 5)


@pytest.mark.parametrize(
    "damage",
    [
        'import shutil; shutil.rmtree("old")',
        'os.system("rm -r old")',
        'os.rename("old", "x")',
        'torch.from_file("old/best.pt", shared=True, size=2).zero_()',
    ],
)
def test_it_stops_before_a_file_is_lost(tmp_path, damage):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/best.pt").write_text("precious")
    write_job(tmp_path, damage)
    before = contents(tmp_path)
    _, err = try_(tmp_path, status=2)
    assert "was about to" in err.splitlines()[-1] and contents(tmp_path) == before


NATIVE_WRITERS = """
import numpy, safetensors.numpy, safetensors.torch, sqlite3, tokenizers, torchvision
with torch.profiler.profile() as profile:
    model(torch.ones(4))
profile.export_chrome_trace("0")
safetensors.numpy.save_file({"x": numpy.ones(1)}, "1")
safetensors.torch.save_file(model.state_dict(), "2")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("3")
torchvision.io.write_png(torch.zeros(3, 8, 8, dtype=torch.uint8), "4")
torch.save(model.state_dict(), "5")
database = sqlite3.connect("new.db")
database.executescript("pragma journal_mode=wal; create table losses (loss)")
"""


def test_files_that_native_code_writes_are_protected(tmp_path):
    for library in ("safetensors", "tokenizers", "torchvision"):
        pytest.importorskip(library)
    for name in "012345":
        (tmp_path / name).write_text("precious")
    write_job(tmp_path, NATIVE_WRITERS)
    before = contents(tmp_path)
    try_(tmp_path, "--only", "pin_memory")
    assert contents(tmp_path) == before


def test_checkpoints_in_the_cache_folder_are_protected_too(tmp_path):
    (tmp_path / "cache/job").mkdir(parents=True)
    (tmp_path / "cache/job/last.pt").write_text("precious")
    write_job(tmp_path, 'torch.save(1, "cache/job/last.pt"), torch.save(1, "cache/job/new.pt")')
    before = contents(tmp_path)
    try_(tmp_path, "--only", "pin_memory", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert contents(tmp_path) == before


def test_it_says_why_if_no_experiment_applies(tmp_path):
    write_job(tmp_path)
    result, _ = try_(tmp_path, "--only", "channels_last")
    (experiment,) = result["experiments"]
    assert (experiment["verdict"], result["best"]) == ("not_applicable", None)
    assert "no 2-D convolutions" in experiment["reason"]


def test_ctrl_c_gives_the_results_so_far_and_leaves_no_process(tmp_path):
    write_job(tmp_path, "loader = DataLoader(torch.randn(160, 4), 4, num_workers=1)")
    # A test run in the background ignores SIGINT, and its children would too.
    as_in_a_terminal = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    command = "-m", "otel_steptime", "try", "--format=json", "train.py"
    process = launch(*command, cwd=tmp_path, **as_in_a_terminal)
    next(line for line in process.stderr if "trial 1" in line and "baseline" not in line)
    children = eventually(lambda: (x := psutil.Process(process.pid).children(True))[1:] and x)
    process.send_signal(signal.SIGINT)
    result = json.loads(finish(process, status=2)[0])
    assert result["baseline"]["step_s"] > 0.03 and result["best"] is None
    assert [x for x in children if x.is_running() and x.status() != psutil.STATUS_ZOMBIE] == []


def test_a_command_with_no_steps_has_no_result(tmp_path):
    script(tmp_path, "import torch", "train.py")
    assert "enough training steps" in try_(tmp_path, status=2)[1]
