"""A program under `record` ends as it would without, and leaves no secret in the files that people share."""

import os
import re
import sys
from pathlib import Path

import pytest

import traceql
from tests.conftest import TRACEQL, finding, spawn

RECORD = [*TRACEQL, "record", "--cpu", "--steps", "2-6", "-o", "out"]
PRELUDE = """
import os, sys, threading, time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
def new_optimizer():
    global optimizer
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
def train(count=9, after=lambda number: None):
    for number in range(count):
        step()
        after(number)
def on_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments); thread.start(); thread.join()
"""
# Each program, the status with which it ends by itself, and the iterations that can be recorded.
PROGRAMS = {
    "its own profiler around all": (
        "new_optimizer()\nwith torch.profiler.profile() as own: train()\nassert own.events()",
        0,
        [],
    ),
    "its own profiler inside the window": (
        """
new_optimizer()
schedule = torch.profiler.schedule(wait=3, warmup=1, active=3, repeat=1)
with torch.profiler.profile(schedule=schedule) as own: train(after=lambda _: own.step())
assert own.events()""",
        0,
        [],
    ),
    "optimizers in backward hooks": (
        """
for parameter in model.parameters():
    own = torch.optim.SGD([parameter], lr=0.1)
    parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
for _ in range(9): model(torch.ones(4)).sum().backward()""",
        0,
        [2, 3, 4, 5],
    ),
    "a thread that ends inside the window": ("new_optimizer(); on_thread(train, 4)", 0, [2, 3]),
    "a new thread for each step": ("new_optimizer()\nfor _ in range(9): on_thread(step)", 0, []),
    "a daemon thread that outlives the program": (
        """
new_optimizer(); reached = threading.Event()
threading.Thread(target=lambda: (train(4), reached.set(), time.sleep(60)), daemon=True).start(); reached.wait()""",
        0,
        [],
    ),
    "a fork inside the window": (
        """
def fork(number):
    if number == 3:
        if not (child := os.fork()): optimizer.step(); sys.exit()
        assert os.waitpid(child, 0)[1] == 0
new_optimizer(); train(after=fork)""",
        0,
        [2, 3, 4, 5],
    ),
    "a GradScaler that skips a step": (
        """
new_optimizer(); scaler = torch.amp.GradScaler("cpu")
for number in range(6):
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(4)).sum() * (float("inf") if number == 3 else 1)).backward()
    scaler.step(optimizer); scaler.update()""",
        0,
        [2, 3, 4, 5],
    ),
    "passes of the model before its optimizer is made": (
        "for _ in range(4): model(torch.ones(4))\nnew_optimizer(); train()",
        0,
        [2, 3, 4, 5],
    ),
    "a compiled model and no optimizer": (
        """
run = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
whole = torch.compile(model, backend="eager", fullgraph=True)
for _ in range(9): run(torch.ones(4)); whole(torch.ones(4))""",
        0,
        [2, 3, 4, 5],
    ),
}


def record(program, *options, **more):
    Path("train.py").write_text(PRELUDE + program)
    return spawn(*RECORD, *options, "--", sys.executable, "train.py", *more.pop("arguments", ()), **more)


def iterations():
    steps = [traceql.load(path, cpu=True).steps for path in Path("out").glob("*.json.gz")]
    return [int(name.partition("#")[2]) for own in steps for name in own["name"]]


