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
  loss,
  norm,
  tick,    // Counts something: steps, micro-batches, or either within an epoch.
  step,    // Counts optimizer steps.
  bar,     // A progress bar's position.
  epoch,   // It may have a fraction.
  length,  // The ticks in an epoch.
  scale,   // The scale after the step.
  from,    // The scale before it.
  total,   // Skips since the run began.
  recent,  // Skips since the last such line.
  nans,    // Those of them that had a NaN loss.
  floor,
  fp16,  // Whether it is enabled.
  rank,
  id,   // Tells apart skips that look alike.
  own,  // The version of our own record, or 0 for one of our messages.
  optimizer,
  stalling,  // Whether each of these warnings of our scaler stands.
  diverging,
  clipped,
  rate,       // The Hugging Face Trainer's learning rate.
  no_loss,    // The loss is null or its cell is empty.
  trouble,    // A counter of skips or NaNs whose exact meaning is unknown.
  factor,     // What `scale` is still to be multiplied by.
  log_scale,  // The base-2 logarithm of `scale`.
  parts,      // How many were added to the first part of the loss, not counting zeros.
  unstepped,  // Our record's step was sound, but its optimizer raised or was never called.
  eval_loss,
  no_norm,   // As `no_loss`, of the norm.
  bad_mean,  // A mean of the loss is not finite, though the loss of this step is.
};

inline constexpr auto field_names = std::to_array<std::string_view>(
    {"loss",   "norm",      "tick",     "step",      "bar",       "epoch",   "length",  "scale",
     "from",   "total",     "recent",   "nans",      "floor",     "fp16",    "rank",    "id",
     "own",    "optimizer", "stalling", "diverging", "clipped",   "rate",    "no_loss", "trouble",
     "factor", "log_scale", "parts",    "unstepped", "eval_loss", "no_norm", "bad_mean"});

// What a piece of a line means, besides its fields.
enum class Meaning : std::uint8_t {
  // These add to the line's figures:
  figures,
  harmless,  // It only sounds like trouble.
  summary,   // The rest of the line holds settings or totals, not the figures of a step.
  // Each of these is an event of its own:
  skip,
  numbered_skip,  // `id` is the step's number, so equal lines are surely one skip.
  skip_detail,    // The scale fell. That is a skip, unless the skip had a line of its own.
  skip_count,     // Ours: `total` skips since step `tick`, or else in a row. Most had no line.
  scale_set,
  start,  // Of a run, with a dynamic scale or with one unknown.
  dynamic_scale,
  no_dynamic_scale,
  abort,
  config,              // A DeepSpeed JSON config begins.
  evaluation_heading,  // The next line may hold the figures of an evaluation.
  note,                // An origin or a rescue, in our own record or messages.
  unread,              // The line speaks of trouble, and was not understood.
};

// NOLINTNEXTLINE(*-member-init): clearing `values` would take a tenth of a long log's time.
struct Event {
  Event() {}  // NOLINT(modernize-use-equals-default)

  Meaning meaning = Meaning::figures;
  Cause cause = Cause::none;  // Of an abort.
  std::uint32_t present = 0;  // A bit for each field.
  std::uint64_t shape = 0;    // Tells one kind of line with a loss from another.
  std::uint64_t line = 0;
  std::uint64_t source = 0;  // A hash of the process's label, where lines have one.
  double time = -1;          // Seconds into the day, for skips that show it.
  std::string_view text;     // The line, if it may have to be quoted.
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

  [[nodiscard]] bool has_counter() const {
    return (present & (mask(Field::step) | mask(Field::tick) | mask(Field::bar))) != 0;
  }

  // It shows that the trainer has got further.
  [[nodiscard]] bool is_progress() const {
    return meaning == Meaning::figures &&
           (present & (mask(Field::step) | mask(Field::loss) | mask(Field::norm))) != 0;
  }

  static constexpr std::uint32_t mask(Field field) { return 1U << static_cast<unsigned>(field); }
};

}  // namespace scalekeeper::analysis
