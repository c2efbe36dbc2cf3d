#!/usr/bin/env bash
# Another project takes scalekeeper in as source, with no CUDA, and runs the manual's examples.
# shellcheck source=tests/scripts/common.sh
source "$(dirname "$0")/common.sh"

snippet() { awk '/^```/ { inside = $0 == "```cpp"; next } inside && !/^#include/' "$source_dir/$1"; }

cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)
add_subdirectory("$source_dir" scalekeeper EXCLUDE_FROM_ALL)
add_executable(trainer main.cpp)
target_link_libraries(trainer PRIVATE scalekeeper::scalekeeper)
END
cat >main.cpp <<END
#include <scalekeeper/scaler.hpp>
#include <vector>
struct Model {
  float weight = 0, gradient = 0;
  float forward(int target) { gradient = weight - target; return gradient * gradient / 2; }
  void backward(float scale) { gradient *= scale; }
  void update() { weight -= gradient / 2; }
  std::vector<scalekeeper::Tensor> gradients() { return {{&gradient, 1}}; }
  std::vector<scalekeeper::Tensor> activations() {
    return {{&weight, 1, scalekeeper::DType::fp32, "hidden"}};
  }
} model;
int main() {
  const std::vector<int> data(50, 3);
$(snippet README.md)
  std::printf("weight %.3f\n", model.weight);
$(snippet docs/nan.md)
  model.weight = NAN;
  return scaler.step(model.forward(3), gradients).apply();
}
END
expect 0 'CUDA back end: OFF' cmake -G Ninja -B build -DSCALEKEEPER_CUDA=OFF
expect 0 'Linking' cmake --build build
expect 0 'weight 3.000' build/trainer
grep -q '"hidden"' out || fail "the message lacks the origin"
