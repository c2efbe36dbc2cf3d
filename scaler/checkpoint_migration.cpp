#include "scaler/checkpoint_migration.hpp"

#include <nlohmann/json.hpp>

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

void migrate_check(Json& check) {
  Json& findings = check.at("findings");
  findings["loss_is_local"] = false;
  findings["never_cleared"] = false;
}

void migrate_machine(Json& machine) {
  machine["descent_start"] = machine.at("descending") == 0 ? Json(0) : machine.at("exponent");
  machine["repairs"] = 0;
}

}  // namespace

bool migrate_from_format_1(Json& state) {
  try {
    migrate_machine(state.at("machine"));
    for (Json& check : state.at("checks")) migrate_check(check);
    if (state.contains("failure")) migrate_check(state["failure"]);
    return true;
  } catch (const Json::exception&) {
    return false;
  }
}

}  // namespace scalekeeper
