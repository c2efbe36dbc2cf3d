"""<scalekeeper/torch.hpp>, against the installed package and the LibTorch in PyTorch's wheel."""

import random
import re
import subprocess
from pathlib import Path

import pytest
import scalekeeper
import torch
from helpers import INF, NAN, ROOT, lone_weight, snippet

BUILD = ROOT / "build/libtorch"
AROUND_THE_MANUALS_LOOP = """
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <iostream>
%s
int main() {
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const std::vector<float> targets(200, 3), *loader = &targets;
  const auto loss_under_autocast = [](auto& net, float target) {
    return (net(torch::ones({1})) - target).square().sum();
  };
  %s
  std::cout << model(torch::ones({1})).item<float>();
}
"""


def run(*command, given=None):
    done = subprocess.run(command, input=given, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built():
    if not (ROOT / "build/release/build.ninja").exists():
        run("cmake", "--preset", "release")
    run("cmake", "--build", "build/release", "--target", "scalekeeper_installed")
    run("cmake", "--install", "build/release", "--prefix", BUILD / "prefix")
    include, loop = snippet("docs/libtorch.md", "loop").split("\n", 1)
    (BUILD / "manual.cpp").write_text(AROUND_THE_MANUALS_LOOP % (include, loop))
    paths = f"-DCMAKE_PREFIX_PATH={BUILD / 'prefix'};{Path(torch.__file__).parent}"
    run("cmake", "-G", "Ninja", "-S", "tests/frameworks/libtorch", "-B", BUILD, paths)
    run("cmake", "--build", BUILD)
    return BUILD


def test_a_step_is_right_or_a_clear_error(built):
    assert re.search(r"PASSED +\] [1-9]", run(built / "grad_scaler_test"))


def test_the_example_trains_only_with_a_scale(built):
    def errors(*arguments):
        printed = run(built / "example/libtorch_train", *arguments)
        return [float(each) for each in re.findall(r"error (\S+),", printed)]

    assert errors()[-1] < 0.01 < 0.2 < errors("--unscaled")[-1]


def test_the_manuals_loop_trains(built):
    assert float(run(built / "manual")) == pytest.approx(3)


def batches(seed):
    """Gradients that drift and spike, with bursts of bad ones."""
    chance, size = random.Random(seed), -6.0
    for _ in range(600):
        size = min(size + chance.gauss(0, 0.5), 8)
        if chance.random() < 0.02:
            yield from [(NAN, chance.choice([NAN, INF, 1.0]))] * chance.choice([1, 3, 12])
        yield 2.0 ** round(size + chance.choices([0, 9], [30, 1])[0]), 1.0


def replay(script):
    weight, optimizer = lone_weight()
    scaler = scalekeeper.GradScaler("cpu", patience=6, max_norm=1)
    for gradient, loss in script:
        optimizer.zero_grad()
        factor = INF if gradient * scaler.get_scale() > 65504 else gradient
        total = weight.sum()
        total.register_hook(lambda each, factor=factor: each * factor)
        scaler.scale(total - total.detach() + loss).backward()
        try:
            scaler.step(optimizer)
            scaler.update()
        except scalekeeper.TrainingFailed as failure:
            yield str(failure)
            scaler.reset()
            continue
        last = scaler.last_step
        numbers = f"{scaler.get_scale():.9g} {last.grad_norm:.9g} {weight.mean().item():.6g}"
        yield f"{last.reason or 'none'} {scaler.state} {numbers}"


@pytest.mark.parametrize("seed", range(3))
def test_its_decisions_are_those_of_the_python_scaler(built, seed):
    script = list(batches(seed))
    given = "".join(f"{gradient} {loss}\n" for gradient, loss in script)
    printed = run(built / "grad_scaler_test", "replay", given=given)
    assert printed.splitlines() == list(replay(script))
    assert all(word in printed for word in ("overflow ", "nonfinite_loss ", "training failed"))
