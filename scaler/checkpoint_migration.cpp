#include "scaler/checkpoint_migration.hpp"

#include <nlohmann/json.hpp>
#include <utility>

#include "scaler/estimators/level.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

// Fields that format 1 lacks get their defaults. Those that only it has are never read.
void complete(Json& stored, Json defaults) {
  defaults.update(stored, /*merge_objects=*/true);
  stored = std::move(defaults);
}

void migrate_machine(Json& machine) {
  machine["blocks_growth"] = machine.at("owed");
  machine["descent_start"] = machine.at("descending") == 0 ? Json(0) : machine.at("exponent");
}

// What was learned of the gradients carries over, and the baseline starts at the stored scale.
void migrate_estimator(Json& measured, const Json& exponent) {
  const bool has_seen_gradients = measured.at("envelope") != estimators::no_level;
  measured["headroom"] = {{"envelope", measured.at("envelope")},
                          {"limit", measured.at("edge")},
                          {"proven", measured.at("proven")},
                          {"samples", has_seen_gradients ? 1 : 0}};
  measured["baseline"] = {{"exponent", exponent}, {"earned_exponent", exponent}};
}

void migrate_watch(Json& watch) {
  const Json& level = watch.at("loss").at("level");
  watch["loss_history"] = {{"lowest", level}, {"crest", level}, {"earlier", level}};
  watch["skips"] = {{"history", watch.at("skip_history")}, {"stalling", watch.at("stalling")}};
}

}  // namespace

bool migrate_from_format_1(Json& state, const Json& defaults) {
  try {
    migrate_machine(state.at("machine"));
    migrate_estimator(state.at("measured"), state["machine"].at("exponent"));
    state["summary"] = {{"measured", state.at("all_measured")}, {"peak", state.at("peak")}};
    for (const char* part : {"machine", "measured", "summary"})
      complete(state[part], defaults[part]);
    for (Json& watch : state.at("watches")) {
      migrate_watch(watch);
      complete(watch, defaults["watches"][0]);
    }
    for (Json& check : state.at("checks")) complete(check, defaults["checks"][0]);
    if (state.contains("failure")) complete(state["failure"], defaults["checks"][0]);
    return true;
  } catch (const Json::exception&) {
    return false;
  }
}

}  // namespace scalekeeper
