#pragma once

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>
#include <string>

namespace scalekeeper::properties {

// Gives an edited checkpoint the right checksum, so that the checks behind it can be reached.
inline std::string sealed(nlohmann::json checkpoint) {
  const std::string state = checkpoint["state"].dump();
  boost::crc_32_type crc;
  crc.process_bytes(state.data(), state.size());
  checkpoint["crc32"] = crc.checksum();
  return checkpoint.dump();
}

}  // namespace scalekeeper::properties
