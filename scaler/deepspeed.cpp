#include "scalekeeper/deepspeed.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <utility>

#include "scaler/relaxed_json.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;
using Keys = std::initializer_list<std::string_view>;

// The last keys of each are DeepSpeed's own business, and have their effect there.
const Keys fp16_keys = {"enabled",           "loss_scale", "initial_scale_power",
                        "loss_scale_window", "hysteresis", "consecutive_hysteresis",
                        "min_loss_scale",    "auto_cast",  "fp16_master_weights_and_grads"};
const Keys bf16_keys = {"enabled", "check_grad_overflow", "immediate_grad_update",
                        "bf16_master_weights_and_grads", "bf16_optimizer_states"};

// One object of the config. As in DeepSpeed, a value of "auto" is no value, and a number or a
// truth value may be given as a string.
class Section {
 public:
  Section(const Json& json, std::string prefix) : json_(json), prefix_(std::move(prefix)) {}

  [[nodiscard]] Section section(const char* key) const {
    static const Json empty = Json::object();
    if (has(key) && !json_[key].is_object()) refuse(key, "an object");
    return {has(key) ? json_[key] : empty, fmt::format("{}{}.", prefix_, key)};
  }

  void require_known(Keys known) const {
    for (const auto& [key, value] : json_.items()) {
      if (std::ranges::find(known, key) != known.end()) continue;
      throw ConfigError(fmt::format("{:?} is not a known key; the keys there are {}", prefix_ + key,
                                    fmt::join(known, ", ")));
    }
  }

  [[nodiscard]] bool is_auto(const char* key) const {
    return json_.contains(key) && json_[key] == "auto";
  }

  [[nodiscard]] bool has(const char* key) const {
    return json_.contains(key) && !json_[key].is_null() && !is_auto(key);
  }

  [[nodiscard]] std::optional<std::string> word(const char* key) const {
    if (!has(key)) return std::nullopt;
    std::string text = json_[key].is_string() ? json_[key].get<std::string>() : json_[key].dump();
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
  }

  [[nodiscard]] std::optional<bool> truth(const char* key) const {
    const std::optional<std::string> text = word(key);
    if (!text) return std::nullopt;
    if (text != "true" && text != "false" && text != "1" && text != "0")
      refuse(key, "true or false");
    return text == "true" || text == "1";
  }

  [[nodiscard]] std::optional<double> number(const char* key) const {
    const std::optional<std::string> text = word(key);
    if (!text) return std::nullopt;
    const Json value = Json::parse(text->substr(0, 400), nullptr, /*allow_exceptions=*/false);
    if (!value.is_number()) refuse(key, "a number");
    return value.get<double>();
  }

  [[nodiscard]] std::optional<std::int64_t> integer(const char* key) const {
    const std::optional<double> value = number(key);
    if (!value) return std::nullopt;
    if (std::abs(*value) > 1e15 || *value != std::floor(*value))
      refuse(key, "a whole number of up to 15 digits");
    return static_cast<std::int64_t>(*value);
  }

  [[noreturn]] void refuse(const char* key, std::string_view rule) const {
    const std::string value = json_[key].dump(-1, ' ', /*ensure_ascii=*/true);
    throw ConfigError(
        fmt::format("{}{} is {}, but must be {}", prefix_, key, value.substr(0, 80), rule));
  }

 private:
  const Json& json_;
  std::string prefix_;
};

void read_dynamic_scale(const Section& fp16, Config& config) {
  if (const auto power = fp16.integer("initial_scale_power")) {
    if (std::abs(*power) > 126) fp16.refuse("initial_scale_power", "from -126 to 126");
    config.init_scale = std::ldexp(1, static_cast<int>(*power));
    // DeepSpeed has no ceiling to set, so a start above ours moves it.
    if (*power > 32) config.max_scale = config.init_scale;
  }
  config.min_scale = fp16.number("min_loss_scale");
  config.growth_interval = fp16.integer("loss_scale_window");
  config.hysteresis = fp16.integer("hysteresis");
  config.consecutive_hysteresis = fp16.truth("consecutive_hysteresis");
  if (config.growth_interval || config.hysteresis || config.consecutive_hysteresis) {
    config.growth_interval = config.growth_interval.value_or(1000);
    config.hysteresis = config.hysteresis.value_or(2);
  }
}

void read_fp16(const Section& fp16, DeepSpeedConfig& result) {
  const double fixed = fp16.number("loss_scale").value_or(0);
  if (fixed < 0) fp16.refuse("loss_scale", "0 for a dynamic scale, or above 0 for a fixed one");
  if (fixed == 0) {
    read_dynamic_scale(fp16, result.config);
    return;
  }
  result.config.scaling = Scaling::fixed;
  result.config.init_scale = fixed;
  for (const char* key : {"initial_scale_power", "loss_scale_window", "hysteresis",
                          "consecutive_hysteresis", "min_loss_scale"}) {
    if (!fp16.has(key)) continue;
    result.notices.push_back(
        fmt::format("fp16.{} has no effect, as fp16.loss_scale is not 0", key));
  }
}

void check_reduction(const Section& root, const char* key, std::string_view training,
                     std::string_view fallback, std::vector<std::string>& notices) {
  const std::optional<std::string> given = root.word(key);
  const std::string type = given.value_or(std::string(fallback));
  if (root.is_auto(key) || (type != "fp16" && type != "bf16" && type != "fp32")) {
    root.refuse(key, "fp16, bf16 or fp32");
  }
  if (type == "fp32" || (type == "fp16" && training == "fp16")) return;
  notices.push_back(fmt::format("{} is {}, so {} gradients are reduced in {}, {}; set it to fp32",
                                key, given ? type : "unset", training, type,
                                type == "fp16" ? "where values above 65504 become Inf"
                                               : "which loses precision with each sum"));
}

}  // namespace

DeepSpeedConfig read_deepspeed_config(std::string_view text) {
  const Json json = parse_relaxed_json(text);
  if (!json.is_object()) throw ConfigError("the config must be a JSON object, in braces");
  const Section root(json, "");
  const Section fp16 = root.section("fp16");
  const Section bf16 = root.section(root.has("bf16") ? "bf16" : "bfloat16");
  fp16.require_known(fp16_keys);
  bf16.require_known(bf16_keys);
  const bool in_fp16 = fp16.truth("enabled").value_or(false);
  const bool in_bf16 = bf16.truth("enabled").value_or(false);
  if (in_fp16 && in_bf16)
    throw ConfigError("fp16.enabled and bf16.enabled are both true, but only one may be");

  DeepSpeedConfig result;
  result.config.vocabulary = Vocabulary::deepspeed;
  if (in_fp16) {
    read_fp16(fp16, result);
  } else {
    result.config.scaling = Scaling::none;
  }
  if (!in_fp16 && !in_bf16 && (fp16.is_auto("enabled") || bf16.is_auto("enabled"))) {
    result.notices.emplace_back(
        "\"enabled\" is \"auto\", which means false unless a trainer has filled it in");
  }
  if (bf16.truth("check_grad_overflow") == false && in_bf16) {
    result.notices.emplace_back(
        "bf16.check_grad_overflow is false, but the check never switches off");
  }
  const std::string_view training = in_fp16 ? "fp16" : in_bf16 ? "bf16" : "fp32";
  check_reduction(root, "communication_data_type", training, training, result.notices);
  check_reduction(root, "seq_parallel_communication_data_type", training, "fp32", result.notices);
  validate(result.config);
  return result;
}

}  // namespace scalekeeper
