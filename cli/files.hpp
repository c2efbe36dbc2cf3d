// Reading and writing the user's files. Errors name the file.
#pragma once

#include <functional>
#include <istream>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace scalekeeper::cli {

// "-" is standard input.
void read_file(const std::string& path, const std::function<void(std::istream&)>& read);

// Refuses to overwrite one of `inputs`.
void write_file(const std::string& path, const std::string& content,
                const std::vector<std::string>& inputs);

void print_json(const nlohmann::ordered_json& json);

// Throws if any of standard output could not be written, as on a full disk.
void finish_output();

}  // namespace scalekeeper::cli
