#include "scaler/checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <type_traits>
#include <utility>

#include "scaler/checkpoint_fields.hpp"
#include "scaler/checkpoint_migration.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

constexpr std::string_view format_name = "scalekeeper checkpoint";
constexpr std::uint64_t format_version = 2;
constexpr std::size_t size_limit = std::size_t{1} << 20;  // 64 optimizers need under 200 KiB.
constexpr int depth_limit = 16;

[[noreturn]] void refuse(std::string_view why) {
  throw CheckpointError(fmt::format("cannot restore the checkpoint: {}", why));
}

// A tensor's name need not be UTF-8, which JSON must be. Its bytes are stored as Latin-1.
std::string to_latin1(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xc0 | (byte >> 6));
    text += static_cast<char>(byte & (byte >= 0x80 ? 0xbf : 0x7f));
  }
  return text;
}

std::string from_latin1(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool pair = (text[i] & 0x80) != 0 && i + 1 < text.size();
    bytes += pair ? static_cast<char>(((text[i] & 3) << 6) | (text[i + 1] & 0x3f)) : text[i];
    i += pair ? 1 : 0;
  }
  return bytes;
}

std::uint32_t checksum(const Json& state) {
  const std::string text = state.dump();
  boost::crc_32_type crc;
  crc.process_bytes(text.data(), text.size());
  return crc.checksum();
}

struct Writer {
  Json json = Json::object();

  void field(const char* name, const auto& value, const auto&... /*range*/) { json[name] = value; }
  void field(const char* name, const TensorName& value) { json[name] = to_latin1(value.view()); }
  void group(const char* name, auto& value) { json[name] = of(value); }

  void list(const char* name, auto& values, std::size_t count) {
    json[name] = Json::array();
    for (std::size_t i = 0; i < count; ++i) json[name].push_back(of(values[i]));
  }

  static Json of(auto& value) {
    Writer writer;
    fields::describe(writer, value);
    return std::move(writer.json);
  }
};

class Reader {
 public:
  explicit Reader(const Json& json) : json_(json) {}

  template <class T>
  void field(const char* name, T& value, T low, T high) const {
    const Json& stored = at(name);
    if (!within(stored, low, high)) corrupt(name);
    value = stored.get<T>();
  }

  template <class T>
  void field(const char* name, T& value, T high = std::numeric_limits<T>::max()) const {
    field(name, value, T{}, high);
  }

  void field(const char* name, TensorName& value) const {
    if (!at(name).is_string()) corrupt(name);
    value = TensorName(from_latin1(at(name).get<std::string>()));
  }

  void group(const char* name, auto& value) const { read(at(name), value); }

  void list(const char* name, auto& values, std::size_t count) const {
    if (!at(name).is_array() || at(name).size() != count) corrupt(name);
    for (std::size_t i = 0; i < count; ++i) read(at(name)[i], values[i]);
  }

  [[nodiscard]] const Json& at(const char* name) const {
    if (!json_.contains(name)) corrupt(name);
    return json_[name];
  }

 private:
  static void read(const Json& json, auto& value) {
    const Reader reader(json);
    fields::describe(reader, value);
  }

  template <class T>
  static bool within(const Json& stored, T low, T high) {
    if constexpr (std::is_same_v<T, bool>) {
      return stored.is_boolean();
    } else if constexpr (std::is_enum_v<T>) {
      return within(stored, static_cast<int>(low), static_cast<int>(high));
    } else if constexpr (std::is_floating_point_v<T>) {
      return stored.is_number() && stored.get<double>() >= low && stored.get<double>() <= high;
    } else {
      const auto fits = [&](auto n) {
        return std::cmp_less_equal(low, n) && std::cmp_less_equal(n, high);
      };
      if (stored.is_number_unsigned()) return fits(stored.get<std::uint64_t>());
      return stored.is_number_integer() && fits(stored.get<std::int64_t>());
    }
  }

  [[noreturn]] static void corrupt(const char* name) {
    refuse(fmt::format("it is corrupt, as \"{}\" is missing or out of range", name));
  }

