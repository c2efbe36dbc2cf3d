import json
import os
import subprocess
import sys
from pathlib import Path

import torch


def audit(name):
    command = ["scalekeeper", "audit", "--json", "--", sys.executable, "-m", "scalekeeper.adapter"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    run = subprocess.run([*command, name], capture_output=True, env=environment, check=False)
    if run.returncode == 2:
        return run.stderr.decode()
    rules = json.loads(run.stdout)["rules"]
    broken = {rule["name"]: rule["counterexample"] for rule in rules if rule["holds"] is False}
    assert run.returncode == bool(broken)
    return broken


def test_nothing_is_found_in_ours():
    assert audit("scalekeeper") == {}


def test_pytorchs_faults_are_found():
    broken = audit("torch")
    assert set(broken) == {
        "applied_is_finite",
        "scale_in_bounds",
        "bad_loss_keeps_scale",
        "no_endless_skipping",
    }
    assert "3e38 once scaled" in broken["applied_is_finite"]


class Typo(torch.amp.GradScaler):
    def update(self, new_scale=None):
        print("what a scaler prints is no answer")
        self.no_such_method()


def with_a_typo():
    return Typo("cpu")


def test_a_crash_is_not_taken_for_a_deliberate_stop():
    said = audit("test_audit:with_a_typo")
    assert "no_such_method" in said
    assert "the child exited with status 1" in said
