// What a piece of a log says, whichever framework wrote it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "scalekeeper/decision.hpp"

namespace scalekeeper::analysis {

enum class Field : std::uint8_t {
  step,   // Counts optimizer steps.
  tick,   // Counts something: steps, micro-batches, or either within an epoch.
  bar,    // A progress bar's position.
  epoch,  // With `tick` and `length`, the epoch's number and length.
  length,
  loss,
  norm,
  scale,   // The scale after the step.
  from,    // The scale before it.
  total,   // Skips since the run began.
  recent,  // Skips since the last such line.
  nans,    // Those of them that had a NaN loss.
  floor,
  fp16,  // Whether it is enabled.
  rank,
  id,   // Tells apart skips that look alike.
  own,  // The version of our own record.
  unused,
};

inline constexpr std::array<std::string_view, 18> field_names{
    "step",  "tick",   "bar",  "epoch", "length", "loss", "norm", "scale", "from",
    "total", "recent", "nans", "floor", "fp16",   "rank", "id",   "own",   "_"};

// What a match means, besides its fields.
enum class Meaning : std::uint8_t {
  // The fields add to the line's record:
  figures,
  filtered_loss,  // Hugging Face's, which logs a NaN loss as 0.
  bar,
  evaluation,  // Plain losses later in the line are not the training loss.
  // Each of these is an event of its own:
  skip,
  numbered_skip,  // `id` is the step's number, so equal lines are surely one skip.
  skip_detail,    // A further line about a skip. It counts only in a log without numbered ones.
  scale_set,
  start,  // Of a run, with a dynamic scale or with one unknown.
  dynamic_scale,
  no_dynamic_scale,
  abort,
  config,  // A DeepSpeed JSON config begins.
};

struct Event {
  Meaning meaning = Meaning::figures;
  Cause cause = Cause::none;  // Of an abort.
  std::uint32_t present = 0;  // A bit for each field.
  std::uint64_t shape = 0;    // Tells one kind of line with a loss from another.
  std::uint64_t line = 0;
  std::uint64_t source = 0;  // A hash of the process's label, where lines have one.
  double time = -1;          // Seconds into the day, for skips that show it.
  std::array<double, field_names.size()> values;

  [[nodiscard]] bool has(Field field) const { return (present & mask(field)) != 0; }
  [[nodiscard]] double operator[](Field field) const {
    return values[static_cast<std::size_t>(field)];
  }

  [[nodiscard]] std::optional<double> get(Field field) const {
    return has(field) ? std::optional((*this)[field]) : std::nullopt;
  }

  void set(Field field, double value) {
    values[static_cast<std::size_t>(field)] = value;
    present |= mask(field);
  }

  [[nodiscard]] bool is_skip() const {
    return meaning >= Meaning::skip && meaning <= Meaning::skip_detail;
  }

  // It shows that the trainer has got further.
  [[nodiscard]] bool is_progress() const {
    return meaning <= Meaning::filtered_loss &&
           (present & (mask(Field::step) | mask(Field::loss) | mask(Field::norm))) != 0;
  }

  static constexpr std::uint32_t mask(Field field) { return 1U << static_cast<unsigned>(field); }
};

}  // namespace scalekeeper::analysis
