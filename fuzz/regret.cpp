// On any workload that the rule covers, the default policy has no regret and no false failure.
#include "properties/regret/regret.hpp"

#include "fuzz/target.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  properties::Choose choose = properties::Choose::from_bytes(input);
  const properties::Workload workload = generate_workload(choose);
  const std::string regret = regret_of(workload);
  if (!regret.empty()) require(false, "no_regret: " + regret + "\n" + to_source(workload));
}
