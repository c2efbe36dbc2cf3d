"""Plants faults in a copy of the installed Python package, and runs its tests against each."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from .package_faults import PACKAGE_FAULTS, Fault

ROOT = Path(__file__).resolve().parents[2]
PYTHON = ROOT / ".venv" / "bin" / "python"
TESTS = ROOT / "tests" / "python"
# A fault names the layer that should catch it. Each is a command line for Python.
LAYERS = {
    "oracle": ["-m", "pytest", TESTS / "test_any_order.py"],
    "steps": [
        "-m",
        "pytest",
        *(TESTS / f"test_{n}.py" for n in ("steps", "masters", "masters_memory", "record")),
    ],
    "ranks": ["-m", "pytest", *(TESTS / f"test_{n}.py" for n in ("ranks", "shards", "comm_hooks"))],
    "census": ["-m", "pytest", TESTS / "test_torch_census.py"],
    "device": [TESTS / "emulator.py", "-m", "gpu", TESTS / "test_device.py"],
}


def passes(layer: str, fault: Fault | None) -> bool:
    [installed] = (ROOT / ".venv" / "lib").glob("*/site-packages/scalekeeper")
    with TemporaryDirectory() as folder:
        package = shutil.copytree(installed, Path(folder) / "scalekeeper")
        if fault is not None:
            text = (package / fault.path).read_text()
            pattern = r"\s+".join(map(re.escape, fault.original.split()))
            text, count = re.subn(pattern, fault.faulty, text)
            if count != 1:
                sys.exit(f"{fault.path} has `{fault.original}` {count} times, not once")
            (package / fault.path).write_text(text)
        command = [PYTHON, *LAYERS[layer], "-x", "-p", "no:cacheprovider"]
        settings = os.environ | {"PYTHONPATH": folder, "SCALEKEEPER_NO_SHRINKING": "1"}
        settings["PATH"] = f"{PYTHON.parent}{os.pathsep}{settings['PATH']}"  # For the tool.
        run = subprocess.run(command, env=settings, capture_output=True, check=False)  # type: ignore[arg-type]
    if run.returncode not in (0, 1):  # The fault has broken an import.
        sys.exit(run.stdout.decode())
    return run.returncode == 0


def run(pattern: str) -> Counter[str]:
    faults = [fault for fault in PACKAGE_FAULTS if re.search(pattern, f"package {fault.what}")]
    tally: Counter[str] = Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        layers = sorted({fault.layer for fault in faults})
        if not all(pool.map(lambda layer: passes(layer, None), layers)):
            sys.exit("with no fault planted, some tests of the package already fail")
        results = pool.map(lambda fault: passes(fault.layer, fault), faults)
        for fault, survived in zip(faults, results, strict=True):
            verdict = "SURVIVED" if survived else fault.layer
            tally.update(["mutants", verdict])
            print(f"{verdict:<26} package: {fault.what}", flush=True)
    return tally
