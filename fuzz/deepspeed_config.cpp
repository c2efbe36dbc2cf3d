// Any text is refused with a plain ConfigError, or gives a scaler that keeps the rules.
#include "fuzz/rules.hpp"
#include "scalekeeper/deepspeed.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  DeepSpeedConfig read;
  try {
    read = read_deepspeed_config(text_of(input));
  } catch (const ConfigError& error) {
    require_plain(error.what());
    return;
  }
  for (const std::string& notice : read.notices) require_plain(notice);
  require_usable(read.config);
}
