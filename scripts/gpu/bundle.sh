#!/usr/bin/env bash
# usage: bundle.sh DIR [PYTHON]
# Fills DIR with every GPU check and timing, built and ready for a machine with no network.
# The extension is built for PYTHON, which is Python 3.12 from conda-forge by default.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source scripts/setup.sh

limit_mb=45
bundle=$(cd "${CALLER_DIR:-.}" && realpath -m -- "$1")
if [[ -e $bundle && ! -f $bundle/.scalekeeper-bundle && -n $(ls -A "$bundle") ]]; then
  echo "$bundle is neither empty nor an earlier bundle; name a new folder" >&2
  exit 2
fi

need "${test_packages[@]}"
build_venv
python=${2:-$PWD/build/conda/python3.12/bin/python}
[[ -n ${2:-} ]] || conda_environment python3.12 python=3.12
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
tree=build/bundle-$version

# shellcheck disable=SC2016  # The loader expands $ORIGIN.
configure develop -B "$tree" -DSCALEKEEPER_CUDA=ON -DSCALEKEEPER_PYTHON=ON \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)" \
  -DSKBUILD_SCRIPTS_DIR=bin -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH='$ORIGIN/../lib'
# An example that needs a library which this machine lacks has no target.
examples=()
for source in examples/*.cu; do
  name=$(basename "$source" .cu)
  if ninja -C "$tree" -t query "$name" >/dev/null 2>&1; then examples+=("$name"); fi
done
programs=(cpu_tests gpu_tests gpu_bench "${examples[@]}")
cmake --build "$tree" -j "$jobs" --target _native scalekeeper_cli "${programs[@]}"

if [[ ! -d $tree/test_tools ]]; then
  .venv/bin/python -m pip --python "$python" install --quiet --no-compile \
    --target "$tree/test_tools" pytest hypothesis
fi

mkdir -p "$bundle"
find "$bundle" -mindepth 1 -delete
touch "$bundle/.scalekeeper-bundle"
mkdir "$bundle/lib"
cmake --install "$tree" --prefix "$bundle" --strip >/dev/null
for program in "${programs[@]}"; do strip -o "$bundle/bin/$program" "$tree/bin/$program"; done
# The C and C++ runtimes are the other machine's, and NCCL is its PyTorch's.
ldd "$bundle"/bin/* "$bundle"/scalekeeper/*.so |
  awk '$3 ~ /^\// && $1 !~ /^lib(c|dl|gcc_s|m|nccl|pthread|rt|stdc\+\+)\.so/ { print $3 }' |
  sort -u | xargs -r cp -L -t "$bundle/lib"

sources() { git ls-files -z --cached --others --exclude-standard "$@"; }
copy_to() { tar --null --ignore-failed-read -T - -c | tar -x -C "$1" "${@:2}"; }
sources python/scalekeeper | copy_to "$bundle" --strip-components=1
sources tests/python tests/data examples docs README.md pyproject.toml 'bench/*.py' \
  ':!tests/data/traces' ':!tests/data/held_out' ':!tests/data/pretrained' | copy_to "$bundle"
cp -r "$tree/test_tools" "$bundle"
cp scripts/gpu/run.py "$bundle/run"
cp scripts/gpu/first_steps.py "$bundle"
echo "scalekeeper $(git describe --always --dirty), built for Python $version" >"$bundle/BUILD"

size_mb=$(du -sm --apparent-size "$bundle" | cut -f1)
if ((size_mb > limit_mb)); then
  echo "$bundle has $size_mb MB, above the limit of $limit_mb; name fewer cards in CUDAARCHS" >&2
  exit 1
fi
echo "$bundle has $size_mb MB. Copy it to the GPU's machine, and there: ./run checks; ./run timings"
