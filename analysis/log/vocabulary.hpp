// The words that trainers use for the same few things, whatever the format around them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

// What the key of a value names.
struct Role {
  enum class Kind : std::uint8_t {
    unknown,
    figure,      // It gives `field`.
    evaluation,  // Its value does not matter, even if it is NaN.
    unrelated,   // It only sounds important, as `logit_scale` and `best_loss` do.
  };

  // The lowest priority. Such a key gives the exponential of the loss.
  static constexpr int of_perplexity = -2;
  static constexpr int of_whole_loss = 2;

  Kind kind = Kind::unknown;
  Field field = Field::loss;
  int priority = 0;  // Of a line's keys for one field, the first of the highest priority is used.

  [[nodiscard]] bool gives(Field wanted) const { return kind == Kind::figure && field == wanted; }
};

// The key in lower case, with a dot between the parts of a name and a space between names:
// "avg trainLoss_step" becomes "avg train.loss.step".
std::string normal_key(std::string_view key);

Role role_of(const std::string& normal);
// What an evaluation's key would name in training: "val.loss" gives the role of "loss".
Role role_in_training(const std::string& normal);
// In our own record, `step` counts optimizer steps and `skipped` is exact.
std::optional<Role> role_in_record(const std::string& normal);

// Whether a loss's key is that of a mean over several steps.
bool names_a_mean(const std::string& normal);

// Whether an outline could hold anything that is read at all.
bool is_worth_reading(std::string_view text);

// Whether these whole words could change how the rest of their line is read. They come
// with the characters before and after them.
bool may_change_the_reading(std::string_view words);

// Whether a name in mixed case has a word for trouble in it.
bool names_trouble(std::string_view text);

// The functions below take an outline in lower case.

// Whether the last word of the text that tells training from evaluation says evaluation.
// The words of a quoted prompt or answer do not count.
std::optional<bool> turns_to_evaluation(std::string_view text);

// NaN, Inf, an overflow, a skip, a scale or a crash.
bool speaks_of_trouble(std::string_view text);

// What a sentence in a trainer's own words says.
struct Statement {
  bool bad_loss = false;
  bool bad_gradients = false;
  bool skipped = false;
  bool may_be_many = false;  // It is not about one step, or not only.
  Cause stopped = Cause::none;
  // Where in the text the scales before and after a change are.
  std::optional<std::size_t> scale_from;
  std::optional<std::size_t> scale_to;
  bool scale_fell = false;
};

// `known` has what the line's figures say, as in "loss: nan, skipping this batch".
Statement read_sentence(std::string_view text, Statement known);

}  // namespace scalekeeper::analysis
