// The default sink, and the library's only I/O.
#include <cstdio>

#include "scalekeeper/report.hpp"

namespace scalekeeper {

ReportSink log_to_stderr(Severity least) {
  return [least](const Report& report) {
    if (report.severity() >= least)
      std::fprintf(stderr, "scalekeeper: %s\n", report.message().c_str());
  };
}

}  // namespace scalekeeper
