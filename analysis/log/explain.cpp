// Reads a log in chunks. Other threads scan them, while this one reads ahead and follows in order.
#include "analysis/log/explain.hpp"

#include <algorithm>
#include <array>
#include <future>

#include "analysis/line_reader.hpp"
#include "analysis/log/follower.hpp"
#include "analysis/log/printed_config.hpp"
#include "analysis/log/scanner.hpp"

namespace scalekeeper::analysis {
namespace {

// Most logs are judged whole from this many events. Later ones are followed a chunk at a time.
constexpr std::size_t first_batch = 60'000;

class Chunk {
 public:
  // Returns whether more lines may follow.
  bool fill(LineReader& reader) {
    text_.clear();
    lines_.clear();
    bool more = true;
    while (more && text_.size() < byte_limit && lines_.size() < line_limit) {
      const std::optional<std::string_view> line = reader.next();
      more = line.has_value();
      if (!more || line->empty()) continue;
      lines_.push_back({text_.size(), line->size(), reader.line_number()});
      text_ += *line;
    }
    scanning_ =
        std::async(more ? std::launch::async : std::launch::deferred, [this] { scan_all(); });
    return more;
  }

  // Empty if it was not filled since the last call.
  std::span<Event> take_events(PrintedConfig& config) {
    if (!scanning_.valid()) return {};
    scanning_.get();
    if (config.open() || has_config_) read_configs(config);
    return events_;
  }

 private:
  static constexpr std::size_t byte_limit = std::size_t{1} << 19;
  static constexpr std::size_t line_limit = 8192;

  struct Line {
    std::size_t offset;
    std::size_t size;
    std::uint64_t number;
  };

  std::string_view text_of(const Line& line) {
    return plain({&text_[line.offset], line.size}, storage_);
  }

  void scan_all() {
    events_.clear();
    for (const Line& line : lines_) scan(text_of(line), line.number, events_);
    has_config_ = std::ranges::count(events_, Meaning::config, &Event::meaning) > 0;
  }

  // Scans again, with each config's event where its text ends.
  void read_configs(PrintedConfig& config) {
    events_.clear();
    for (const Line& line : lines_) {
      const std::string_view text = text_of(line);
      if (config.open()) config.add(text);
      scan(text, line.number, events_);
      if (!events_.empty() && events_.back().meaning == Meaning::config) {
        events_.pop_back();
        config.begin(text, line.number);
      }
      if (const std::optional<Event> event = config.take_event()) events_.push_back(*event);
    }
  }

  std::string text_;
  std::string storage_;
  std::vector<Line> lines_;
  std::vector<Event> events_;
  bool has_config_ = false;
  std::future<void> scanning_;  // Last, so that it is waited for before the rest is destroyed.
};

}  // namespace

Explanation explain(std::istream& log, const std::function<void(std::uint64_t)>& on_progress) {
  LineReader reader(log);
  PrintedConfig config;
  Follower follower;
  std::optional<std::vector<Event>> held(std::in_place);
  const auto follow = [&](Chunk& chunk) {
    const std::span<const Event> events = chunk.take_events(config);
    if (!held) {
      follower.follow(events);
      return;
    }
    held->insert(held->end(), events.begin(), events.end());
    if (held->size() >= first_batch) follower.follow(*std::exchange(held, std::nullopt));
  };

  std::array<Chunk, 3> chunks;
  std::size_t turn = 0;
  while (chunks[turn++ % chunks.size()].fill(reader)) {
    follow(chunks[turn % chunks.size()]);
    if (on_progress) on_progress(reader.bytes_read());
  }
  for (std::size_t i = 0; i < chunks.size(); ++i) follow(chunks[(turn + i) % chunks.size()]);
  if (held) follower.follow(*held);
  return diagnose(std::move(follower).finish(), config.findings());
}

}  // namespace scalekeeper::analysis
