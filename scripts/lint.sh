#!/usr/bin/env bash
# `lint` checks the format and runs every linter, with warnings as errors. `format` formats.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

need "${test_packages[@]}" "${clang_packages[@]}" clang-format-19 clang-tidy-19 shellcheck
build_venv
files() { git ls-files --cached --others --exclude-standard "$@"; }
mapfile -t sources < <(files '*.cpp' '*.hpp' '*.h' '*.cu' '*.cuh')
mapfile -t scripts < <(files '*.sh' dev .ci/run)

if [[ $1 == format ]]; then
  clang-format-19 -i "${sources[@]}"
  .venv/bin/ruff check --quiet --select I --fix .
  .venv/bin/ruff format --quiet .
  exit
fi

clang-format-19 --dry-run --Werror "${sources[@]}"
shellcheck --external-sources "${scripts[@]}"
.venv/bin/ruff format --check --quiet .
.venv/bin/ruff check .
.venv/bin/mypy

# This tree is configured and never built. In it the CUDA sources are C++ for the emulator, which
# is the only way that clang-tidy can read them.
configure develop -B build/lint -DCMAKE_CXX_COMPILER=clang++-19 -DSCALEKEEPER_CUDA=OFF \
  -DSCALEKEEPER_FUZZ=ON -DSCALEKEEPER_PYTHON=ON -DSCALEKEEPER_PYTHON_EMULATED=ON \
  -DSKBUILD_SCRIPTS_DIR=bin -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
  -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)"
files '*.cpp' 'kernels/*.cu' 'scaler/*.cu' ':!*/libtorch/*' |
  xargs -P "$(nproc)" -n 1 clang-tidy-19 -p build/lint --quiet 2> >(grep -v 'warnings\? generated' >&2)
# These are a user's project, built against the LibTorch in .venv, so that tree does not have them.
torch=$(.venv/bin/python -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
torch=${torch%/*}/include
files '*/libtorch/*.cpp' | xargs -P "$(nproc)" -I {} clang-tidy-19 --quiet {} -- -std=c++20 \
  -Iscaler/include -Ikernels/include -isystem "$torch" -isystem "$torch/torch/csrc/api/include"
echo "clang-tidy: no findings"
