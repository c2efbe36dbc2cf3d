// Where an Inf or NaN arose, and the words for it. The Python package finds origins by tracing. A
// C++ trainer fills one in, or has first_not_finite() pick it from tensors that it names.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper {

struct Origin {
  enum class Phase : std::uint8_t { forward, backward };

  enum class Kind : std::uint8_t {
    overflow,  // Finite in a wider type.
    invalid,   // Not finite in any type, as 0/0 is.
    input,     // Not finite on entering the model.
    weight,    // A parameter or buffer is not finite.
  };

  // What the Python package's `rescue=True` can do about it.
  enum class Rescue : std::uint8_t { unavailable, possible, tried };

  // The innermost module's name: empty for the model itself, and none outside the model.
  std::optional<std::string> module;
  std::string operation;  // Empty if unknown, as the next two are.
  std::string source;     // "file:line"
  std::string tensor;     // The name of a weight, or of a tensor that the trainer named.
  Phase phase = Phase::forward;
  Kind kind = Kind::invalid;
  DType dtype = DType::fp16;          // The type that overflowed.
  std::optional<double> magnitude;    // Of an overflow: the true largest value.
  std::optional<std::uint32_t> rank;  // In a job of several ranks.
  Rescue rescue = Rescue::unavailable;

  // One sentence on what happened and where. Names are quoted and escaped.
  [[nodiscard]] std::string message() const;
  // What to try.
  [[nodiscard]] std::string advice() const;

  bool operator==(const Origin&) const = default;
};

// Asked where the Inf or NaN arose, as a skip that no scale can cure is reported. It must neither
// throw nor use the scaler.
using OriginFinder = std::function<std::optional<Origin>()>;

// The first of `tensors` that holds an Inf or NaN. Give them in host memory, named, and in the
// order in which the pass computed them. An Inf counts as an overflow, and NaN alone as invalid.
[[nodiscard]] std::optional<Origin> first_not_finite(Tensors tensors,
                                                     Origin::Phase phase = Origin::Phase::forward);

// The outcome of a search for the origin of the skip at `step`, with advice.
[[nodiscard]] std::string search_message(std::uint64_t step, const std::optional<Origin>& found,
                                         bool replayed);

// Tells that `modules` were moved to fp32 after the skip at `step`.
[[nodiscard]] std::string rescue_message(std::uint64_t step, const Origin& origin,
                                         std::span<const std::string> modules);

std::string_view to_string(Origin::Phase phase);
std::string_view to_string(Origin::Kind kind);

}  // namespace scalekeeper
