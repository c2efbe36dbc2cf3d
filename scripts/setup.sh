# shellcheck shell=bash
# Installs and builds things, for the other scripts. They run from the top of the checkout.

library_packages=(g++ cmake ninja-build libboost1.81-dev libfmt-dev libhwy-dev nlohmann-json3-dev)
cli_packages=(libcli11-dev libre2-dev)
test_packages=("${library_packages[@]}" "${cli_packages[@]}" libboost-context1.81-dev libgtest-dev
  libgmock-dev librapidcheck-dev libbenchmark-dev libeigen3-dev libopenmpi-dev openmpi-bin spin git)
clang_packages=(clang-19 libclang-rt-19-dev libomp-19-dev llvm-19)
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Installs those of the Debian 12 packages that are missing. SCALEKEEPER_NO_INSTALL=1 skips it.
need() {
  [[ -z ${SCALEKEEPER_NO_INSTALL:-} ]] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Without apt-get, these Debian packages' equivalents are up to you: $*" >&2
    return 0
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing with apt-get: ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_environment NAME PACKAGE...: installs conda-forge's packages into build/conda/NAME.
conda_environment() {
  local prefix=$PWD/build/conda/$1
  shift
  [[ -f $prefix/installed.txt && $(<"$prefix/installed.txt") == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba on PATH, to install from conda-forge: $*" >&2
    return 1
  fi
  echo "Installing into $prefix with micromamba: $*"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/installed.txt"
}

configure() { cmake --log-level=WARNING --preset "$@" >/dev/null; }

build_develop() {
  need "${test_packages[@]}"
  configure develop
  cmake --build --preset develop -j "$jobs" "$@"
}

build_sanitize() {
  need "${test_packages[@]}" "${clang_packages[@]}"
  configure sanitize
  cmake --build --preset sanitize -j "$jobs" "$@"
}

# The tools and peers in .venv, without the package itself.
build_venv() {
  need python3-venv python3-dev
  [[ -x .venv/bin/python ]] || python3 -m venv .venv
  cmp -s requirements-dev.txt .venv/installed.txt && return
  echo "Installing into .venv with pip, several GB in all: $(grep -v '^#' requirements-dev.txt | xargs)"
  .venv/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt
  cp requirements-dev.txt .venv/installed.txt
}

build_python() {
  need "${library_packages[@]}" "${cli_packages[@]}" libboost-context1.81-dev
  build_venv
  echo "Building the package into .venv"
  # Without a card, machine code for one kind is enough to show that it compiles.
  nvidia-smi -L >/dev/null 2>&1 || local -x CUDAARCHS=80-real
  .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    --config-settings build-dir=build/python \
    --config-settings cmake.define.SCALEKEEPER_PYTHON_EMULATED=ON .
}

run_pytest() { PATH=$PWD/.venv/bin:$PATH .venv/bin/python -m pytest -q "$@"; }

test_python() {
  build_python
  run_pytest tests/python
}

test_frameworks() {
  build_python
  run_pytest tests/frameworks
}
