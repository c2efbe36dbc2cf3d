// Finds the entries of a log's outline and their layouts, remembering those that it has seen.
#pragma once

#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "analysis/log/entries.hpp"
#include "analysis/log/layout.hpp"
#include "analysis/log/stencil.hpp"

namespace scalekeeper::analysis {

class Layouts {
 public:
  struct Found {
    Entry entry;
    const Layout* layout = nullptr;  // Its places count from the entry's `begin`.
    std::size_t breaks_before = 0;   // The line breaks before `begin`,
    std::size_t breaks = 0;          // and all of them.
  };

  // A lone CR redraws a progress bar in its line, except in a text with no LF.
  void count_lines_by(char line_break);

  // The entry that begins the outline, valid until the next call. Null if more text is needed.
  const Found* next(std::string_view outline, std::uint64_t line, bool ends_the_log) {
    // Lines come in a fixed order, so the entry is most often the one that followed last time.
    Known* const guess = latest_ != nullptr ? latest_->next : nullptr;
    if (guess == nullptr || !outline.starts_with(guess->outline))
      return search(outline, line, ends_the_log);
    latest_ = guess;
    return &guess->found;
  }

 private:
  struct Known {
    std::string outline;
    Layout layout;
    Found found;
    Known* next = nullptr;
  };

  const Found* search(std::string_view outline, std::uint64_t line, bool ends_the_log);
  const Found* follow(Known& known);
  const Layout* fit_a_stencil(std::string_view text);
  Layout read(std::string_view text);
  void cut_a_stencil(std::string_view text, const Layout& layout);
  void forget();

  Tables tables_;  // The only thing that one line passes on to the next.
  char line_break_ = '\r';
  std::unordered_map<std::string_view, std::unique_ptr<Known>> known_;
  Known* latest_ = nullptr;
  std::size_t memory_ = 0;
  std::size_t wordy_outlines_ = 0;  // Those known that have nothing to read.
  std::uint64_t outlines_read_ = 0;
  std::list<Stencil> stencils_;  // The one that was used last comes first.
  bool used_a_stencil_ = false;
  std::unordered_set<std::uint64_t> shapes_;
  Layout fresh_;  // Of an entry that is not remembered, as is the next.
  Found found_;
};

}  // namespace scalekeeper::analysis
