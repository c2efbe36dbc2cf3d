import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_what_needs_a_gpu_passes_on_the_emulator():
    command = [sys.executable, HERE / "emulator.py", "-m", "gpu", HERE]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "no GPU" not in run.stdout
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= 16
