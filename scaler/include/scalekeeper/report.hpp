#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "scalekeeper/config.hpp"
#include "scalekeeper/decision.hpp"
#include "scalekeeper/evidence.hpp"
#include "scalekeeper/origin.hpp"

namespace scalekeeper {

// A healthy run reports nothing above `info`.
enum class Severity : std::uint8_t { info, warning, error };

// Warnings never stop a run, and are withdrawn on recovery.
enum class Warning : std::uint8_t {
  diverging,
  stalling,
  scale_below_one,
  loss_not_finite,
  clipped_while_scaled
};

inline constexpr std::array all_warnings{Warning::diverging, Warning::stalling,
                                         Warning::scale_below_one, Warning::loss_not_finite,
                                         Warning::clipped_while_scaled};

// What a report says happened to the scale.
enum class ScaleMove : std::uint8_t {
  untold,  // No scale is in use, or another report of this step tells of the change.
  fixed,
  kept,
  held,  // By hysteresis.
  at_floor,
  lowered,
  raised,
};

// The series that a `diverging` warning is about.
struct Divergence {
  bool in_loss = false;  // Otherwise in the gradient norm.
  std::uint64_t since_step = 0;
  double usual = 0;
  double now = 0;

  bool operator==(const Divergence&) const = default;
};

// The skips that are not routine, since the run was last free of them.
struct Repeats {
  std::uint64_t count = 0;
  std::uint64_t since_step = 0;

  bool operator==(const Repeats&) const = default;
};

// Something that happened, as a value. Fields that `kind` does not mention keep their defaults.
struct Report {
  enum class Kind : std::uint8_t {
    skip,          // reason, evidence, move, strikes, repeats, is_repetition
    failure,       // The same and cause. It is the report of the last skip.
    scale_change,  // move, on a step with no skip or through set_scale()
    state_change,  // state
    warning,       // warning, and divergence if that is `diverging`
    withdrawal,    // warning
    notice,        // notice
  };

  Kind kind = Kind::notice;
  std::uint64_t step = 0;  // Counted from 1, skipped steps included.
  std::uint32_t optimizer = 0;
  bool several_optimizers = false;
  State state = State::warmup;  // The state that the step began in, or the one a change leads to.
  Scaling scaling = Scaling::dynamic;
  Vocabulary vocabulary = Vocabulary::native;

  Reason reason = Reason::none;
  Cause cause = Cause::none;
  Evidence evidence;
  std::int32_t strikes = 0;  // Skips that count toward `patience`, this one included.
  std::int32_t patience = 0;
  Repeats repeats;  // This one included.
  // It says nothing new, so it is only `info`. The 10th, the 100th and so on sum these up.
  bool is_repetition = false;
  bool origin_sought = false;
  std::optional<Origin> origin;  // Of an incurable skip or a failure, if one was sought and found.

  ScaleMove move = ScaleMove::untold;
  double scale_before = 1;
  double scale_after = 1;
  std::int32_t hysteresis_left = 0;

  Warning warning = Warning::diverging;
  Divergence divergence;
  std::string notice;

  [[nodiscard]] Severity severity() const;

  // One line, which names the step and what to try. Tensor names are quoted and escaped.
  [[nodiscard]] std::string message() const;

  bool operator==(const Report&) const = default;
};

// Receives each report once, in order. It must neither throw nor change the scaler.
using ReportSink = std::function<void(const Report&)>;

// Prints the messages of reports that are at least this severe.
[[nodiscard]] ReportSink log_to_stderr(Severity least = Severity::warning);

// What to try, most likely first.
[[nodiscard]] std::string advice(Cause cause, Vocabulary vocabulary = Vocabulary::native,
                                 Scaling scaling = Scaling::dynamic);
[[nodiscard]] std::string advice(Warning warning);

std::string_view to_string(Warning warning);
std::string_view to_string(Severity severity);
std::string_view to_string(Report::Kind kind);

// No scale can help. Every later step throws it again, until reset() or restore().
class TrainingFailed : public std::runtime_error {
 public:
  explicit TrainingFailed(const Report& report)
      : std::runtime_error(report.message()), report_(report) {}

  [[nodiscard]] Cause cause() const { return report_.cause; }
  [[nodiscard]] const Report& report() const { return report_; }

 private:
  Report report_;
};

// A checkpoint is truncated, corrupt or from a newer version. The scaler is left as it was.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A call came out of order. The scaler is left as it was.
class UsageError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace scalekeeper
