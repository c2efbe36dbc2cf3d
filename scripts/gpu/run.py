#!/usr/bin/env python3
"""Runs a GPU bundle's checks or timings, and writes one report that names the card.

Arguments after -- go to pytest, or to the benchmark that is named.
The exit status is 0 if all parts passed, 1 if one failed, and 2 if there was no card for some.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
TOTAL_LIMIT_S = 470
SKIP_STATUS = 77
NO_CARD = "there is no GPU"
interrupted = threading.Event()


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    limit_s: int
    needs_card: bool = True
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    part: Part
    verdict: str  # "passed", "FAILED" or "left out".
    remark: str = ""
    output: str = ""
    seconds: float = 0


def checks(pytest_arguments: list[str]) -> list[Part]:
    tests = [
        str(path.relative_to(BUNDLE))
        for path in sorted(BUNDLE.glob("tests/python/**/test_*.py"))
        if "mark.gpu" in path.read_text()
    ]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    kernel_tests = ["bin/gpu_tests", "--gtest_brief=1"]
    # The sanitizer is slow, so it gets the tests with the most edges for the fewest launches.
    edges = "--gtest_filter=*EveryShortLength*:*TenThousand*:*BlocksShare*:*Graph*"
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
    return [
        Part("python", [*pytest, "-m", "gpu", *tests, *pytest_arguments], 300),
        Part("kernels", kernel_tests, 240),
        *(
            Part(tool, [*sanitizer, tool, *kernel_tests, edges], 120)
            for tool in ("memcheck", "racecheck")
        ),
        *(
            Part(source.stem, [f"bin/{source.stem}"], 60, environment=pytorchs_nccl())
            for source in sorted(BUNDLE.glob("examples/*.cu"))
        ),
        Part("package_cuda", [sys.executable, "first_steps.py", "cuda"], 90),
        Part("package_cpu", [sys.executable, "first_steps.py", "cpu"], 90, needs_card=False),
        Part("cpu_kernels", ["bin/cpu_tests", "--gtest_brief=1"], 240, needs_card=False),
    ]


def timings(arguments: list[str]) -> list[Part]:
    step = [sys.executable, "bench/scaler_step.py"]
    return [
        Part("kernels", ["bin/gpu_bench", *arguments], 60),
        Part("steps", [*step, "cuda", *arguments], 150),
        Part("cpu_steps", [*step, "cpu", *(arguments or ["500x256"])], 60, needs_card=False),
    ]


def pytorchs_nccl() -> dict[str, str]:
    packages = importlib.util.find_spec("nvidia")
    folders = (packages and packages.submodule_search_locations) or []
    return prepended("LD_LIBRARY_PATH", *(Path(folder, "nccl", "lib") for folder in folders))


def prepended(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}


def cards() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def execute(part: Part, limit_s: float) -> tuple[int | None, str]:
    """The exit status, which is None if time ran out, and all that was printed."""
    environment = {
        **os.environ,
        **prepended("PYTHONPATH", BUNDLE, BUNDLE / "test_tools"),
        **prepended("PATH", BUNDLE / "bin"),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **part.environment,
    }
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            part.command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        end = time.monotonic() + limit_s
        while (status := process.poll()) is None and time.monotonic() < end:
            if interrupted.wait(0.05):
                break
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With any ranks that it started.
        process.wait()
        output.seek(0)
        return status, output.read()


def run_part(part: Part, has_card: bool, deadline: float) -> Outcome:
    if part.needs_card and not has_card:
        return Outcome(part, "left out", NO_CARD)
    if shutil.which(part.command[0]) is None:
        return Outcome(part, "left out", f"there is no {part.command[0]}")
    start = time.monotonic()
    limit_s = max(0, min(part.limit_s, deadline - start))
    status, output = execute(part, limit_s)
    if status is None:
        verdict, remark = "FAILED", f"stopped at its limit of {limit_s:.0f} s"
        remark = "interrupted" if interrupted.is_set() else remark
    elif part.command[0] == "compute-sanitizer" and "Device not supported" in output:
        verdict, remark = "left out", "compute-sanitizer refuses this device"
    elif part.needs_card and "no GPU" in output:
        verdict, remark = "FAILED", "it could not use the card"
    elif status == SKIP_STATUS:
        verdict, remark = "left out", "its output says why"
    elif status != 0:
        verdict, remark = "FAILED", f"exit status {status}"
    else:
        skips = re.search(r"(\d+) skipped|SKIPPED \] (\d+) test", output)
        verdict, remark = "passed", f"{skips[1] or skips[2]} skipped" if skips else ""
    return Outcome(part, verdict, remark, output, time.monotonic() - start)


def summary(job: str, found: list[str], outcomes: list[Outcome]) -> str:
    lines = [
        f"# GPU {job}",
        "",
        f"- Card, memory and driver: {'; '.join(found) or 'none'}",
        f"- Build: {(BUNDLE / 'BUILD').read_text().strip()}",
        f"- Python {platform.python_version()}, PyTorch {importlib.metadata.version('torch')}",
        "",
        "| Part | Result | Seconds | Remark |",
        "| --- | --- | --- | --- |",
        *(f"| {o.part.name} | {o.verdict} | {o.seconds:.0f} | {o.remark} |" for o in outcomes),
    ]
    return "\n".join(lines) + "\n"


def details(outcomes: list[Outcome]) -> str:
    return "".join(
        f"\n## {o.part.name}\n\n````\n{o.output.rstrip()}\n````\n" for o in outcomes if o.output
    )


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("job", choices=["checks", "timings"])
    parser.add_argument("parts", nargs="*", help="the parts to run (default: all)")
    parser.add_argument("--report", type=Path, help="where to write it (default: ./JOB.md)")
    options, extra = parser.parse_intermixed_args(arguments[:split]), arguments[split + 1 :]
    if importlib.util.find_spec("torch") is None:
        parser.error(f"{sys.executable} has no PyTorch; start this file with a Python that has")
    known = {part.name: part for part in (checks if options.job == "checks" else timings)(extra)}
    if unknown := [name for name in options.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(known)}")
    if options.job == "timings" and extra and len(options.parts) != 1:
        parser.error("name the one benchmark that the arguments after -- are for")
    path = (options.report or Path(f"{options.job}.md")).resolve()
    try:
        path.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    os.chdir(BUNDLE)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    deadline, found = time.monotonic() + TOTAL_LIMIT_S, cards()
    parts = [known[name] for name in options.parts or known]
    # Checks share the card. A timing has it to itself.
    workers = max(2, len(os.sched_getaffinity(0)) // 2) if options.job == "checks" else 1
    outcomes: list[Outcome] = []
    with ThreadPoolExecutor(workers) as pool:
        for outcome in pool.map(lambda part: run_part(part, bool(found), deadline), parts):
            outcomes.append(outcome)
            path.write_text(summary(options.job, found, outcomes) + details(outcomes))
            print(details([outcome]), end="", flush=True)
    print(f"\n{summary(options.job, found, outcomes)}\nThe report is in {path}")
    if any(outcome.verdict == "FAILED" for outcome in outcomes):
        return 1
    return 2 if any(outcome.remark == NO_CARD for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
