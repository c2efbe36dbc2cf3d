#include "analysis/log/explain.hpp"

#include "analysis/log/followers.hpp"
#include "analysis/log/scanner.hpp"

namespace scalekeeper::analysis {

Explanation explain(std::istream& log, const std::function<void(std::uint64_t)>& on_progress) {
  TextReader reader(log);
  Scanner scanner(reader);
  Followers followers;
  while (!scanner.is_done()) {
    followers.follow(scanner.scan());
    if (on_progress) on_progress(reader.bytes_read());
  }
  return std::move(followers).finish(scanner.findings());
}

}  // namespace scalekeeper::analysis