  const Json& json_;
};

Json parse(std::string_view text) {
  if (text.size() > size_limit) refuse("it is larger than 1 MiB, which no checkpoint is");
  const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > depth_limit) refuse("it is not a scalekeeper checkpoint");
    return true;
  };
  Json json = Json::parse(text, shallow, /*allow_exceptions=*/false);
  if (json.is_discarded()) refuse("it is truncated or corrupt, as it is not valid JSON");
  if (!json.contains("format") || json["format"] != format_name) {
    refuse("it is not a scalekeeper checkpoint");
  }
  return json;
}

// With one check, so that every field is there.
Json default_state() {
  Snapshot snapshot;
  snapshot.journal.check_count = 1;
  return Writer::of(snapshot);
}

// What the ranges of single fields cannot say.
bool consistent(const Snapshot& snapshot) {
  const auto& [core, journal] = snapshot;
  const bool failed = core.state == State::failed;
  const bool in_step = journal.check_count > 0;
  const machine::Optimizers known =
      ~machine::Optimizers{0} >> (max_optimizers - journal.optimizers);
  return failed == (core.memory.cause != Cause::none) &&
         core.memory.cause == journal.failure.record.decision.cause && !(failed && in_step) &&
         in_step == (core.memory.outcome != machine::Outcome::unchecked) &&
         std::cmp_equal(std::popcount(journal.checked()), journal.check_count) &&
         ((journal.checked() | core.memory.descending) & ~known) == 0 &&
         (core.memory.blocks_growth & ~core.memory.descending) == 0;
}

}  // namespace

std::string save(const Snapshot& snapshot) {
  Snapshot copy = snapshot;
  const Json state = Writer::of(copy);
  return Json{{"format", format_name},
              {"version", format_version},
              {"crc32", checksum(state)},
              {"state", state}}
      .dump();
}

Snapshot load(std::string_view checkpoint, const Setup& setup) {
  Json json = parse(checkpoint);
  const Reader reader(json);
  std::uint64_t version = 0;
  reader.field("version", version, std::uint64_t{1}, fields::step_limit);
  if (version > format_version) {
    refuse(fmt::format("it has format version {}, and this scalekeeper reads up to {}; upgrade it",
                       version, format_version));
  }
  std::uint32_t expected = 0;
  reader.field("crc32", expected);
  if (checksum(reader.at("state")) != expected) refuse("it is corrupt, as its checksum differs");
  if (version == 1 && !migrate_from_format_1(json["state"], default_state()))
    refuse("it is corrupt, as a field of format 1 is missing or has the wrong type");

  Snapshot snapshot;
  reader.group("state", snapshot);
  if (!consistent(snapshot)) refuse("it is corrupt, as its counters contradict each other");
  adapt(snapshot.core, setup);
  return snapshot;
}

void adapt(Core& core, const Setup& setup) {
  const Policy& policy = setup.policy;
  machine::Memory& memory = core.memory;
  const std::int32_t stored = memory.exponent;
  memory.exponent = std::clamp(stored, policy.min_exponent, policy.max_exponent);
  memory.hysteresis_left = std::min(memory.hysteresis_left, policy.hysteresis);
  memory.descent_start = std::min(memory.descent_start, policy.max_exponent);
  if (memory.exponent != stored) {
    memory.descending = memory.blocks_growth = 0;
    core.measured = estimators::Measured::starting_at(memory.exponent);
  }
  if (policy.scaling != Scaling::dynamic) {
    if (core.state == State::searching) core.state = State::stable;
    if (memory.outcome > machine::Outcome::applied)
      memory.outcome = machine::Outcome::not_the_scale;
    memory.descending = memory.blocks_growth = 0;
  }
  if (memory.exponent != stored && policy.scaling != Scaling::none) {
    setup.notify(0,
                 fmt::format("the config does not allow the earlier scale of {}; using {}",
                             double{power_of_two(stored)}, double{power_of_two(memory.exponent)}));
  }
}

}  // namespace scalekeeper
