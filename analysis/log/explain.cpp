// Reads a log in chunks. Other threads scan them, while this one reads ahead and follows in order.
#include "analysis/log/explain.hpp"

#include <algorithm>
#include <array>
#include <future>

#include "analysis/log/followers.hpp"
#include "analysis/log/json_lines.hpp"
#include "analysis/log/printed_config.hpp"
#include "analysis/log/scanner.hpp"

namespace scalekeeper::analysis {
namespace {

class Chunk {
 public:
  // Returns whether more lines may follow.
  bool fill(JsonLines& reader, const Tables& likely_tables) {
    assumed_tables_ = likely_tables;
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
    text_.append(Outliner::padding, ' ');
    scanning_ = std::async(more ? std::launch::async : std::launch::deferred, [this] {
      make_plain();
      scan_all();
    });
    return more;
  }

  // Empty if it was not filled since the last call. `tables` goes from the chunk's start to its
  // end.
  std::span<const Event> take_events(PrintedConfig& config, Tables& tables) {
    if (!scanning_.valid()) return {};
    scanning_.get();
    if (config.open() || has_config_ || tables != assumed_tables_) {
      assumed_tables_ = tables;
      scan_all(&config);
    }
    tables = scanner_.tables();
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

  // A config is read only in the log's own order. Its event comes where its text ends.
  void scan_all(PrintedConfig* config = nullptr) {
    events_.clear();
    has_config_ = false;
    scanner_.set_tables(assumed_tables_);
    for (const Line& line : lines_) {
      const std::string_view text(&text_[line.offset], line.size);
      if (config != nullptr && config->open()) config->add(text);
      scanner_.scan(text, line.number, events_);
      if (!events_.empty() && events_.back().meaning == Meaning::config) {
        events_.pop_back();
        has_config_ = true;
        if (config != nullptr) config->begin(text, line.number);
      }
      if (config == nullptr) continue;
      if (const std::optional<Event> event = config->take_event()) events_.push_back(*event);
    }
  }

  // Most chunks have no colour codes, and are not looked at line by line.
  void make_plain() {
    if (is_plain(text_)) return;
    for (Line& line : lines_) line.size = analysis::make_plain({&text_[line.offset], line.size});
  }

  std::string text_;
  Scanner scanner_;
  Tables assumed_tables_;
  std::vector<Line> lines_;
  std::vector<Event> events_;
  bool has_config_ = false;
  std::future<void> scanning_;  // Last, so that it is waited for before the rest is destroyed.
};

}  // namespace

Explanation explain(std::istream& log, const std::function<void(std::uint64_t)>& on_progress) {
  JsonLines reader(log);
  PrintedConfig config;
  Tables tables;
  Followers followers;
  const auto follow = [&](Chunk& chunk) { followers.follow(chunk.take_events(config, tables)); };

  std::array<Chunk, 3> chunks;
  std::size_t turn = 0;
  while (chunks[turn++ % chunks.size()].fill(reader, tables)) {
    follow(chunks[turn % chunks.size()]);
    if (on_progress) on_progress(reader.bytes_read());
  }
  for (std::size_t i = 0; i < chunks.size(); ++i) follow(chunks[(turn + i) % chunks.size()]);
  return std::move(followers).finish(config.findings());
}

}  // namespace scalekeeper::analysis
