#include "analysis/trace.hpp"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <boost/tokenizer.hpp>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "analysis/line_reader.hpp"
#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t row_limit = 20'000'000;
constexpr std::uint64_t header_within = 20;  // Lines.

struct Column {
  std::string_view name;
  double TraceRow::* field;
  bool magnitude;
};

constexpr std::array columns{Column{"loss", &TraceRow::loss, false},
                             Column{"grad_amax", &TraceRow::grad_amax, true},
                             Column{"grad_norm", &TraceRow::grad_norm, true},
                             Column{"backward_amax", &TraceRow::backward_amax, true},
                             Column{"u01", &TraceRow::u01, false},
                             Column{"u10", &TraceRow::u10, false},
                             Column{"u50", &TraceRow::u50, false}};

using Cells = std::vector<std::string>;

Cells split(std::string_view line, char separator) {
  const boost::escaped_list_separator<char> format("", std::string(1, separator), "\"");
  Cells cells;
  for (const std::string& cell :
       boost::tokenizer<boost::escaped_list_separator<char>, std::string_view::const_iterator>(
           line, format)) {
    cells.push_back(boost::trim_copy_if(cell, [](char c) { return c == ' ' || c == '\t'; }));
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

class Header {
 public:
  // Nothing for a line, such as a title, that names fewer than two of the columns.
  static std::optional<Header> find(std::string_view line, std::uint64_t number) {
    for (const char separator : {',', ';', '\t', '|'}) {
      Cells names = split(boost::to_lower_copy(std::string(line)), separator);
      for (std::string& name : names) std::ranges::replace(name, ' ', '_');
      const auto is_named = [&](const Column& column) {
        return std::ranges::count(names, column.name) > 0;
      };
      if (std::ranges::count_if(columns, is_named) >= 2) return Header(names, separator, number);
    }
    return std::nullopt;
  }

  // Nothing for an empty row.
  [[nodiscard]] std::optional<TraceRow> read(std::string_view line, std::uint64_t number) const {
    Cells cells = split(line, separator_);
    if (cells.empty()) return std::nullopt;
    if (cells.size() > width_) {
      throw InputError(fmt::format("line {} has {} values, but the header has {} columns", number,
                                   cells.size(), width_));
    }
    cells.resize(width_);
    TraceRow row{};
    for (std::size_t c = 0; c < columns.size(); ++c)
      row.*columns[c].field = parse(cells[positions_[c]], columns[c], number);
    return row;
  }

 private:
  Header(const Cells& names, char separator, std::uint64_t number)
      : separator_(separator), width_(names.size()) {
    for (std::size_t c = 0; c < columns.size(); ++c) {
      const auto count = std::ranges::count(names, columns[c].name);
      if (count != 1) {
        throw InputError(fmt::format("line {}: the header has {} column named {}", number,
                                     count == 0 ? "no" : "more than one", columns[c].name));
      }
      positions_[c] = std::ranges::find(names, columns[c].name) - names.begin();
    }
  }

  [[nodiscard]] double parse(const std::string& cell, const Column& column,
                             std::uint64_t number) const {
    std::string text = cell.substr(cell.starts_with('+') ? 1 : 0);
    // Spreadsheets that separate with semicolons write a decimal comma.
    if (separator_ == ';') std::ranges::replace(text, ',', '.');
    double value = 0;
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const char* rule = nullptr;
    if (error != std::errc() || stop != text.data() + text.size()) {
      rule = "a number, written like 1234.5";
    } else if (column.field != &TraceRow::loss && !(std::abs(value) <= 1e38)) {
      rule = "finite in fp32";
    } else if (column.magnitude && value < 0) {
      rule = "0 or more";
    }
    if (rule == nullptr) return value;
    throw InputError(fmt::format("line {}: {} is {:?}, but must be {}", number, column.name,
                                 cell.substr(0, 40), rule));
  }

  char separator_;
  std::size_t width_;
  std::array<std::size_t, columns.size()> positions_{};
};

}  // namespace

double TraceRow::flushed_share(int exponent) const {
  // Magnitudes below 2^-25 round to zero. log10 of the share is linear between the percentiles.
  const double above_u10 = -25.0 - exponent - u10;
  const double slope =
      above_u10 < 0 ? 1 / std::max(u10 - u01, 0.01) : std::log10(5) / std::max(u50 - u10, 0.01);
  return std::pow(10, std::min((above_u10 * slope) - 1, 0.0));
}

Trace read_trace(std::istream& in) {
  LineReader lines(in);
  std::optional<Header> header;
  Trace trace;
  while (const std::optional<std::string_view> line = lines.next()) {
    if (line->starts_with('#')) continue;
    if (!header) {
      if (lines.line_number() > header_within) break;
      header = Header::find(*line, lines.line_number());
    } else if (const std::optional<TraceRow> row = header->read(*line, lines.line_number())) {
      if (trace.size() == row_limit)
        throw InputError("it has more than the limit of 20 million rows");
      trace.push_back(*row);
    }
  }
  if (!header) {
    throw InputError(
        "line 1: there is no header that names the columns loss, grad_amax, grad_norm, "
        "backward_amax, u01, u10 and u50");
  }
  if (trace.empty()) throw InputError("it has a header but no rows");
  return trace;
}

}  // namespace scalekeeper::analysis
