#include "cli/child.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include "analysis/text.hpp"

namespace scalekeeper::cli {
namespace {

using analysis::InputError;
using Clock = std::chrono::steady_clock;

constexpr std::size_t answer_limit = 1 << 16;

// The child leads its own process group, so the terminal's signals do not reach it.
volatile std::sig_atomic_t running_group = 0;

void end_child_and_leave(int signal) {
  if (running_group != 0) kill(-running_group, SIGKILL);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// Whether the process ends within so many seconds. It is left for waitpid() to collect.
bool ends_within(double seconds, pid_t pid, siginfo_t& info) {
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  do {
    if (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0)
      return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

Child::Child(const std::vector<std::string>& command, double timeout_seconds)
    : timeout_seconds_(timeout_seconds) {
  std::array<int, 2> input{};
  std::array<int, 2> output{};
  if (pipe2(input.data(), O_CLOEXEC) != 0 || pipe2(output.data(), O_CLOEXEC) != 0)
    throw InputError(std::strerror(errno));
  std::vector<std::string> words = command;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error =
      posix_spawnp(&pid_, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(input[0]);
  close(output[1]);
  if (error != 0)
    throw InputError(fmt::format("cannot run {:?}: {}", command[0], std::strerror(error)));

  to_child_ = input[1];
  from_child_ = output[0];
  fcntl(to_child_, F_SETFL, O_NONBLOCK);  // A child that never reads must not block us.
  running_group = pid_;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, end_child_and_leave);
  std::signal(SIGPIPE, SIG_IGN);
}

Child::~Child() {
  close(to_child_);
  close(from_child_);
  siginfo_t info{};
  ends_within(2, pid_, info);
  kill(-pid_, SIGKILL);
  running_group = 0;
  waitpid(pid_, nullptr, 0);
}

void Child::report_exit(const std::string& request) {
  siginfo_t info{};
  // A child closes its files well before it has exited, above all on a busy machine.
  const std::string fate = !ends_within(timeout_seconds_, pid_, info) ? "closed its input or output"
                           : info.si_code == CLD_EXITED
                               ? fmt::format("exited with status {}", info.si_status)
                               : fmt::format("was killed by signal {}", info.si_status);
  throw InputError(fmt::format("the child {} before it answered {:?}", fate, request));
}

std::string Child::ask(const std::string& request) {
  const std::string line = request + "\n";
  if (write(to_child_, line.data(), line.size()) != std::ssize(line)) {
    if (errno == EAGAIN) throw InputError("the child answers without reading its requests");
    if (unread_.empty()) report_exit(request);
  }
  const auto deadline = Clock::now() + std::chrono::duration<double>(timeout_seconds_);
  while (unread_.find('\n') == std::string::npos) {
    if (unread_.size() > answer_limit)
      throw InputError("the child's answer is longer than the limit of 64 KiB");
    const std::chrono::duration<double, std::milli> left = deadline - Clock::now();
    pollfd ready{.fd = from_child_, .events = POLLIN, .revents = 0};
    if (left.count() <= 0 || poll(&ready, 1, static_cast<int>(left.count())) == 0) {
      throw InputError(
          fmt::format("the child did not answer {:?} within {} seconds; it must flush each line, "
                      "or be given a longer --timeout",
                      request, timeout_seconds_));
    }
    std::array<char, 4096> bytes;
    const ssize_t size = read(from_child_, bytes.data(), bytes.size());
    if (size <= 0) report_exit(request);
    unread_.append(bytes.data(), size);
  }
  const std::size_t end = unread_.find('\n');
  std::string answer = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  return answer;
}

}  // namespace scalekeeper::cli
