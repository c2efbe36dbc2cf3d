FROM gcr.io/oss-fuzz-base/base-builder:ubuntu-24-04
RUN apt-get update && apt-get install -y --no-install-recommends \
    ninja-build libboost-dev libboost-context-dev libfmt-dev libhwy-dev nlohmann-json3-dev \
    libcli11-dev libre2-dev libgtest-dev libgmock-dev librapidcheck-dev libomp-dev libstdc++-13-dev spin \
    patchelf zip
COPY . $SRC/scalekeeper
WORKDIR $SRC/scalekeeper
COPY .clusterfuzzlite/build.sh $SRC/
