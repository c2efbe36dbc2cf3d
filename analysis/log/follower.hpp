// Follows a log's events, and works out what the run went through.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <unordered_set>

#include "analysis/log/copies.hpp"
#include "analysis/log/run.hpp"
#include "analysis/log/would_stop.hpp"
#include "scaler/reports/trend.hpp"

namespace scalekeeper::analysis {

class Follower {
 public:
  // Each batch is looked over first, to learn how often the log reports and how many processes do.
  void follow(std::span<const Event> events);
  Run finish() &&;

 private:
  enum class Loss : std::uint8_t { finite, bad, doubtful_zero };

  void calibrate(std::span<const Event> events);
  void take(const Event& event);
  void take_skip(const Event& skip);
  void settle_skip(std::optional<double> from, std::optional<double> to);
  void take_scale_line(const Event& event);
  void take_skip_count(const Event& event);
  void take_warnings(const Event& record);
  void note_told(std::uint64_t step, std::uint64_t count = 1);
  void take_note(const Event& note);
  void take_unread(const Event& event);
  void take_record(const Event& record);
  void take_window(const Event& record, const Window& window, const Position& at);
  void take_trouble_count(const Event& record);
  void take_scale(const Event& record, const Position& at);
  void take_loss(const Event& record, const Position& at);
  void take_norm(const Event& record, const Position& at);
  void take_trends(const Position& at);

  [[nodiscard]] Position numbered(const Event& event) const;
  [[nodiscard]] bool is_warming_up() const;
  [[nodiscard]] bool is_stray_loss(const Event& record);
  [[nodiscard]] bool is_new_launch(const Event& record);
  [[nodiscard]] Loss kind_of(const Event& record, bool has_norm) const;
  [[nodiscard]] bool burst_is_over() const;
  [[nodiscard]] bool is_another_copy(const Event& record);
  [[nodiscard]] bool grew_back(const Event& skip, const Position& at) const;
  void set_scale(double scale, const Position& at);
  void add_skips(const Position& at, std::uint64_t count, std::optional<double> scale_after);
  void add_bad_losses(const Position& at, std::uint64_t count);
  void add_finite_loss(const Event& record, const Position& at);
  void end_bad_losses();
  void note_applied();
  void end_burst();
  void note_scaler_as_guard();
  void restart(const Position& at);

  Run run_;
  Clock clock_;
  Copies copies_;
  FinalTrouble trouble_;
  DivergenceDetector trends_;
  Pace pace_;
  bool calibrated_ = false;
  Position loss_rise_start_;
  Position norm_rise_start_;

  bool skips_have_details_ = false;    // A skip's scales come in a line after it.
  std::optional<Position> open_skip_;  // One whose scales may follow.
  std::uint64_t unchanged_ = 0;        // Skips in a row that left the scale as it was.
  std::uint64_t quiet_ = 0;            // Records since the last skip.
  std::uint64_t least_quiet_ = 0;      // The fewest between two skips of this burst,
  std::uint64_t most_quiet_ = 0;       // and the most.
  std::uint64_t since_abort_ = 0;      // Records.
  bool ends_skipped_ = false;          // The last step of the latest window was skipped.
  bool had_bad_norm_ = false;          // At the latest loss or before it.
  double last_trouble_count_ = 0;
  double scale_in_figures_ = 0;  // The scale when a step's figures last showed one above 0.
  bool norm_varies_ = false;
  double last_norm_ = 0;
  bool has_new_norm_ = false;  // Since the loss before, in this line or in one of its own.
  double most_parts_ = 0;
  InARow zero_losses_;
  std::uint64_t presumed_nans_ = 0;  // The doubtful zeros among the final bad losses.

  // The skips that our scaler's messages or counters have told of.
  struct Told {
    std::deque<std::uint64_t> steps;  // The last few.
    std::uint64_t since = 0;          // The step from which the scaler is counting,
    std::uint64_t count = 0;          // and those of its count that are counted here.
  } told_;

  std::uint64_t usual_shape_ = 0;
  bool keys_vary_ = false;  // The losses are one series, whatever their shapes.
  std::uint64_t other_shape_ = 0;
  std::uint64_t other_shape_count_ = 0;  // Its different losses since one of the usual shape.
  double other_loss_ = 0;
  // The losses in other kinds of line, such as a GAN's second one. Shapes are few.
  struct OtherLoss {
    DivergenceDetector trends;
    Position at;
    std::uint64_t records_before = 0;
  };
  std::map<std::uint64_t, OtherLoss> other_losses_;

  // The counters of the latest loss. Each is -1 if the log does not show it.
  double announced_epoch_ = -1;  // By this line or an earlier one.
  double first_epoch_ = -1;
  double epoch_ = -1;
  double counter_ = -1;
  bool counts_within_epochs_ = false;
  std::uint64_t elapsed_at_last_loss_ = 0;

  // The epoch and step of the latest loss, and who has printed one for it.
  std::pair<double, double> round_{-1, -1};
  std::optional<std::uint64_t> counted_loss_;  // Its bits, if its line had a counter.
  std::uint64_t round_leader_ = 0;
  std::unordered_set<std::uint64_t> round_sources_;
  Span bad_losses_before_round_;
};

}  // namespace scalekeeper::analysis
