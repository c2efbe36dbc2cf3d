#include "analysis/log/table.hpp"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>

#include "analysis/log/number.hpp"
#include "analysis/log/regex.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

// Without the blanks and quotes around them. A separator inside quotes is part of its cell.
std::vector<std::string_view> cells_of(std::string_view line, char separator) {
  std::vector<std::string_view> cells;
  bool quoted = false;
  for (std::size_t begin = 0, at = 0; at <= line.size(); ++at) {
    if (at < line.size() && line[at] == '"') quoted = !quoted;
    if (at < line.size() && (quoted || line[at] != separator)) continue;
    std::string_view cell = line.substr(begin, at - begin);
    begin = at + 1;
    cell.remove_prefix(std::min(cell.find_first_not_of(" \t\"'"), cell.size()));
    cell.remove_suffix(cell.size() - (cell.find_last_not_of(" \t\"'") + 1));
    if (!cell.empty() || separator != ' ') cells.push_back(cell);
  }
  return cells;
}

// Blanks separate columns, except the one in a name such as "Training Loss".
void join_names(std::vector<std::string_view>& cells) {
  static const Regex two_words(
      R"((?i)^((train|val|eval|test|total|avg)\w* (loss|acc\w*)|grad\w* norm|loss scale|learning rate)$)");
  // Where wider gaps part the columns, "loss" may also be followed by what it is the loss of.
  static const Regex named_loss(R"((?i)^loss \w+  )");
  for (std::size_t i = 0; i + 1 < cells.size(); ++i) {
    const std::string_view both(cells[i].begin(), cells[i + 1].end());
    if (!two_words.is_in(both) && !named_loss.is_in({cells[i].begin(), cells.back().end()}))
      continue;
    cells[i] = both;
    cells.erase(cells.begin() + static_cast<std::ptrdiff_t>(i) + 1);
  }
}

bool is_counter(const Pair& column) {
  return column.role.gives(Field::tick) || column.role.gives(Field::epoch) ||
         column.role.gives(Field::step);
}

std::optional<Value> value_in(std::string_view line, std::string_view cell, const Pair& column) {
  const std::size_t begin = cell.data() - line.data();
  const std::size_t end = begin + cell.size();
  if (cell.empty() || cell == "-" || cell == "no log") return Value{Value::Kind::null, begin, end};
  const std::size_t inside = cell.starts_with("tensor(") ? cell.find('(') + 1 : 0;
  const std::optional<Value> value = value_at(line.substr(0, end), begin + inside);
  if (!value || value->end == end || inside > 0) return value;
  // "0/0" is a counter and its end, and "0,0" has a decimal comma or thousands.
  const char next = line[value->end];
  if (next == ',' || next == ':' || (is_counter(column) && next == '/'))
    return Value{value->kind, begin, end};
  return std::nullopt;
}

}  // namespace

std::optional<Table> Table::from_header(std::string_view outline) {
  static const Regex may_be_header(R"((?i)loss|norm|gpu_mem)");
  static const Regex sentence(R"(, | (a|and|at|for|in|is|of|on|the|to|was) )");
  // Older versions of YOLO name the parts of the loss and no more.
  static const Regex part_of_loss(R"(^(box|obj|cls|giou|total)$)");
  if (outline.find_first_of("=:") != nowhere && outline.find(" - ") == nowhere) return std::nullopt;
  if (!may_be_header.is_in(outline)) return std::nullopt;
  for (const char separator : {'\t', '|', ';', ',', ' '}) {
    const bool is_one_name = separator == ',' && outline.find_first_of("\t|;, ") == nowhere;
    if (outline.find(separator) == nowhere && !is_one_name) continue;
    std::vector<std::string_view> names = cells_of(outline, separator);
    if (separator == ' ' && sentence.is_in(outline)) break;
    if (separator == ' ') join_names(names);
    std::vector<Pair> columns;
    bool is_yolo = false;
    for (std::string_view name : names) {
      // Weights & Biases puts the run's name first.
      if (name.rfind(" - ") != nowhere) name.remove_prefix(name.rfind(" - ") + 3);
      if (name.find_first_of("=:") != nowhere ||
          (!name.empty() && std::ranges::none_of(name, is_letter) && name.find('0') != nowhere))
        return std::nullopt;
      std::string key = name == "#" ? "step" : normal_key(name);
      is_yolo = is_yolo || key == "gpu.mem";
      if (is_yolo && part_of_loss.is_in(key)) key += ".loss";
      const Role role = role_of(key);
      columns.push_back({std::move(key), role, 0, {}});
    }
    // A sentence can have "loss" before a comma too.
    const bool has_figures = std::ranges::any_of(columns, [](const Pair& column) {
      return (column.role.gives(Field::loss) || column.role.gives(Field::norm)) &&
             std::ranges::count(column.key, ' ') < 4;
    });
    if (!has_figures || (separator == ' ' && std::ranges::none_of(columns, is_counter))) continue;
    Table table;
    table.shared_ =
        std::make_shared<Columns>(Columns{std::string(outline), separator, std::move(columns)});
    return table;
  }
  return std::nullopt;
}

std::optional<std::vector<Pair>> Table::read_row(std::string_view lower) const {
  const auto& [header, separator, columns] = *shared_;
  const std::vector<std::string_view> cells = cells_of(lower, separator);
  // Where blanks separate, an empty cell would shift all that follow it.
  if (cells.size() < (separator == ' ' ? columns.size() : std::min<std::size_t>(columns.size(), 2)))
    return std::nullopt;
  std::vector<Pair> row;
  bool has_a_figure = false;
  for (std::size_t i = 0; i < std::min(cells.size(), columns.size()); ++i) {
    const Pair& column = columns[i];
    std::optional<Value> value = value_in(lower, cells[i], column);
    // A spreadsheet's "#NUM!" or "1 234" costs its cell, and not the whole row.
    if (!value && separator != ' ' && cells.size() == columns.size() &&
        (cells[i][0] == '#' || cells[i][0] == '0'))
      value = value_in(lower, cells[i].substr(0, 0), column);
    const bool is_figure = column.role.kind == Role::Kind::figure;
    if (!value && is_figure) return std::nullopt;
    if (!value) continue;
    has_a_figure = has_a_figure || (is_figure && value->kind != Value::Kind::null);
    row.push_back({column.key, column.role, value->begin, *value});
  }
  return has_a_figure ? std::optional(std::move(row)) : std::nullopt;
}

}  // namespace scalekeeper::analysis
