import base64
import contextlib
import csv
import html
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from dwindle.cli import main
from dwindle.study.report import study as report
from dwindle.study.runs import workers as pools
from dwindle.study.runs.files import exclusive
from dwindle.study.runs.pool import ThisProcess
from dwindle.study.runs.progress import Job, Meter, progress_bar
from dwindle.study.training.loop import Run
from dwindle.study.training.records import RunFolder

STUDY = ["study", "tiny.toml", "--workers=1"]
LONG = "epochs = 20\neval_every = 20\nbatch_size = 18\n[optimizers.AdamWR]\nlr = [0.01, 0.02, 0.03]"


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these studies do."""
    monkeypatch.setattr(report, "drawings", lambda findings: [])


@pytest.fixture
def steps(monkeypatch):
    """The steps that this process trains."""
    taken, train_on = [], Run.train_on
    monkeypatch.setattr(Run, "train_on", lambda run, plan: (taken.append(run.step), train_on(run, plan)))
    return taken


def table(out="runs/tiny"):
    with Path(out, "results.csv").open(newline="") as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def started(*command, **options):
    """A process that is ended, with all that it started, however the test goes."""
    with psutil.Popen([sys.executable, *map(str, command)], **options) as process:
        try:
            yield process
        finally:
            for each in [*process.children(recursive=True), process] if process.poll() is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def checkpoints():
    return list(Path("runs/tiny/runs").glob("*/checkpoint.pt"))


def test_the_report_stands_alone_and_agrees_with_the_table(ask, study_file):
    study_file(
        "title = '<script>alert(1)</script>'\nbest_seeds = [1, 2]\nnormalized_decay = [0.01, 0.1]\nepochs = 3\n"
        "[optimizers.'$a^$ <b>']\noptimizer = 'AdamW'\nlr = [0.01, 0.1]\nepochs = [1, 3]\n"
        "[optimizers.AdamWR]\nfirst_cycle = 1\n[optimizers.SGD]\nlr = 1e9\nl2 = 1e9"
    )
    answer = ask(*STUDY)
    results = [row for row in table() if row["result"] == "True"]
    assert answer["runs"] == len(results) == 4 + 4 + 2 + 1 + 3 * 2
    assert {row["version"] for row in results} == {"1"}
    assert [row["diverged"] for row in results if row["optimizer"] == "SGD"] == ["True"]
    assert answer["panels"][3]["test_error"] is None

    rows = [row for row in results if (row["optimizer"], row["epochs"]) == ("AdamW", "3")]
    best = min(
        (row for row in rows if row["seed"] == "0"),
        key=lambda row: float(row["validation_loss"]),  # Twelve validation images have too few errors to count.
    )
    errors = [
        float(row["test_error"]) for row in rows if all(row[key] == best[key] for key in ("lr", "normalized_decay"))
    ]
    expected = 3, pytest.approx(statistics.mean(errors)), pytest.approx(statistics.stdev(errors) or None)
    assert tuple(answer["panels"][1][key] for key in ("seeds", "test_error", "spread")) == expected

    page = Path(answer["report"]).read_text()
    assert "<script" not in page
    assert "$a^$ &lt;b&gt;" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") for link in links)
    figures = [
        Path(f"runs/tiny/{name}.png") for name in ("heatmaps", "curves", "generalization", "restarts", "budgets")
    ]
    assert [base64.b64decode(link.partition(",")[2]) for link in links[1:]] == [path.read_bytes() for path in figures]
    (advice,) = answer["advice"]
    assert html.unescape(re.sub("<[^>]*>", "", page)).strip().endswith(advice["code"])
    again = ask(*shlex.split(advice["command"])[1:])
    assert f"optimizer = {again['code']}" == advice["code"]
    assert str(again["test_loss"]) in {row["test_loss"] for row in results}


def test_an_error_of_zero_is_drawn(ask, study_file, monkeypatch):
    drawn, drawings = [], report.drawings
    monkeypatch.setattr(report, "drawings", lambda findings: drawn.extend(drawings(findings)) or drawn)
    study_file("epochs = 30\neval_every = 30\nlr = 0.04\n[optimizers.AdamW]")
    assert ask(*STUDY)["panels"][0]["test_error"] == 0
    low, high = drawn[0].figure.axes[1].get_ylim()
    assert low <= 0 <= high


def test_a_study_in_which_all_diverges_has_a_report(ask, study_file):
    study_file("best_seeds = [1]\n[optimizers.SGD]\nlr = [1e8, 1e9]\nl2 = 1e9")
    answer = ask(*STUDY)
    assert (answer["runs"], answer["advice"]) == (2, [])
    assert "Every run diverged" in Path(answer["report"]).read_text()


def test_runs_are_reused_unless_their_settings_or_images_change(ask, study_file, pictures, no_figures, steps):
    def trained(text, *words):
        study_file(f"epochs = 1\n{text}\n[optimizers.AdamW]")
        steps.clear()
        count = ask(*STUDY, *words)["trained"]
        assert count == len(steps)
        return count

    assert trained("lr = [1, 2]") == 2
    assert trained("lr = [2.0, 1.0]\ntitle = 'Another'") == 0
    assert trained("lr = [1, 2, 3]\nseeds = [0, 1]") == 4
    for change in "decay = 0.1", "augment = 'none'", "train_size = 30", "eval_size = 6", "schedule = 'constant'":
        assert trained(f"lr = 1\n{change}") == 1
    moved = shutil.copytree(pictures, Path("=moved"))
    assert trained("lr = 1", "--data==moved") == 0
    shutil.copy(moved / "red/00.png", moved / "red/01.png")
    assert trained("lr = 1", "--data==moved") == 1
    assert len(table()) == 12
    assert {row["data"] for row in table()} == {"pictures", "'=moved"}


def test_the_table_says_what_each_run_is_in_todays_study(ask, study_file, no_figures):
    study_file("epochs = 1\nlr = [0.01, 0.02]\n[optimizers.AdamW]")
    ask(*STUDY)
    study_file(
        "epochs = 1\nbest_seeds = [1]\n[optimizers.AdamW]\nlr = [0.02, 0.04]\n"
        "[optimizers.'=B']\noptimizer = 'AdamW'\nlr = 0.02"
    )
    panels = ask(*STUDY)["panels"]
    rows = table()
    assert [(row["lr"], row["arm"]) for row in rows if row["role"] == "earlier"] == [("0.01", "")]
    for arm, panel in zip(("AdamW", "'=B"), panels, strict=True):
        grid = [row for row in rows if (row["arm"], row["role"]) == (arm, "grid")]
        chosen = [row for row in rows if (row["arm"], row["chosen"]) == (arm, "True")]
        assert len(grid) == panel["cells"]
        assert [float(row["lr"]) for row in chosen] == [panel["lr"]] * 2
        assert min(grid, key=lambda row: float(row[panel["chosen_by"]])) in chosen
        assert statistics.mean(float(row["test_error"]) for row in chosen) == pytest.approx(panel["test_error"])


def test_later_settings_at_their_defaults_are_the_same_runs(ask, study_file, no_figures):
    arms = "[optimizers.AdamW]\n[optimizers.SGDW]"
    study_file(f"epochs = 2\n{arms}")
    ask(*STUDY)
    study_file(f"epochs = 2\nbetas = [[0.9, 0.999], [0.8, 0.9]]\nmomentum = [0.9, 0]\nwarmup = 0\n{arms}")
    answer = ask(*STUDY)
    assert (answer["runs"], answer["trained"]) == (4, 2)
    assert [panel["title"] for panel in answer["panels"]][1:3] == ["AdamW, betas 0.8,0.9", "SGDW, momentum 0.9"]


def test_names_in_any_script_and_of_any_length_are_drawn(ask, study_file):
    """A missing glyph, or a label that squeezes the axes away, would warn."""
    arms = "".join(
        f"[optimizers.'{name}']\noptimizer = 'AdamW'\n" for name in ("解耦的权重衰减", "long " * 11, "W" * 55)
    )
    study_file(f"epochs = 1\nlr = [0.01, 0.1]\n{arms}")
    assert "解耦的权重衰减" in Path(ask(*STUDY)["report"]).read_text()


def test_the_time_left_counts_neither_the_start_nor_what_was_done_before():
    with progress_bar(10, 8, "run") as bar:
        meter = Meter(bar, workers=lambda: 2)
        meter.expect({"begun": Job(1000, 100, step_cost=1), "wide": Job(1000, 1000, step_cost=2)})
        meter.advance({"begun": 99}, began=0, ended=30)
        meter.advance({"begun": 0}, began=30, ended=39.9)
        meter.advance({"wide": 990}, began=0, ended=40)
        assert (bar.n, bar.postfix) == (pytest.approx(9.01), "0:01:39 left")


def test_ctrl_c_goes_on_from_the_middle_of_a_run(ask, study_file, no_figures, steps):
    study_file("epochs = 4\nlr = [0.01, 0.1]\n[optimizers.AdamW]")
    train_on = Run.train_on
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Run, "train_on", lambda *args: signal.raise_signal(signal.SIGINT) if len(steps) == 6 else train_on(*args)
        )
        assert main([*STUDY, "--save-every=0"]) == 130
    assert len(table()) == 4
    ask(*STUDY)
    assert steps == [0, 1, 2, 3] * 2
    ask(*STUDY, "--out=whole")
    assert table() == table("whole")
    assert not checkpoints()


def test_runs_that_share_a_worker_as_on_a_gpu_give_their_own_results(ask, study_file, no_figures, steps, monkeypatch):
    study_file("epochs = [2, 3]\n[optimizers.AdamW]\nlr = [0.01, 0.1]\n[optimizers.SGD]\nlr = 1e9\nl2 = 1e9")
    Path("tiny.toml").write_text(Path("tiny.toml").read_text().replace("convnet", "shake-shake"))
    ask(*STUDY, "--out=alone")
    steps.clear()
    monkeypatch.setattr(pools, "local_pool", lambda workers, runs: ThisProcess(cuda=True))
    ask(*STUDY, "--save-every=0")
    assert steps[:4] == [0, 0, 0, 1]
    assert sorted(table(), key=str) == sorted(table("alone"), key=str)


def test_a_dry_run_counts_and_writes_nothing(ask, study_file, no_figures):
    study_file("epochs = 1\nlr = [1, 2, 3]\nbest_seeds = [1]\n[optimizers.AdamW]\n[optimizers.SGD]")
    estimate = ask(*STUDY, "--dry-run")
    assert (estimate["runs"], estimate["finished"]) == (8, 0)
    assert estimate["seconds"] > 0
    assert not Path("runs").exists()
    assert ask(*STUDY)["trained"] == 8
    assert ask(*STUDY, "--dry-run") == {"runs": 8, "finished": 8, "workers": 0, "seconds": 0}


@pytest.mark.parametrize("name", ["results.csv", "report.html", "curves.png", "weights.pt"])
def test_someone_elses_file_is_never_replaced(refusal, study_file, name):
    Path(name).write_text("mine")
    command = ["train"] if name == "weights.pt" else ["study", study_file(LONG)]
    assert f"{name} from elsewhere" in refusal(*command, "--out=.")
    assert Path(name).read_text() == "mine"


def test_a_second_command_stays_out_of_a_busy_folder(refusal, study_file):
    with exclusive(Path("busy")):
        assert "another dwindle command" in refusal("study", study_file(LONG), "--out=busy")


def test_killing_a_worker_and_then_the_study_loses_no_saved_step(ask, study_file, no_figures, steps, tmp_path):
    study_file(LONG)
    (scratch := tmp_path / "scratch").mkdir()
    command = "-m", "dwindle", "study", "tiny.toml", "--workers=2", "--save-every=0"
    with started(*command, env=os.environ | {"TMPDIR": str(scratch)}) as study:
        wait_for(lambda: len(checkpoints()) > 1, study)
        first = [child for child in study.children() if "LokyProcess" in " ".join(child.cmdline())]
        others = set(study.children())
        assert len(first) == 2
        first[0].kill()
        wait_for(lambda: set(study.children()) - others, study)
        wait_for(lambda: list(Path("runs/tiny/runs").glob("*/result.json")), study)
        workers = study.children()
        study.kill()
        study.wait()
    deadline = time.monotonic() + 120
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in workers:  # Orphans end by themselves.
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert not list(scratch.glob("dwindle-*"))

    folders = [RunFolder(path) for path in Path("runs/tiny/runs").iterdir()]
    saved = sum(40 if folder.record() else (folder.checkpoint() or {"step": 0})["step"] for folder in folders)
    ask(*STUDY)
    assert len(steps) == 3 * 40 - saved < 3 * 40
    ask(*STUDY, "--out=whole")
    assert table() == table("whole")


# Runs in each of the cluster's Python processes, and stops any reach past loopback before it is made.
GUARD = """
import os, sys

