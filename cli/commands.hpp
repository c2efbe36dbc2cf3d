// The subcommands. Each returns an exit status, or throws for input that cannot be used.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace scalekeeper::cli {

inline constexpr int exit_fine = 0;
inline constexpr int exit_problem = 1;
inline constexpr int exit_unusable = 2;

struct SimulateOptions {
  std::vector<std::string> traces;
  std::string variant;  // Empty: all.
  std::string deepspeed_config;
  std::optional<double> init_scale;
  std::string plot;
  bool json = false;
};

int simulate(const SimulateOptions& options);

struct ExplainOptions {
  std::vector<std::string> logs;
  std::string plot;
  bool json = false;
};

int explain(const ExplainOptions& options);

struct AuditOptions {
  std::vector<std::string> command;
  std::uint64_t seed = 1;
  double timeout = 60;  // Seconds for one answer.
  bool json = false;
};

int audit(const AuditOptions& options);

}  // namespace scalekeeper::cli
