"""What each medium prints for the fixtures. After an intended change: `make snapshots`, then read the diff."""

import os

import pytest

from tests.conftest import ROOT

SNAPSHOTS = ROOT / "tests" / "snapshots"
COMMANDS = {
    "healthy": ["inspect", "synthetic/healthy.json.gz"],
    "idle-spin": ["inspect", "synthetic/idle-spin.json.gz"],
    "idle-window": ["inspect", "synthetic/idle-window.sqlite"],
    "rl-offload": ["inspect", "synthetic/rl-offload.json.gz"],
    "rl-offload-log": ["inspect", "synthetic/rl-offload.log"],
    "straggler": ["inspect", "synthetic/straggler"],
    "cpu-training": ["inspect", "recorded/torch-cpu-training.json.gz"],
    "compare": ["compare", "synthetic/rl-offload.json.gz", "synthetic/rl-resident.sqlite"],
    "check": ["check", "synthetic/healthy.json.gz", "synthetic/idle-window.json.gz"],
}
MEDIA = {"txt": [], "md": ["--markdown"], "json": ["--json"]}


@pytest.mark.parametrize(
    ("name", "medium"), [(name, medium) for name in COMMANDS for medium in MEDIA if (name, medium) != ("check", "md")]
)
def test_output_is_as_recorded(name, medium, cli, monkeypatch):
    monkeypatch.chdir(ROOT / "fixtures")
    printed, snapshot = cli(*COMMANDS[name], *MEDIA[medium]).out, SNAPSHOTS / f"{name}.{medium}"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(printed, encoding="utf-8")
    assert printed == snapshot.read_text(encoding="utf-8")
