// The command line's grammar.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>

#include "cli/commands.hpp"
#include "cli/files.hpp"

namespace scalekeeper::cli {
namespace {

// `--plot *.csv` would otherwise overwrite the first trace.
std::string must_be_svg(const std::string& path) {
  return path.ends_with(".svg") || path.ends_with(".SVG") ? "" : "the plot's name must end in .svg";
}

CLI::App* add_simulate(CLI::App& app, SimulateOptions& options) {
  CLI::App* command = app.add_subcommand(
      "simulate", "Replay gradient traces through scalekeeper and four other scalers");
  command->add_option("TRACE.csv", options.traces, "Traces, with one row for each step")
      ->required();
  command->add_option("--variant", options.variant, "Only this variant (default: all three)")
      ->check(CLI::IsMember({"plain", "hidden", "capped"}));
  command->add_option("--deepspeed-config", options.deepspeed_config,
                      "Take scalekeeper's settings from a DeepSpeed JSON config");
  command->add_option_function<double>(
      "--init-scale", [&](double scale) { options.init_scale = scale; },
      "Start scalekeeper at this scale");
  command->add_option("--plot", options.plot, "Draw each scale under the overflow line")
      ->type_name("FILE.svg")
      ->check(must_be_svg);
  command->add_flag("--json", options.json, "Print JSON, with figures for each trace");
  return command;
}

CLI::App* add_explain(CLI::App& app, ExplainOptions& options) {
  CLI::App* command =
      app.add_subcommand("explain", "Say from a training log what went wrong, if anything did");
  command
      ->add_option("LOG", options.logs,
                   "The log, one for each rank or launch, or - for standard input")
      ->required();
  command->add_option("--plot", options.plot, "Draw the scale and the loss, with the skips marked")
      ->type_name("FILE.svg")
      ->check(must_be_svg);
  command->add_flag("--json", options.json, "Print JSON");
  return command;
}

CLI::App* add_audit(CLI::App& app, AuditOptions& options) {
  CLI::App* command = app.add_subcommand("audit", "Hold any loss scaler to the rules");
  command
      ->add_option("COMMAND", options.command, "After --, a program that speaks the audit protocol")
      ->required();
  command->add_option("--seed", options.seed, "Chooses the scenarios")->capture_default_str();
  command->add_option("--timeout", options.timeout, "Seconds to wait for each answer")
      ->capture_default_str()
      ->check(CLI::Range(0.01, 86400.0));
  command->add_flag("--json", options.json, "Print JSON");
  return command;
}

int run(int argc, char** argv) {
  CLI::App app("A verified loss scaler for mixed-precision training.", "scalekeeper");
  app.footer("Exit status: 0 fine, 1 a problem was found, 2 bad usage or unusable input.");
  app.set_version_flag("--version", SCALEKEEPER_VERSION);
  app.require_subcommand(1);
  int status = exit_fine;
  SimulateOptions simulate_options;
  add_simulate(app, simulate_options)->callback([&] { status = simulate(simulate_options); });
  ExplainOptions explain_options;
  add_explain(app, explain_options)->callback([&] { status = explain(explain_options); });
  AuditOptions audit_options;
  add_audit(app, audit_options)->callback([&] { status = audit(audit_options); });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? exit_fine : exit_unusable;
  }
  return status;
}

}  // namespace
}  // namespace scalekeeper::cli

int main(int argc, char** argv) {
  try {
    const int status = scalekeeper::cli::run(argc, argv);
    scalekeeper::cli::finish_output();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "scalekeeper: %s\n", error.what());
    return scalekeeper::cli::exit_unusable;
  }
}
