// Follows a log's events, and works out what the run went through.
#pragma once

#include <span>
#include <unordered_set>

#include "analysis/log/copies.hpp"
#include "analysis/log/run.hpp"
#include "scalekeeper/scaler.hpp"
#include "scaler/reports/trend.hpp"

namespace scalekeeper::analysis {

class Follower {
 public:
  Follower();

  // Each batch is looked over first, to learn how often the log reports and how many processes do.
  void follow(std::span<const Event> events);
  Run finish() &&;

 private:
  void calibrate(std::span<const Event> events);
  void take(const Event& event);
  void take_skip(const Event& skip);
  void settle_skip(std::optional<double> from, std::optional<double> to);
  void take_record(const Event& record);
  void take_window(const Event& record, const Window& window, const Position& at);
  void take_loss(const Event& record, const Position& at);
  void take_norm(const Event& record, const Position& at);
  void take_trends(const Position& at);

  [[nodiscard]] bool is_stray_loss(const Event& record);
  [[nodiscard]] bool is_rerun(const Event& record, const Position& before) const;
  [[nodiscard]] bool is_another_copy(const Event& record);
  [[nodiscard]] bool grew_back(const Event& skip, const Position& at) const;
  void set_scale(double scale, const Position& at);
  void add_skips(const Position& at, std::uint64_t count, std::optional<double> scale_after);
  void add_bad_losses(const Position& at, std::uint64_t count);
  void strike(const Position& at, std::uint64_t count, Loss loss);
  void note_applied();
  void end_burst();
  void restart(const Position& at);

  Run run_;
  Clock clock_;
  Copies copies_;
  Scaler referee_;  // Held at its floor, it is told of each skip that no scale could cure.
  bool referee_has_strikes_ = false;
  DivergenceDetector trends_;
  Pace pace_;
  bool calibrated_ = false;
  Position loss_rise_start_;
  Position norm_rise_start_;

  bool numbered_skips_ = false;
  std::optional<Position> open_skip_;  // A numbered one, whose scales may follow.
  std::uint64_t unchanged_ = 0;        // Skips in a row that left the scale as it was.
  std::uint64_t quiet_ = 0;            // Records since the last skip.
  std::uint64_t usual_quiet_ = 0;      // The most between two skips of this burst.
  std::uint64_t unjudged_ = 0;         // Skips since the last loss, which that may yet explain.
  std::uint64_t since_abort_ = 0;      // Records.
  std::uint64_t bad_norms_ = 0;        // Records in a row.
  bool ends_skipped_ = false;          // The last step of the latest window was skipped.
  std::uint64_t usual_shape_ = 0;
  std::uint64_t last_shape_ = 0;
  std::uint64_t shape_run_ = 0;  // Losses in a row of that shape.
  // The epoch and step of the latest loss, and who has printed one for it.
  std::pair<std::optional<double>, std::optional<double>> round_;
  std::unordered_set<std::uint64_t> round_sources_;
  Span bad_losses_before_round_;
};

}  // namespace scalekeeper::analysis
