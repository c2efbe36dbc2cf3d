# shellcheck shell=bash
# Installs and builds things, for the other scripts. They run from the top of the checkout.

library_packages=(g++ cmake ninja-build libboost1.81-dev libfmt-dev libhwy-dev nlohmann-json3-dev)
cli_packages=(libcli11-dev libre2-dev)
test_packages=("${library_packages[@]}" "${cli_packages[@]}" libboost-context1.81-dev libgtest-dev
  libgmock-dev librapidcheck-dev libbenchmark-dev libeigen3-dev libopenmpi-dev openmpi-bin spin git)
clang_packages=(clang-19 libclang-rt-19-dev libomp-19-dev llvm-19)
older_deepspeeds=(0.16.9 0.18.4) # Beside the one in requirements-dev.txt.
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

# Unpacks Debian's sources of the libraries in cmake/libraries.cmake into build/sources. Prints the
# CMake variables that make a build use them, one a line, each after the prefix that is given.
library_sources() {
  local folder=$PWD/build/sources library
  local -A packages=([fmt]=fmtlib [highway]=highway [json]=nlohmann-json3 [cli11]=cli11 [re2]=re2)
  need libboost1.81-dev make perl python3-six unicode-data xz-utils >&2
  if [[ ! -e $folder/boost/boost ]]; then
    echo "Downloading into $folder with apt-get: the sources of ${packages[*]}" >&2
    mkdir -p "$folder"/{boost,lists/partial}
    # shellcheck disable=SC2016  # apt-get expands these.
    apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) main' \
      'Release: bookworm' 'Component: main' | sort -u >"$folder/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update >&2
    for library in "${!packages[@]}"; do
      mkdir -p "$folder/$library"
      (cd "$folder" && "${apt[@]}" source --download-only "${packages[$library]}") >&2
      tar -xf "$folder/${packages[$library]}"_*.orig.tar.?z -C "$folder/$library" --strip-components=1
    done
    # Debian leaves out RE2's generated tables.
    sed -i 's|^_UNICODE_DIR = .*|_UNICODE_DIR = "/usr/share/unicode"|' "$folder/re2/re2/unicode.py"
    PATH=/usr/bin:/bin make -s -C "$folder/re2" REBUILD_TABLES=1 \
      re2/{perl_groups,unicode_casefold,unicode_groups}.cc >&2
    ln -s /usr/include/boost "$folder/boost/boost"
  fi
  for library in boost "${!packages[@]}"; do
    echo "$1FETCHCONTENT_SOURCE_DIR_${library^^}=$folder/$library"
  done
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
  if ! command -v "${CUDACXX:-nvcc}" >/dev/null; then
    echo "There is no nvcc on PATH, so it will have no kernels for a GPU"
    local -x SCALEKEEPER_CUDA=OFF
  fi
  .venv/bin/python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    --config-settings build-dir=build/python \
    --config-settings cmake.define.SCALEKEEPER_PYTHON_EMULATED=ON .
}

run_pytest() { PATH=$PWD/.venv/bin:$PATH .venv/bin/python -m pytest -q "$@"; }

test_python() {
  build_python
  run_pytest tests/python
}

# These download models from the Hugging Face hub.
test_models() {
  build_python
  # Keeping freed memory saves most of the time that a CPU spends on page faults.
  MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 run_pytest tests/models
}

test_frameworks() {
  need "${test_packages[@]}"
  build_python
  run_pytest tests/frameworks
  local version folder
  for version in "${older_deepspeeds[@]}"; do
    folder=$PWD/build/deepspeed-$version
    if [[ ! -d $folder/deepspeed-$version.dist-info ]]; then
      echo "Installing into $folder with pip: deepspeed==$version"
      .venv/bin/python -m pip install --quiet --no-deps --target "$folder" "deepspeed==$version"
    fi
    echo "With DeepSpeed $version:"
    PYTHONPATH=$folder run_pytest tests/frameworks/test_deepspeed{,_models}.py
  done
}
