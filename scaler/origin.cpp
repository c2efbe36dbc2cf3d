// The wording of origins and rescues. Nothing here mentions a loss scale, as there may be none.
#include "scalekeeper/origin.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cfloat>

#include "scalekeeper/kernels.hpp"

namespace scalekeeper {
namespace {

using Kind = Origin::Kind;

// Without its quotes, so that a terminal can still follow "file:line".
std::string escaped(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string place(const Origin& origin) {
  if (!origin.module) {
    return origin.tensor.empty() ? "outside the model" : fmt::format("in {:?}", origin.tensor);
  }
  return origin.module->empty() ? "in the model's own code"
                                : fmt::format("in {:?}", *origin.module);
}

std::string details(const Origin& origin) {
  std::string text = escaped(origin.operation);
  if (!origin.source.empty()) text += (text.empty() ? "at " : " at ") + escaped(origin.source);
  if (!text.empty()) text = " (" + text + ")";
  return origin.rank ? fmt::format("{} on rank {}", text, *origin.rank) : text;
}

std::string_view limit(DType dtype) {
  if (dtype == DType::fp16) return "fp16 ends at 65504";
  return dtype == DType::bf16 ? "bf16 ends near 3.4e+38" : "fp32 ends near 3.4e+38";
}

std::string overflow_advice(const Origin& origin) {
  if (origin.dtype == DType::fp32 || origin.magnitude > FLT_MAX) {
    return "That is too large for fp32 too. Bound the operation's input, or resume from an earlier "
           "checkpoint with a lower learning rate.";
  }
  if (origin.dtype == DType::bf16) return "Compute it in fp32, or bound the operation's input.";
  if (origin.phase == Origin::Phase::backward) {
    return "The gradients there are too large. Average the loss instead of summing it, or run that "
           "part in fp32.";
  }
  if (origin.rescue == Origin::Rescue::tried) {
    return "Moving modules to fp32 did not make the step finite, so none was moved.";
  }
  if (origin.rescue == Origin::Rescue::possible) {
    return "To run it in fp32 and train on, add rescue=True beside model=: "
           "GradScaler(..., model=model, rescue=True).";
  }
  return "Compute it in fp32, or train in bf16.";
}

}  // namespace

std::string Origin::message() const {
  const std::string where = place(*this) + details(*this);
  switch (kind) {
    case Kind::overflow:
      return fmt::format(
          "The {} pass overflowed {}{}.", to_string(phase), where,
          magnitude ? fmt::format(": values reach {:.6g}, and {}", *magnitude, limit(dtype)) : "");
    case Kind::invalid:
      return fmt::format("The {} pass made a value that is not finite in any type {}.",
                         to_string(phase), where);
    case Kind::input:
      return fmt::format("An input already held Inf or NaN when it was used {}.", where);
    case Kind::weight:
      break;
  }
  return fmt::format("The weight {:?} already held Inf or NaN when it was used{}.", tensor,
                     details(*this));
}

std::string Origin::advice() const {
  switch (kind) {
    case Kind::overflow:
      return overflow_advice(*this);
    case Kind::invalid:
      return phase == Phase::forward
                 ? "fp32 cannot cure that. Look there for a fully masked row, a batch with no "
                   "labels, a division by zero, or the log or root of a negative number."
                 : "fp32 cannot cure that. The derivative there is infinite, as that of sqrt(0) "
                   "or log(0) is: add a small epsilon, or clamp the input.";
    case Kind::input:
      return "Check the data and its preprocessing.";
    case Kind::weight:
      break;
  }
  return "Check how it was initialized or loaded, or resume from an earlier checkpoint.";
}

std::optional<Origin> first_not_finite(Tensors tensors, Origin::Phase phase) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Census census = cpu::census(tensors.subspan(i, 1));
    if (census.offenders() == 0) continue;
    Origin origin;
    origin.tensor = tensors[i].name.empty() ? fmt::format("tensor {}", i) : tensors[i].name;
    origin.phase = phase;
    origin.dtype = tensors[i].dtype;
    origin.kind = census.nan == census.offenders() ? Kind::invalid : Kind::overflow;
    return origin;
  }
  return std::nullopt;
}

std::string search_message(std::uint64_t step, const std::optional<Origin>& found, bool replayed) {
  if (found) return fmt::format("step {}: {} {}", step, found->message(), found->advice());
  return fmt::format(
      "step {}: No origin was found for its Inf or NaN. {}", step,
      replayed ? "A replay of the model did not show it: check the labels, the loss and any "
                 "code outside the model's modules."
               : "The steps traced since did not show it. With replay=True, the bad batch itself "
                 "is searched.");
}

std::string rescue_message(std::uint64_t step, const Origin& origin,
                           std::span<const std::string> modules) {
  const bool whole = std::ranges::any_of(modules, &std::string::empty);
  return fmt::format("step {}: {} Training goes on, with {} in fp32.", step, origin.message(),
                     whole ? "the whole model" : fmt::format("{:?}", fmt::join(modules, ", ")));
}

std::string_view to_string(Origin::Phase phase) {
  return phase == Origin::Phase::forward ? "forward" : "backward";
}

std::string_view to_string(Origin::Kind kind) {
  constexpr std::array<std::string_view, 4> names{"overflow", "invalid", "input", "weight"};
  return names.at(static_cast<std::size_t>(kind));
}

}  // namespace scalekeeper