def guard(event, args):
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    with open(os.path.expanduser("~/hosts"), "a") as log:
        print(host or "127.0.0.1", file=log)
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} is not loopback")

sys.addaudithook(guard)
"""


@pytest.fixture
def cluster(tmp_path):
    """A real Ray that stays on loopback, which takes more than turning its statistics and dashboard off."""
    (home := tmp_path / "ray").mkdir()
    (home / ".ray").mkdir(mode=0o700)
    (home / ".ray/auth_token").touch(mode=0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))  # As `ray get-auth-token --generate` does.
    (home / "sitecustomize.py").write_text(GUARD)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without one, Ray asks the clouds' metadata services.

    class Silent(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The folder holds sockets, whose paths must be short.
    with HTTPServer(("127.0.0.1", 0), Silent) as sink, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
            "HOME": str(home),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")])),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its address by a route to a public DNS server.
            "RAY_worker_niceness": "0",  # Or its workers starve beside other tests.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}",  # It reports that they are off.
        }
        start = "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}", f"--temp-dir={short}"
        quiet = "--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"
        small = "--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"
        threading.Thread(target=sink.serve_forever, args=(0.01,)).start()
        try:
            with (home / "log").open("w") as log, started(*start, *quiet, *small, env=environment, stdout=log) as head:
                wait_for(lambda: "Ray runtime started" in (home / "log").read_text(), head)
                yield head, f"127.0.0.1:{port}", environment
        finally:
            sink.shutdown()
    assert set((home / "hosts").read_text().split()) <= {"127.0.0.1", "::1", "localhost"}


def test_ray_with_a_killed_worker_gives_one_processs_results(ask, study_file, no_figures, cluster):
    head, address, environment = cluster
    command = "-m", "dwindle", "study", study_file(LONG), f"--ray={address}", "--save-every=0.01", "--json"
    with started(*command, env=environment, stdout=subprocess.PIPE) as study:
        wait_for(checkpoints, study)

        def busy():
            return [each for each in head.children(recursive=True) if each.name().startswith("ray::_call")]

        wait_for(busy, study)[0].kill()
        assert json.loads(study.communicate(timeout=300)[0])["trained"] == 3
    ask(*STUDY, "--out=whole")
    assert table() == table("whole")

    # A cluster is slow to start, so this one serves `tune` too.
    Path("mine.py").write_text("def train(lr, weight_decay, seed):\n    return abs(lr - 2) + weight_decay + seed")
    command = "-m", "dwindle", "tune", "mine.py:train", "--lr=1,2,3", "--runs=4", f"--ray={address}", "--json"
    with started(*command, env=environment, stdout=subprocess.PIPE) as tune:
        answer = json.loads(tune.communicate(timeout=300)[0])
    assert (answer["lr"], answer["loss"], answer["trained"]) == (2, pytest.approx(0.6), 4)
