#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "scalekeeper/report.hpp"

namespace scalekeeper::python {

// Holds reports until Python takes them, as a sink must not run code that can raise.
class Inbox {
 public:
  [[nodiscard]] ReportSink sink() const {
    return [reports = reports_](const Report& report) { reports->push_back(report); };
  }

  std::vector<Report> take() { return std::exchange(*reports_, {}); }

 private:
  std::shared_ptr<std::vector<Report>> reports_ = std::make_shared<std::vector<Report>>();
};

}  // namespace scalekeeper::python
