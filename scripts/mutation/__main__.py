"""Builds every mutant once, runs each layer of checks against each, and fails if one survives."""

import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import package
from .plant import SWITCH, Mutant, Planter

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "mutation"
SOURCE = WORK / "source"
BIN = WORK / "build" / "bin"

# Mutants that no input can tell from the original, and why.
EQUIVALENT: dict[str, str] = {}


def gtest(suite: str, tests: str = "*") -> list[str]:
    return [str(BIN / suite), "--gtest_fail_fast", f"--gtest_filter={tests}"]


def replay(target: str) -> list[str]:
    return [str(BIN / f"fuzz_{target}"), "-runs=0", str(SOURCE / "fuzz" / "corpus" / target)]


def kernel_layers(suite: str, target: str) -> dict[str, list[list[str]]]:
    return {
        "unit": [gtest(suite, "-Properties/*:Scaler/*")],
        "properties": [gtest(suite, "Properties/*")],
        "fuzz": [replay(target)],
    }


POLICY_LAYERS = {
    "unit": [gtest("scaler_tests"), gtest("analysis_tests", "Policy.*")],
    "properties": [gtest("scaler_properties", "-Shrinking.*:Generators.*:Audit.*")],
    "fuzz": [replay("events")],
}
LAYERS = {
    "machine": {"spec": [[str(BIN / "pan_lockstep"), "-b", "-n", "-m300000"]], **POLICY_LAYERS},
    "estimator": POLICY_LAYERS,
    "cpu": kernel_layers("cpu_tests", "cpu_kernels"),
    "cuda": kernel_layers("emulated_tests", "cuda_kernels"),
}


def build(planter: Planter) -> None:
    """Leaves unchanged files alone, so that a second run rebuilds little."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    files = {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()}
    files |= {name: text.encode() for name, text in planter.sources.items()}
    files["mutant.hpp"] = SWITCH.encode()
    for name, content in files.items():
        copy = SOURCE / name
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    settings = [
        "-DCMAKE_CXX_COMPILER=clang++-19",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -w",
        "-DSCALEKEEPER_CUDA=OFF",
        "-DSCALEKEEPER_TESTS=ON",
        "-DSCALEKEEPER_FUZZ=ON",
    ]
    subprocess.run(["cmake", "-GNinja", "-S", SOURCE, "-B", BIN.parent, *settings], check=True)
    runs = [run for layers in LAYERS.values() for runs in layers.values() for run in runs]
    targets = sorted({Path(run[0]).name for run in runs})
    subprocess.run(["ninja", "-C", BIN.parent, f"-j{os.cpu_count()}", *targets], check=True)


def passes(command: list[str], number: int) -> bool:
    settings = {"MUTANT": str(number), "RC_PARAMS": "seed=1 max_success=40 noshrink=1"}
    try:
        run = subprocess.run(
            command,
            cwd=WORK,
            env=os.environ | settings | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            timeout=120,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    # Spin's verifier exits with 0 whatever it finds.
    return run.returncode == 0 and not re.search(rb"errors: [1-9]", run.stdout)


def catchers(number: int, mutant: Mutant) -> list[str]:
    layers = LAYERS[mutant.part].items()
    return [layer for layer, runs in layers if not all(passes(run, number) for run in runs)]


def run_cpp(pattern: str) -> dict[str, Counter[str]]:
    planter = Planter(ROOT)
    chosen = {
        n: m for n, m in enumerate(planter.mutants) if re.search(pattern, f"{m.part} {m.what}")
    }
    if not chosen:
        return {}
    build(planter)
    for part in LAYERS:
        if failing := catchers(-1, Mutant(part, "")):
            sys.exit(f"with no fault planted, these checks of the {part} already fail: {failing}")

    tally: dict[str, Counter[str]] = {part: Counter() for part in LAYERS}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(catchers, chosen.keys(), chosen.values())
        for mutant, caught_by in zip(chosen.values(), results, strict=True):
            verdict = caught_by or ["equivalent" if mutant.what in EQUIVALENT else "SURVIVED"]
            tally[mutant.part].update(["mutants", *verdict])
            print(f"{'+'.join(verdict):<26} {mutant.part}: {mutant.what}", flush=True)
    return tally


def main() -> int:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    tally = {**run_cpp(pattern), "package": package.run(pattern)}
    tally = {part: counts for part, counts in tally.items() if counts}
    for part, counts in tally.items():
        print(f"{part}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(not tally or any(counts["SURVIVED"] for counts in tally.values()))


if __name__ == "__main__":
    sys.exit(main())
