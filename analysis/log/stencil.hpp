// An outline with holes, for lines that differ in words that mean nothing to us: a file's name, a
// hash or a prompt. One layout serves all of them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/layout.hpp"

namespace scalekeeper::analysis {

class Stencil {
 public:
  // Whether such lines may have a stencil.
  static bool suits(std::string_view outline, const Layout& layout);

  // It has no holes yet.
  Stencil(std::string_view outline, Layout layout);

  // Cuts the holes that it takes to fit another line too. Returns false if that one says something
  // else, or if it differs in words that may matter.
  bool widen(std::string_view outline, const Layout& layout);

  // If the line fits, the layout's places become those in it.
  bool fit(std::string_view outline);

  [[nodiscard]] const Layout& layout() const { return layout_; }

 private:
  // The text from one of the layout's places to the next. It has at most one hole.
  struct Section {
    std::string head;  // All of the text, if there is no hole.
    std::string tail;
    bool has_hole = false;
    bool is_padding = false;  // The hole comes right before a value, so a word could be its key.
  };

  [[nodiscard]] bool may_fill(const Section& section, std::string_view text) const;
  [[nodiscard]] bool widen(Section& section, std::string_view text, std::size_t index) const;

  std::vector<Section> sections_;
  Layout layout_;
  std::vector<std::size_t> section_of_place_;
  bool is_a_sentence_ = false;  // Its small words matter too, so a hole takes one name and no more.
  std::vector<std::uint32_t> starts_;  // Of each section, in the latest line.
};

}  // namespace scalekeeper::analysis