@pytest.mark.parametrize(("program", "status", "recorded"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_ends_as_it_would_without(program, status, recorded):
    outcome = record(program + "\nprint('the end')")
    assert (outcome.code, outcome.out.count("the end\n"), iterations()) == (status, 1, recorded), outcome.err
    assert outcome.err.count("Nothing is recorded") == (not recorded)


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("raise KeyError('no https://bob:hunter2@host/x')", 1, "KeyError"),
        ("os._exit(3)", 3, "status 3 without cleaning up"),
        ("__import__('ctypes').string_at(0)", 139, "SIGSEGV"),
    ],
    ids=["an exception", "os._exit", "a segmentation fault"],
)
def test_a_death_is_said_as_it_was(ending, status, words):
    outcome = record(f"def fail(number):\n    if number == 3: {ending}\nnew_optimizer(); train(after=fail)")
    crash = finding(traceql.inspect("out", cpu=True), "crash")
    assert (outcome.code, words in crash.message, crash.where.function) == (status, True, "fail")
    assert not re.search("SIGKILL|no timing warnings|hunter2", outcome.out)
    assert ("SIGSEGV" in outcome.err, bool(iterations())) == (status == 139, status != 139)


def test_the_commands_own_tuning_does_not_reach_the_program():
    show = (
        "import os; print(len(os.sched_getaffinity(0)), sorted(n for n in os.environ if 'BLAS' in n or 'MALLOC' in n))"
    )
    clean = {name: value for name, value in os.environ.items() if "BLAS" not in name and "MALLOC" not in name}
    done = spawn(*TRACEQL, "record", "--", sys.executable, "-c", show, env=clean)
    assert done.out == spawn(sys.executable, "-c", show, env=clean).out


def test_nothing_that_nsys_leaves_to_share_holds_a_secret(nsys):
    program = "new_optimizer(); train(); print('made-up-output'); print('made-up-error', file=sys.stderr)"
    outcome = record(
        program, "--backend", "nsys", arguments=["--key=made-up-argument"], env=os.environ | {"A": "made-up-token"}
    )
    (export,) = Path("out").iterdir()
    assert b"made-up" not in export.read_bytes()
    assert b"train.py" not in export.read_bytes()
    result = traceql.inspect(export, cpu=True)
    assert (result.traces[0].steps.count, [each.rule for each in result.findings if each.severity == "error"]) == (
        4,
        [],
    )
    report = Path(re.search(r"only you can read it: (\S+)", outcome.err)[1])
    assert (report.stat().st_mode & 0o077, report.parent.stat().st_mode & 0o077) == (0, 0)


SERVER = """
import http.server, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        model(torch.ones(4)); self.send_response(200); self.end_headers()
    def log_message(self, *_): pass
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
server.timeout, asked = 0.001, threading.Event()
def ask():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(9):
        time.sleep(0.03); direct.open(f"http://127.0.0.1:{server.server_port}").close()
    asked.set()
threading.Thread(target=ask).start()
while not asked.is_set(): server.handle_request()
"""


def test_a_servers_idle_passes_do_not_use_up_the_window():
    assert record(SERVER).code == 0
    assert iterations() == [2, 3, 4, 5]
    assert traceql.query("out", "select count(*) from ops where name = 'aten::linear'").item() == 8


def test_any_function_can_count_and_time_can_end_the_window():
    program = "def work():\n    time.sleep(0.05); torch.ones(4) + 1\nfor _ in range(20): work()"
    assert record(program, "--step-at", "train:work", "--steps", "2-99", "--seconds", "0.22").code == 0
    assert iterations()[0] == 2
    assert 1 < len(iterations()) <= 5


def test_an_engine_is_counted_at_its_passes_that_have_work():
    """A synthetic stand-in with the names that vLLM's worker has."""
    Path("vllm/v1/worker").mkdir(parents=True)
    Path("vllm/v1/worker/gpu_worker.py").write_text(
        "class Worker:\n    def execute_model(self, output): return output.total_num_scheduled_tokens and self.run()"
    )
    program = """
import types
from vllm.v1.worker.gpu_worker import Worker
worker = Worker(); worker.run = lambda: model(torch.ones(4))
for _ in range(9): worker.run()
for tokens in [0, 0, 0, 5] * 9: worker.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=tokens))"""
    assert record(program).code == 0
    assert iterations() == [2, 3, 4, 5]
    assert traceql.query("out", "select count(*) from ops where name = 'aten::linear'").item() == 8
