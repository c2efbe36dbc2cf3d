// What a scaler is told about one optimizer's step. All of it is trivially copyable, so ranks can
// exchange it as bytes.
#pragma once

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "scalekeeper/census.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper {

enum class LossStatus : std::uint8_t { unknown, finite, inf, nan };  // Worst last.

// The unscaled losses of a step: none, one, or those of several micro-batches or ranks.
struct Loss {
  double sum = 0;  // Of the finite ones.
  std::uint32_t count = 0;
  std::uint32_t rank = 0;  // The lowest rank that has the worst status.
  LossStatus status = LossStatus::unknown;

  constexpr Loss() = default;

  SCALEKEEPER_HD constexpr Loss(double value) {  // NOLINT(*-explicit-*)
    if (value >= -DBL_MAX && value <= DBL_MAX) {
      sum = clamped<double>(value, -FLT_MAX, FLT_MAX);  // So that sums stay finite.
      count = 1;
      status = LossStatus::finite;
    } else {
      status = value > 0 || value < 0 ? LossStatus::inf : LossStatus::nan;
    }
  }

  [[nodiscard]] SCALEKEEPER_HD constexpr bool bad() const { return status > LossStatus::finite; }

  bool operator==(const Loss&) const = default;
};

[[nodiscard]] SCALEKEEPER_HD constexpr Loss merge(const Loss& a, const Loss& b) {
  Loss both = a.status > b.status || (a.status == b.status && a.rank < b.rank) ? a : b;
  both.sum = a.sum + b.sum;
  both.count = a.count + b.count;
  return both;
}

// How the gradients of several ranks relate.
enum class Layout : std::uint8_t {
  shards,    // Each rank holds a part, so the figures add.
  replicas,  // Each rank holds a copy, which counts once.
};

// The part of the evidence that a decision depends on. The GPU works with this.
struct Findings {
  Census census;  // Of the gradients as the backward pass left them, still scaled.
  Loss loss;
  std::uint32_t ranks = 1;
  bool measured = true;   // False when only `flagged` is known.
  bool flagged = false;   // The caller found an overflow by its own means.
  bool unscaled = false;  // The gradients have since been unscaled, so only clipping remains.
  bool finite_before_reduction = false;
  // The ranks of this job do not merge their findings, and their losses may differ. The loss then
  // appears in messages and names a failure's cause, but decides nothing.
  bool loss_is_local = false;
  // A skipped step's Inf or NaN gradients were still there when the next backward pass began.
  bool never_cleared = false;

  bool operator==(const Findings&) const = default;
};

[[nodiscard]] SCALEKEEPER_HD constexpr Findings merge(const Findings& a, const Findings& b,
                                                      Layout layout) {
  return {.census = layout == Layout::shards ? merge(a.census, b.census)
                                             : merge_replicas(a.census, b.census),
          .loss = merge(a.loss, b.loss),
          .ranks = a.ranks + b.ranks,
          .measured = a.measured && b.measured,
          .flagged = a.flagged || b.flagged,
          .unscaled = a.unscaled && b.unscaled,
          .finite_before_reduction = a.finite_before_reduction && b.finite_before_reduction,
          .loss_is_local = a.loss_is_local || b.loss_is_local,
          .never_cleared = a.never_cleared || b.never_cleared};
}

// Marks findings as those of `rank`, so that a report can name it after a merge.
SCALEKEEPER_HD constexpr void set_rank(Findings& findings, std::uint32_t rank) {
  findings.loss.rank = rank;
  if (findings.census.first.known()) findings.census.first.rank = rank;
}

// A tensor's name, held by value. A longer one keeps its end, where names differ.
class TensorName {
 public:
  constexpr TensorName() = default;
  explicit TensorName(std::string_view name) : TensorName(name.data(), name.size()) {}

  SCALEKEEPER_HD TensorName(const char* name, std::size_t size)
      : size_(static_cast<std::uint8_t>(lesser(size, sizeof text_))) {
    for (std::size_t i = 0; i < size_; ++i) {
      text_[i] = size > size_ && i < 3 ? '.' : name[size - size_ + i];
    }
  }

  [[nodiscard]] std::string_view view() const { return {text_, size_}; }

  bool operator==(const TensorName&) const = default;

 private:
  char text_[159] = {};  // NOLINT(*-c-arrays): std::array is host code
  std::uint8_t size_ = 0;
};

struct Evidence {
  Findings findings;
  TensorName offender;  // The tensor that `findings.census.first` lies in.

  // From a census that was taken over `gradients`, which are needed only for their names.
  [[nodiscard]] static Evidence of(Loss loss, const Census& census, Tensors gradients = {});

  // From an overflow check of the caller's own, which must cover the unscaled values too.
  [[nodiscard]] static Evidence of_flag(bool overflow, Loss loss = {});

  Evidence& on_rank(std::uint32_t rank);

  // Adds the census from before the all-reduce, so that an overflow in it is reported as such.
  Evidence& before_reduction(const Census& census);

  bool operator==(const Evidence&) const = default;
};

// Every rank that merges the same evidence in the same order gets the same bits.
[[nodiscard]] Evidence merge(std::span<const Evidence> of_ranks, Layout layout);

}  // namespace scalekeeper
