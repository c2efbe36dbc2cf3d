// Where in a log and in a run something happened.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

struct Position {
  std::uint64_t line = 0;
  std::optional<std::uint64_t> step;  // Only roughly, for a line that shows none.
  double x = 0;                       // The step, made to grow across epochs.
};

struct Quote {
  Position at;
  std::string text;
  std::uint64_t records_before = 0;
};

// Follows the best of the counters that a log shows.
class Clock {
 public:
  void read(const Event& record) {
    if (record.has(Field::step)) {
      set(Field::step, record[Field::step]);
    } else if (record.has(Field::tick) && record.is_progress()) {
      const double earlier_epochs = record.has(Field::length) && record.has(Field::epoch)
                                        ? record[Field::epoch] * record[Field::length]
                                        : 0;
      set(Field::tick, record[Field::tick] + earlier_epochs);
    } else if (record.has(Field::bar) && (record[Field::bar] > 0 || !now_.step)) {
      set(Field::bar, record[Field::bar]);
    }
  }

  [[nodiscard]] Position at(const Event& event) const { return {event.line, now_.step, now_.x}; }

  // The steps that the log has covered, over all its epochs and launches.
  [[nodiscard]] std::uint64_t elapsed() const { return elapsed_; }

  // A skip that shows no step is the next one after what is known.
  Position next_skip(const Event& event) {
    ++skips_since_;
    if (!now_.step) return {event.line, std::nullopt, static_cast<double>(skips_since_)};
    return {event.line, *now_.step + skips_since_, now_.x + static_cast<double>(skips_since_)};
  }

 private:
  void set(Field counter, double value) {
    const auto worth = [](Field field) {
      return field == Field::step ? 3 : field == Field::tick ? 2 : 1;
    };
    if (now_.step && worth(counter) < worth(counter_)) return;
    const auto step = static_cast<std::uint64_t>(std::min(value, 1e15));
    const bool is_same_counter = std::exchange(counter_, counter) == counter;
    if (!is_same_counter || counter == Field::step) {
      offset_ = 0;
    } else if (counter == Field::tick && now_.step > step) {
      offset_ = now_.x;
    }
    if (now_.step && is_same_counter) elapsed_ += step >= *now_.step ? step - *now_.step : 1;
    if (now_.step != step) skips_since_ = 0;
    now_ = {0, step, offset_ + static_cast<double>(step)};
  }

  Position now_;
  Field counter_ = Field::bar;
  double offset_ = 0;
  std::uint64_t elapsed_ = 0;
  std::uint64_t skips_since_ = 0;
};

}  // namespace scalekeeper::analysis
