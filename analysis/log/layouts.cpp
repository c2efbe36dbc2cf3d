#include "analysis/log/layouts.hpp"

#include <algorithm>
#include <utility>

#include "analysis/text_reader.hpp"

namespace scalekeeper::analysis {
namespace {

// Layouts are forgotten when their outlines, and an allowance for each, come to this much.
constexpr std::size_t memory_limit = std::size_t{8} << 20;
constexpr std::size_t memory_of_a_layout = 512;
// A log with more outlines than this has free text in its lines.
constexpr std::size_t usual_outlines = 1000;
// And with more keys for its loss than this, that text runs into them.
constexpr std::size_t usual_shapes = 64;
constexpr std::size_t stencils_kept = 16;

}  // namespace

void Layouts::count_lines_by(char line_break) {
  if (std::exchange(line_break_, line_break) != line_break) forget();
}

void Layouts::forget() {
  known_.clear();
  latest_ = nullptr;
  memory_ = wordy_outlines_ = 0;
}

const Layouts::Found* Layouts::follow(Known& known) {
  if (latest_ != nullptr && known.found.entry.is_closed) latest_->next = &known;
  latest_ = &known;
  return &known.found;
}

const Layout* Layouts::fit_a_stencil(std::string_view text) {
  for (auto stencil = stencils_.begin(); stencil != stencils_.end(); ++stencil) {
    if (!stencil->fit(text)) continue;
    stencils_.splice(stencils_.begin(), stencils_, stencil);
    return &stencil->layout();
  }
  return nullptr;
}

void Layouts::cut_a_stencil(std::string_view text, const Layout& layout) {
  for (auto stencil = stencils_.begin(); stencil != stencils_.end(); ++stencil) {
    if (!stencil->widen(text, layout)) continue;
    stencils_.splice(stencils_.begin(), stencils_, stencil);
    return;
  }
  if (stencils_.size() == stencils_kept) stencils_.pop_back();
  stencils_.emplace_front(text, layout);
}

Layout Layouts::read(std::string_view text) {
  Layout layout = layout_of(text, tables_);
  for (Clause& clause : layout.clauses) {
    if (shapes_.size() < usual_shapes) shapes_.insert(clause.shape);
    if (!shapes_.contains(clause.shape)) clause.shape = shape_without_key(clause.shape);
  }
  if (Stencil::suits(text, layout) && ++outlines_read_ > usual_outlines)
    cut_a_stencil(text, layout);
  return layout;
}

const Layouts::Found* Layouts::search(std::string_view outline, std::uint64_t line,
                                      bool ends_the_log) {
  std::optional<Entry> entry = entry_at(outline, line == 1, ends_the_log);
  if (entry ? entry->end > line_limit : outline.size() > line_limit) {
    // A line of JSON over the limit comes in pieces.
    const std::size_t brace = outline.rfind('}', line_limit);
    if (brace == std::string_view::npos) refuse_long_line(line);
    entry = {0, brace + 1, brace + 1, /*is_closed=*/false};
  }
  if (!entry) return nullptr;
  outline = outline.substr(0, entry->size);
  const std::string_view text = outline.substr(entry->begin, entry->end - entry->begin);

  // Once one line has needed a stencil, the next most likely does too.
  const bool tried_stencils = used_a_stencil_;
  const Layout* fitted = tried_stencils ? fit_a_stencil(text) : nullptr;
  if (fitted == nullptr) {
    used_a_stencil_ = false;
    if (const auto known = known_.find(outline); known != known_.end())
      return follow(*known->second);
    if (!tried_stencils) fitted = fit_a_stencil(text);
  }
  found_ = {*entry, fitted};
  found_.breaks_before = std::ranges::count(outline.substr(0, entry->begin), line_break_);
  found_.breaks =
      std::ranges::count(entry->is_one_line ? outline.substr(entry->end) : outline, line_break_);
  used_a_stencil_ = fitted != nullptr;
  if (used_a_stencil_) return &found_;

  fresh_ = read(text);
  found_.layout = &fresh_;
  if (fresh_.new_tables) {
    tables_ = *fresh_.new_tables;
    stencils_.clear();
    forget();
    return &found_;
  }
  if (!fresh_.is_worth_reading && ++wordy_outlines_ > usual_outlines) return &found_;
  if (memory_ > memory_limit) forget();
  memory_ += outline.size() + memory_of_a_layout * (1 + fresh_.clauses.size());
  auto made = std::make_unique<Known>(Known{std::string(outline), std::move(fresh_), found_});
  made->found.layout = &made->layout;
  const std::string_view key = made->outline;
  return follow(*known_.emplace(key, std::move(made)).first->second);
}

}  // namespace scalekeeper::analysis
