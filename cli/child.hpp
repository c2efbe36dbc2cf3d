// A child process that answers each line with a line.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace scalekeeper::cli {

// The child, and all that it started, ends when this is destroyed or the tool is interrupted.
// Errors are InputError.
class Child {
 public:
  Child(const std::vector<std::string>& command, double timeout_seconds);
  Child(const Child&) = delete;
  Child(Child&&) = delete;
  Child& operator=(const Child&) = delete;
  Child& operator=(Child&&) = delete;
  ~Child();

  std::string ask(const std::string& request);

 private:
  [[noreturn]] void report_exit(const std::string& request);

  pid_t pid_ = 0;
  int to_child_ = -1;
  int from_child_ = -1;
  double timeout_seconds_;
  std::string unread_;
};

}  // namespace scalekeeper::cli
