#include "cli/files.hpp"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "analysis/text.hpp"
#include "scalekeeper/config.hpp"

namespace scalekeeper::cli {
namespace {

[[noreturn]] void fail(const std::string& path, std::string_view why) {
  throw analysis::InputError(
      fmt::format("{}: {}", path == "-" ? "standard input" : analysis::printable(path), why));
}

}  // namespace

void read_file(const std::string& path, const std::function<void(std::istream&)>& read) {
  std::ifstream file;
  if (path != "-") {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
      fail(path, "it is a folder, not a file");
    file.open(path, std::ios::binary);
    if (!file) fail(path, std::strerror(errno));
  }
  try {
    read(path == "-" ? std::cin : file);
  } catch (const analysis::InputError& error) {
    fail(path, error.what());
  } catch (const ConfigError& error) {
    fail(path, error.what());
  }
}

void write_file(const std::string& path, const std::string& content,
                const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    if (std::error_code ignored; std::filesystem::equivalent(path, input, ignored)) {
      fail(path, "it is also an input, and would be overwritten");
    }
  }
  std::ofstream file(path, std::ios::binary);
  file << content;
  file.close();
  if (!file) fail(path, std::strerror(errno));
}

void print_json(const nlohmann::ordered_json& json) {
  fmt::print("{}\n",
             json.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace));
}

void finish_output() {
  if (!std::cout.flush() || std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    fail("standard output", std::strerror(errno));
}

}  // namespace scalekeeper::cli
