#!/usr/bin/env bash
# usage: wheel.sh [PYTHON_VERSION...]
# Builds manylinux_2_28 wheels into dist/. The one for 3.12 has the stable ABI, and serves later
# Pythons too.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

platform=manylinux_2_28_x86_64
versions=("$@")
(($#)) || versions=(3.10 3.11 3.12)
for version in "${versions[@]}"; do
  if [[ ! $version =~ ^3\.1[012]$ ]]; then
    echo "the version is '$version', but must be 3.10, 3.11 or 3.12, whose wheel serves later ones" >&2
    exit 2
  fi
done

# CUDA 12 still has code for sm_60 and sm_70, and runs on drivers from 525 on.
need cmake ninja-build python3-venv
conda_environment toolchain cuda-nvcc=12.9 cuda-cudart-static=12.9 gxx_linux-64=12 sysroot_linux-64=2.28
toolchain=$PWD/build/conda/toolchain
export CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++ CUDACXX=$toolchain/bin/nvcc
export CUDAHOSTCXX=$CXX CUDAToolkit_ROOT=$toolchain/targets/x86_64-linux
unset CUDAARCHS

tools=$PWD/build/wheel/tools
[[ -x $tools/bin/python ]] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet auditwheel abi3audit patchelf wheel

# Debian's own builds of the libraries need a newer glibc, so they are compiled here.
library_sources "" >build/wheel/copies.txt
mapfile -t copies <build/wheel/copies.txt
settings=(SCALEKEEPER_CUDA=ON SCALEKEEPER_FETCH_ALL=ON "${copies[@]}"
  # The platform's C++ runtime is older than C++20, and its libgcc has no fp16 conversions.
  "CMAKE_CXX_STANDARD_LIBRARIES=-static-libstdc++ -lgcc -ldl"
  # If the tool needed a library, auditwheel would hide it behind a script that fails after
  # `pip install --user`.
  "CMAKE_EXE_LINKER_FLAGS_RELEASE=-Wl,--as-needed,--whole-archive,-l:libgomp.a,--no-whole-archive")

rm -rf build/wheel/{plain,repaired,unpacked}
for version in "${versions[@]}"; do
  conda_environment "python$version" "python=$version"
  echo "Building the wheel for Python $version"
  "$tools/bin/pip" --python "build/conda/python$version/bin/python" wheel --quiet --no-deps \
    --wheel-dir build/wheel/plain --config-settings build-dir=build/wheel/tree \
    "${settings[@]/#/--config-settings=cmake.define.}" .
done
# conda's compiler makes every program search the toolchain's folder for libraries.
for wheel in build/wheel/plain/*.whl; do
  unpacked=build/wheel/unpacked/${wheel##*/}
  "$tools/bin/wheel" unpack --dest "$unpacked" "$wheel" >/dev/null
  "$tools/bin/patchelf" --remove-rpath "$unpacked"/*/*.data/scripts/scalekeeper
  "$tools/bin/wheel" pack --dest-dir build/wheel/plain "$unpacked"/* >/dev/null
done
PATH=$tools/bin:$PATH auditwheel repair --plat "$platform" --only-plat --ldpaths "$toolchain/lib" \
  --wheel-dir build/wheel/repaired build/wheel/plain/*.whl
mkdir -p dist
for wheel in build/wheel/repaired/*.whl; do
  [[ $wheel != *-abi3-* ]] || "$tools/bin/abi3audit" --strict "$wheel"
  cp -v "$wheel" dist/
done
