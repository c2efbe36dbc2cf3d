// The lines whose exact wording matters. All others are read by vocabulary.hpp.
//
// A pattern is an RE2 expression for a line in lower case, in which each run of digits is one 0.
// It has two shorthands: a space is any number of blanks, and {field} is a number for that field.
// Where two matches overlap, the earlier one wins, and then the earlier row.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

struct Format {
  std::string_view pattern;
  Meaning meaning = Meaning::figures;
  Cause cause = Cause::none;
  std::optional<Field> flag{};  // A match gives this field the value below.
  double flag_value = 1;
};

// clang-format off
inline constexpr auto formats = std::to_array<Format>({
  // DeepSpeed, and older Megatron and Apex, which share its wording.
  {R"(overflow! rank {rank} skipping step\. attempted loss scale: {from}, reducing to {scale})", Meaning::skip},
  {R"(overflow! rank {rank} skipping step\. attempted loss scale: {scale}, but hysteresis is {id})", Meaning::skip},
  {R"(overflow! rank {rank} skipping step)", Meaning::skip},
  {R"(overflow! skipping step\. gradients are non-finite)", Meaning::skip},
  {R"(keeping dynamic loss scale at {scale})", Meaning::scale_set},
  {R"(skipping step\. attempted loss scale: {from}, reducing to {scale})", Meaning::skip_detail},
  {R"(reducing dynamic loss scale from {from} to {scale})", Meaning::skip_detail},
  {R"(no grad overflow for 0)", Meaning::harmless},
  {R"(grad overflow on iteration:? {id})", Meaning::numbered_skip},
  {R"(increasing dynamic loss scale from {from} to {scale})", Meaning::scale_set},
  {R"(using dynamic loss scale of {scale})", Meaning::scale_set},
  {R"(setting loss scale from \S+ -> {scale})", Meaning::scale_set},
  {R"((using|optimizer with) static loss scale( of)?:? {scale})", Meaning::no_dynamic_scale},
  {R"(optimizer with dynamic loss scale)", Meaning::dynamic_scale},
  {R"(current loss scale already at minimum)", Meaning::abort, Cause::stuck_at_floor},
  {R"(\bstep={step}, skipped={total})"},
  {R"(deepspeedengine configuration)", Meaning::start},
  {R"(\bjson = \{)", Meaning::config},

  // Megatron.
  {R"(iteration {step}/ 0 \|)"},
  {R"(number of skipped iterations: {recent})"},
  {R"(number of nan iterations: {nans})"},
  {R"(found (nan|inf) in local forward loss)", Meaning::abort, Cause::nonfinite_loss},
  {R"(found (nan|inf) in local grad norm)", Meaning::abort, Cause::nonfinite_gradients},
  {R"(unscale-and-check-inf)", Meaning::harmless},
  {R"(\bfp{id}(_enabled)? \.\.+ true)", Meaning::figures, Cause::none, Field::fp16, 1},
  {R"(\bfp{id}(_enabled)? \.\.+ false)", Meaning::figures, Cause::none, Field::fp16, 0},

  // Apex.
  {R"(skipping step, loss scaler {id} reducing loss scale to {scale})", Meaning::skip},

  // fairseq.
  {R"((overflow detected|ignoring gradient), setting loss scale to: {scale})", Meaning::skip},
  {R"(overflow detected, setting scale to to {scale})", Meaning::skip_detail},
  {R"(amp: skipping this batch)", Meaning::harmless},
  {R"(minimum loss scale reached \({floor})", Meaning::abort, Cause::stuck_at_floor},

  // PaddlePaddle.
  {R"(found inf or nan, current scale is: {from}, decrease to: {scale}\*{factor})", Meaning::skip},

  // PyTorch's warnings.
  {R"(gradscaler\(args\.\.\.\)` is deprecated.*|= [\w.]*gradscaler\(.*)", Meaning::harmless},
  {R"(skipping the first value of the learning rate)", Meaning::harmless},

  // The Hugging Face Trainer, and settings in general.
  {R"(\* running training \*)", Meaning::start},
  {R"(train_runtime|\b(namespace|\w*arguments|\w+config)\()", Meaning::summary},

  // Keras's checkpoints, and Darknet, which puts the number first.
  {R"(improved from inf\b)", Meaning::harmless},
  {R"({tick}: {loss}, \S+ avg( loss)?, \S+ rate)"},

  // scalekeeper's messages. The rest of such a line is read by these rows alone.
  {R"(step {id}(, optimizer {optimizer})?: skipped: the loss is {loss})", Meaning::numbered_skip, Cause::none, Field::own, 0},
  {R"(step {id}(, optimizer {optimizer})?: skipped:)", Meaning::numbered_skip, Cause::none, Field::own, 0},
  {R"(step {id}(, optimizer {optimizer})?: stalling:)", Meaning::figures, Cause::none, Field::stalling, 1},
  {R"(step {id}(, optimizer {optimizer})?: recovered: the stalling)", Meaning::figures, Cause::none, Field::stalling, 0},
  {R"(step {id}(, optimizer {optimizer})?: diverging:)", Meaning::figures, Cause::none, Field::diverging, 1},
  {R"(step {id}(, optimizer {optimizer})?: recovered: the diverging)", Meaning::figures, Cause::none, Field::diverging, 0},
  {R"(step {id}(, optimizer {optimizer})?: clipped_while_scaled:)", Meaning::figures, Cause::none, Field::clipped, 1},
  {R"(step {id}(, optimizer {optimizer})?: recovered: the clipped_while_scaled)", Meaning::figures, Cause::none, Field::clipped, 0},
  {R"(step {id}: (the \w+ pass (overflowed|made)|an input already|the weight ".*" already|no origin was).*)", Meaning::note},
  {R"(that makes {total} such skips since step {tick})", Meaning::skip_count},
  {R"(such skips( in a row)?, and this is number {total})", Meaning::skip_count},
  {R"(after {total} incurable skip)", Meaning::skip_count},
  {R"(step 0(, optimizer 0)?: (stable: the|searching for|recovered: the|scale_below_one:).*)", Meaning::harmless},
  {R"(scale (lowered|raised) from {from} to {scale})", Meaning::scale_set},
  {R"(scale (kept|held) at {scale})", Meaning::scale_set},
  {R"(scale at its floor \(\w+ is {scale})", Meaning::scale_set},
  {R"(scale fixed at {scale})", Meaning::no_dynamic_scale},
  {R"((step {id}(, optimizer {optimizer})?: )?training failed \(nonfinite_loss)", Meaning::abort, Cause::nonfinite_loss, Field::own, 0},
  {R"((step {id}(, optimizer {optimizer})?: )?training failed \(stuck_at_floor)", Meaning::abort, Cause::stuck_at_floor, Field::own, 0},
  {R"((step {id}(, optimizer {optimizer})?: )?training failed \(nonfinite_gradients)", Meaning::abort, Cause::nonfinite_gradients, Field::own, 0},
  {R"((step {id}(, optimizer {optimizer})?: )?training failed \(reduction_overflow)", Meaning::abort, Cause::reduction_overflow, Field::own, 0},

  // scalekeeper's record. Its other keys are in vocabulary.hpp.
  {R"("scalekeeper": 0, "(origin|rescue).:.*)", Meaning::note},
  {R"("stalling"[],])", Meaning::figures, Cause::none, Field::stalling},
  {R"("diverging"[],])", Meaning::figures, Cause::none, Field::diverging},
  {R"("clipped_while_scaled"[],])", Meaning::figures, Cause::none, Field::clipped},
  {R"("optimizer_did_not_step")", Meaning::figures, Cause::none, Field::unstepped},

  // Counters in brackets, ESPnet's, and progress bars.
  {R"(\[ {epoch}(/ 0)? \] \[ {tick} / {length} \])"},
  {R"({epoch}epoch:train:0-{tick}batch)"},
  {R"(\b{bar}(/0|/\?|it) \[0:0)"},
  {R"(^ {bar}/0 (\[[=.>]|\xe2\x94))"},
  {R"((^|\]) \[ {bar} / 0 \])"},
});
// clang-format on

}  // namespace scalekeeper::analysis
