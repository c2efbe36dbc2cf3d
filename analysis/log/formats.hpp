// Every line format that is understood. To add one, add a row here and a line to log_test.cpp.
//
// A pattern may match anywhere in a line, but not in the middle of a word, and in any case.
//   a space   any number of blanks
//   =         any blanks, quotes, colons and equals signs, and rows of dots
//   ,         any blanks, quotes, commas and vertical bars
//   ~         an opening brace
//   {field}   a number, nan, inf, true or false
// Its first four characters stand for themselves. Where two patterns match, the first row wins.
#pragma once

#include <array>
#include <string_view>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

struct Format {
  std::string_view pattern;
  Meaning meaning = Meaning::figures;
  Cause cause = Cause::none;
};

// clang-format off
inline constexpr auto formats = std::to_array<Format>({
  // DeepSpeed, and older Megatron and Apex, which share its wording.
  {"overflow! rank {rank} skipping step. attempted loss scale={from}, reducing to {scale}", Meaning::skip},
  {"overflow! rank {rank} skipping step. attempted loss scale={scale}, but hysteresis is {id}", Meaning::skip},
  {"overflow! rank {rank} skipping step", Meaning::skip},
  {"overflow! skipping step. gradients are non-finite", Meaning::skip},
  {"keeping dynamic loss scale at {scale}", Meaning::scale_set},
  {"skipping step. attempted loss scale={from}, reducing to {scale}", Meaning::skip_detail},
  {"reducing dynamic loss scale from {from} to {scale}", Meaning::skip_detail},
  {"grad overflow on iteration={id}", Meaning::numbered_skip},
  {"increasing dynamic loss scale from {from} to {scale}", Meaning::scale_set},
  {"using dynamic loss scale of {scale}", Meaning::scale_set},
  {"setting loss scale from {_} -> {scale}", Meaning::scale_set},
  {"setting loss scale from none -> {scale}", Meaning::scale_set},
  {"using static loss scale of={scale}", Meaning::no_dynamic_scale},
  {"optimizer with static loss scale={scale}", Meaning::no_dynamic_scale},
  {"optimizer with dynamic loss scale", Meaning::dynamic_scale},
  {"current loss scale already at minimum", Meaning::abort, Cause::stuck_at_floor},
  {"step={step}, skipped={total}"},
  {"deepspeedengine configuration", Meaning::start},
  {"json=~", Meaning::config},
  {"fp16_enabled={fp16}"},

  // Megatron.
  {"iteration {step}/ {_} |"},
  {"number of skipped iterations={recent}"},
  {"number of nan iterations={nans}"},
  {"found nan in local forward loss", Meaning::abort, Cause::nonfinite_loss},
  {"found inf in local forward loss", Meaning::abort, Cause::nonfinite_loss},
  {"found nan in local grad norm", Meaning::abort, Cause::nonfinite_gradients},
  {"found inf in local grad norm", Meaning::abort, Cause::nonfinite_gradients},
  {"fp16 ..={fp16}"},
  {"min_loss_scale={floor}"},

  // Apex.
  {"skipping step, loss scaler {id} reducing loss scale to {scale}", Meaning::skip},
  {"skipping step, reducing loss scale to {scale}", Meaning::skip_detail},
  {"gradient overflow, skipping update", Meaning::skip},

  // fairseq.
  {"overflow detected, setting loss scale to={scale}", Meaning::skip},
  {"ignoring gradient, setting loss scale to={scale}", Meaning::skip},
  {"overflow detected, setting scale to to {scale}", Meaning::skip_detail},
  {"minimum loss scale reached ({floor}", Meaning::abort, Cause::stuck_at_floor},
  {"gradients are nan/inf", Meaning::abort, Cause::nonfinite_gradients},
  {"num_updates={step}"},
  {"gnorm={norm}"},

  // The Hugging Face Trainer.
  {"'loss'={loss}", Meaning::filtered_loss},
  {"running training", Meaning::start},

  // scalekeeper's record, and its messages.
  {"scalekeeper={own},step={step},skipped={recent}"},
  {"step {id}: skipped:", Meaning::numbered_skip},
  {"step {id}, optimizer {_}: skipped:", Meaning::numbered_skip},
  {"scale lowered from {from} to {scale}", Meaning::scale_set},
  {"scale raised from {from} to {scale}", Meaning::scale_set},
  {"training failed (nonfinite_loss", Meaning::abort, Cause::nonfinite_loss},
  {"training failed (stuck_at_floor", Meaning::abort, Cause::stuck_at_floor},
  {"training failed (nonfinite_gradients", Meaning::abort, Cause::nonfinite_gradients},
  {"training failed (reduction_overflow", Meaning::abort, Cause::reduction_overflow},

  // Anybody's script.
  {"loss={loss}"},
  {"loss=tensor({loss}"},
  {"loss/tok {loss}"},
  {"train_loss={loss}"},
  {"train/loss={loss}"},
  {"total_loss={loss}"},
  {"step_loss={loss}"},
  {"loss scale={scale}"},
  {"loss_scale={scale}"},
  {"grad norm={norm}"},
  {"grad_norm={norm}"},
  {"global_step={tick}"},
  {"global step={tick}"},
  {"step={tick}"},
  {"steps={tick}"},
  {"iter={tick}"},
  {"iteration={tick}"},
  {"train [{epoch}][{tick}/{length}]"},
  {"epoch={epoch}"},
  {"rank={rank}"},
  {"it/s", Meaning::bar},
  {"s/it", Meaning::bar},
  {"validation", Meaning::evaluation},
  {"valid,loss", Meaning::evaluation},
  {"valid on", Meaning::evaluation},
  {"eval,loss", Meaning::evaluation},
  {"evaluat", Meaning::evaluation},
  {"val loss", Meaning::evaluation},
  {"test,loss", Meaning::evaluation},
  {"test set", Meaning::evaluation},
  {"train_runtime", Meaning::evaluation},
});
// clang-format on

}  // namespace scalekeeper::analysis
