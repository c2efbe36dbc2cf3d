// A line is read in four passes, and each blanks out what it has understood: exact formats, keys
// with their values, a sentence in the trainer's own words, and last any trouble that is left.
#include "analysis/log/layout.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>

#include "analysis/log/matches.hpp"
#include "analysis/log/number.hpp"

namespace scalekeeper::analysis {
namespace {

using Kind = Value::Kind;

// A sentence about a step is short. In longer text, words that are far apart would be linked.
constexpr std::size_t most_words = 36;

// Names and paths count once.
std::size_t words_in(std::string_view text) {
  std::size_t words = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (is_letter(text[at]) && (at == 0 || text[at - 1] == ' ')) ++words;
  }
  return words;
}

bool has(const std::vector<Slot>& slots, Field field) {
  return std::ranges::find(slots, field, &Slot::field) != slots.end();
}

// "epoch loss" is another series than "step loss". A better key has a greater shape.
std::uint64_t shape_of(const Pair& loss) {
  return (static_cast<std::uint64_t>(loss.role.priority + 2) << 56) |
         (std::hash<std::string>()(loss.key) >> 8);
}

bool is_perplexity(const Pair& pair) { return pair.role.priority == Role::of_perplexity; }

// The figures of one step. A line has several if steps were printed with no line break.
struct Figures {
  Clause clause;
  std::vector<const Pair*> pairs;
  bool has_loss = false;
};

class Reader {
 public:
  explicit Reader(std::string_view outline) : outline_(outline), rest_(outline) {
    for (char& c : rest_) c = is_letter(c) ? folded(c) : c == '\n' || c == '\r' ? ' ' : c;
  }

  Layout read(const Tables& tables) && {
    layout_.label_size = label_of(outline_).size();
    if (!read_row(tables)) {
      if (!is_worth_reading(outline_)) return {};
      read_header(tables);
      matches_ = find_formats(rest_);
      for (const Match& match : matches_) blank(match.begin, match.end);
      pairs_ = find_pairs(outline_, rest_);
    }
    layout_.is_worth_reading = true;
    take_in_order();
    close_figures();
    if (!has_exact_event_ && !is_own_) read_the_rest();
    if (is_evaluation_heading())
      layout_.clauses.push_back({Meaning::evaluation_heading, Cause::none, {}, 0, outline_.size()});
    share_with_events();
    std::ranges::sort(layout_.clauses, {},
                      [](const Clause& clause) { return std::pair(clause.begin, clause.meaning); });
    find_times();
    return std::move(layout_);
  }

 private:
  void blank(std::size_t begin, std::size_t end) {
    rest_.replace(begin, end - begin, end - begin, blanked);
  }

  [[nodiscard]] std::string rest_in_its_case() const {
    std::string text(outline_);
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (rest_[at] == blanked) text[at] = blanked;
    }
    return text;
  }

  // As "Test Error:" is.
  [[nodiscard]] bool is_evaluation_heading() const {
    const std::size_t last = rest_.find_last_not_of(' ');
    return last != std::string::npos && rest_[last] == ':' &&
           turns_to_evaluation(rest_).value_or(false);
  }

  bool read_row(const Tables& tables) {
    for (const std::optional<Table>* table : {&tables.announced, &tables.current}) {
      std::optional<std::vector<Pair>> row = *table ? (*table)->read_row(rest_) : std::nullopt;
      if (!row) continue;
      if (table == &tables.announced) layout_.new_tables = {*table, std::nullopt};
      layout_.separator = (*table)->separator();
      pairs_ = std::move(*row);
      // A row may end in a progress bar.
      for (Match& match : find_formats(rest_)) {
        if (has(match.slots, Field::bar)) matches_.push_back(std::move(match));
      }
      return is_row_ = true;
    }
    return false;
  }

  void read_header(const Tables& tables) {
    const std::optional<Table> table = Table::from_header(outline_);
    if (table && table != tables.current && table != tables.announced)
      layout_.new_tables = {tables.current, table};
  }

  void take_in_order() {
    is_own_ = std::ranges::any_of(pairs_, [](const Pair& pair) {
      return pair.key == "scalekeeper" && pair.value.kind == Kind::number;
    });
    auto match = matches_.begin();
    for (Pair& pair : pairs_) {
      for (; match != matches_.end() && match->begin < pair.begin; ++match) take(*match);
      if (!in_our_message_) take(pair);
    }
    for (; match != matches_.end(); ++match) take(*match);
  }

  void follow_context(std::size_t up_to) {
    if (is_row_ || up_to <= context_from_) return;
    in_evaluation_ =
        turns_to_evaluation(std::string_view(rest_).substr(context_from_, up_to - context_from_))
            .value_or(in_evaluation_);
    context_from_ = up_to;
  }

  void take(const Match& match) {
    const Format& format = *match.format;
    follow_context(match.begin);
    in_summary_ = in_summary_ || format.meaning == Meaning::summary;
    in_our_message_ = in_our_message_ || (!is_own_ && format.flag >= Field::own);
    if (format.meaning > Meaning::summary) {
      Clause event{format.meaning, format.cause, match.slots, 0, match.begin};
      events_.push_back(layout_.clauses.size());
      layout_.clauses.push_back(std::move(event));
      has_exact_event_ = true;
    } else if (!in_evaluation_ && !in_summary_) {
      for (const Slot& slot : match.slots) {
        if (slot.field == Field::step && has(figures_.clause.slots, Field::step)) close_figures();
        add(slot, match.begin);
      }
    }
  }

  void take(Pair& pair) {
    const bool was_in_evaluation = in_evaluation_;
    follow_context(pair.begin);
    if (in_evaluation_ && !was_in_evaluation)
      may_have_left_evaluation_ =
          pair.role.kind == Role::Kind::unknown && turns_to_evaluation(pair.key).value_or(false);
    if (is_own_) pair.role = role_in_record(pair.key).value_or(pair.role);
    // A finite loss can have a perplexity that overflows.
    if (is_perplexity(pair) && pair.value.kind == Kind::inf) pair.role = {};
    const bool of_training = pair.key.find("train") != std::string::npos;
    if (pair.role.kind == Role::Kind::evaluation ||
        (in_summary_ && !pair.role.gives(Field::floor)) || (in_evaluation_ && !of_training)) {
      has_evaluation_ = has_evaluation_ || pair.value.kind != Kind::null;
      if (!in_summary_ && !(may_have_left_evaluation_ && pair.role.gives(Field::loss)))
        take_evaluation(pair);
      blank(pair.begin, pair.value.end);
      if ((in_summary_ || may_have_left_evaluation_) && pair.value.kind == Kind::nan &&
          pair.role.gives(Field::loss))
        layout_.clauses.push_back({Meaning::unread, Cause::none, {}, 0, pair.begin});
    } else if (pair.role.kind == Role::Kind::unrelated) {
      // The best loss is Inf until there is one.
      const bool is_unset =
          pair.value.kind == Kind::inf && pair.key.find("max") == std::string::npos;
      blank(pair.begin, pair.value.is_bad() && !is_unset ? pair.value.begin : pair.value.end);
    } else if (pair.role.kind == Role::Kind::figure) {
      // The keys start over. Those of "loss_1" and "loss_2" only seem to.
      const std::string_view name = outline_.substr(pair.begin, pair.value.begin - pair.begin);
      const bool repeats = !is_row_ && figures_.has_loss &&
                           figures_.pairs.front()->key == pair.key &&
                           name.find('0') == std::string_view::npos;
      if (repeats) close_figures();
      figures_.pairs.push_back(&pair);
      figures_.has_loss = figures_.has_loss || pair.role.field == Field::loss;
    }
  }

  // Of several losses the first is used, unless another is not finite.
  void take_evaluation(const Pair& pair) {
    const Role role =
        pair.role.kind == Role::Kind::evaluation ? role_in_training(pair.key) : pair.role;
    const Kind kind = pair.value.kind;
    if (!role.gives(Field::loss) || (role.priority == Role::of_perplexity && kind == Kind::inf))
      return;
    if (kind == Kind::number) {
      add({Field::eval_loss, pair.value.begin, 0, has_comma(pair)}, pair.begin);
    } else if (pair.value.is_bad()) {
      std::erase_if(figures_.clause.slots,
                    [](const Slot& slot) { return slot.field == Field::eval_loss; });
      add({Field::eval_loss, std::nullopt, NAN}, pair.begin);
    }
  }

  void add(const Slot& slot, std::size_t begin) {
    Clause& clause = figures_.clause;
    if (clause.slots.empty() || slot.field == Field::loss) clause.begin = begin;
    if (slot.field == Field::trouble || slot.is_a_part || !has(clause.slots, slot.field))
      clause.slots.push_back(slot);
  }

  // Of the keys for one field, the best is used. Among equals, a value that is not finite wins.
  [[nodiscard]] const Pair* best_for(Field field) const {
    const Pair* best = nullptr;
    const auto worth = [](const Pair* pair) {
      return std::tuple(pair->value.kind != Kind::null, pair->role.priority, pair->value.is_bad());
    };
    for (const Pair* pair : figures_.pairs) {
      if (pair->role.field == field && (best == nullptr || worth(pair) > worth(best))) best = pair;
    }
    return best;
  }

  // One bad batch makes a running mean NaN for good, so the step's own loss says more.
  void set_aside_bad_means() {
    const auto is_bad_mean = [](const Pair* pair) {
      return pair->role.gives(Field::loss) && pair->value.is_bad() && names_a_mean(pair->key);
    };
    const auto is_finite_step_loss = [](const Pair* pair) {
      return pair->role.gives(Field::loss) && pair->role.priority == Role::of_whole_loss &&
             pair->value.kind == Kind::number && !names_a_mean(pair->key);
    };
    if (std::ranges::none_of(figures_.pairs, is_bad_mean) ||
        std::ranges::none_of(figures_.pairs, is_finite_step_loss))
      return;
    for (const Pair* pair : figures_.pairs) {
      if (!is_bad_mean(pair)) continue;
      blank(pair->begin, pair->value.end);
      add({Field::bad_mean, std::nullopt}, pair->begin);
    }
    std::erase_if(figures_.pairs, is_bad_mean);
  }

  void close_figures() {
    set_aside_bad_means();
    const bool of_a_step = figures_.has_loss || best_for(Field::norm) != nullptr;
    const bool has_tick = best_for(Field::tick) != nullptr;
    std::array<const Pair*, field_names.size()> best{};
    for (const Pair* pair : figures_.pairs) {
      const Field field = pair->role.field;
      const Pair*& used = best[static_cast<std::size_t>(field)];
      if (used == nullptr) used = best_for(field);
      // A bare "scale" is the loss scale only beside a loss or a norm.
      if (field == Field::scale && pair->role.priority == 0 && !of_a_step) continue;
      // A perplexity that no step is named for is most often an evaluation's.
      if (is_perplexity(*pair) && !has_tick) continue;
      if (pair == used || field == Field::trouble) use(*pair);
      // Where a line has no total, the loss is the sum of its parts.
      const bool is_a_part = field == Field::loss && pair > used &&
                             pair->role.priority == used->role.priority &&
                             pair->role.priority == 0 && used->value.kind == Kind::number &&
                             pair->value.kind == Kind::number;
      if (is_a_part)
        add({field, pair->value.begin, 0, has_comma(*pair), false, /*is_a_part=*/true},
            figures_.clause.begin);
      // A NaN that is not the figure, as in one part of a finite loss, is left to be quoted.
      const bool is_told = used->value.is_bad() && (field == Field::loss || field == Field::norm);
      if (!pair->value.is_bad() || is_told) blank(pair->begin, pair->value.end);
    }
    if (!figures_.clause.slots.empty()) {
      last_figures_ = layout_.clauses.size();
      layout_.clauses.push_back(std::move(figures_.clause));
    }
    figures_ = {};
  }

  [[nodiscard]] bool has_comma(const Pair& pair) const {
    const std::string_view text = outline_.substr(pair.value.begin);
    if (!text.starts_with("0,0") && !text.starts_with("-0,0")) return false;
    return is_row_ ? pair.value.end > pair.value.begin + text.find(',')
                   : pair.role.field == Field::tick || is_perplexity(pair);
  }

  void use(const Pair& pair) {
    const Field field = pair.role.field;
    const Kind kind = pair.value.kind;
    if (kind == Kind::null) {
      if (field == Field::loss && !has_evaluation_ && !is_own_)
        add({Field::no_loss, std::nullopt}, pair.begin);
      if (field == Field::norm && figures_.has_loss && !is_own_)
        add({Field::no_norm, std::nullopt}, pair.begin);
    } else if (kind == Kind::number) {
      add({field, pair.value.begin, 0, has_comma(pair), is_perplexity(pair)}, pair.begin);
    } else if (pair.value.is_bad()) {
      add({field, std::nullopt, kind == Kind::nan ? NAN : INFINITY}, pair.begin);
      said_.bad_loss = said_.bad_loss || field == Field::loss;
      said_.bad_gradients = said_.bad_gradients || field == Field::norm;
    } else if (field == Field::trouble) {
      said_.skipped = said_.skipped || kind == Kind::yes;
    } else if (field == Field::recent) {
      add({field, std::nullopt, kind == Kind::yes ? 1.0 : 0.0}, pair.begin);
    }
    if (field == Field::loss) figures_.clause.shape = shape_of(pair);
  }

  void read_the_rest() {
    if (in_our_message_ || in_summary_) return;
    const bool flagged = said_.skipped;  // By a pair such as "overflow: True".
    const bool is_short = words_in(rest_) <= most_words;
    const bool has_trouble = speaks_of_trouble(rest_) || names_trouble(rest_in_its_case());
    const bool may_say_more = has_trouble || said_.bad_loss || said_.bad_gradients;
    Statement said = is_short && may_say_more && !is_row_ ? read_sentence(rest_, said_) : said_;
    said.skipped = said.skipped || flagged;
    const bool has_new_loss = said.bad_loss && !said_.bad_loss;
    const bool has_new_norm =
        said.bad_gradients && !said_.bad_gradients && !said.skipped && !said.scale_fell;

    const std::size_t end = outline_.size();
    if (said.stopped != Cause::none) {
      layout_.clauses.push_back({Meaning::abort, said.stopped, {}, 0, end});
    } else if (said.skipped || said.scale_to) {
      if (has_new_loss) layout_.clauses.push_back(bad_loss());
      // The norm in "the norm is NaN, skipping" is the skip's reason, and no sign of progress.
      if (said.skipped && said_.bad_gradients && figure(Field::loss) == nullptr)
        std::erase_if(layout_.clauses[*last_figures_].slots,
                      [](const Slot& slot) { return slot.field == Field::norm; });
      Clause change{said.skipped      ? Meaning::skip
                    : said.scale_fell ? Meaning::skip_detail
                                      : Meaning::scale_set};
      change.begin = end;
      if (said.scale_from) change.slots.push_back({Field::from, said.scale_from});
      if (said.scale_to) change.slots.push_back({Field::scale, said.scale_to});
      // The step's number tells one skip from the next.
      if (const Slot* tick = figure(Field::tick)) change.slots.push_back({Field::id, tick->at});
      if (const Slot* scale = figure(Field::scale); scale != nullptr && !said.scale_to)
        change.slots.push_back(*scale);
      events_.push_back(layout_.clauses.size());
      layout_.clauses.push_back(std::move(change));
      if (has_new_norm || said.may_be_many)
        layout_.clauses.push_back({Meaning::unread, Cause::none, {}, 0, end});
    } else if (has_trouble || has_new_loss) {
      if (has_new_loss) layout_.clauses.push_back(bad_loss());
      layout_.clauses.push_back({Meaning::unread, Cause::none, {}, 0, end});
    }
  }

  // For a sentence such as "NaN loss at step 0".
  [[nodiscard]] Clause bad_loss() const {
    Clause clause{
        Meaning::figures, Cause::none, {{Field::loss, std::nullopt, NAN}}, 0, outline_.size()};
    if (const Slot* tick = figure(Field::tick)) clause.slots.push_back(*tick);
    return clause;
  }

  [[nodiscard]] const Slot* figure(Field field) const {
    if (!last_figures_) return nullptr;
    const std::vector<Slot>& slots = layout_.clauses[*last_figures_].slots;
    const auto slot = std::ranges::find(slots, field, &Slot::field);
    return slot == slots.end() ? nullptr : &*slot;
  }

  // A skip's time is the last one since the skip before it.
  void find_times() {
    std::size_t from = 0;
    for (Clause& clause : layout_.clauses) {
      if (clause.meaning < Meaning::skip || clause.meaning > Meaning::skip_detail) continue;
      const std::size_t at = outline_.substr(from, clause.begin - from).rfind("0:0:0");
      if (at != std::string_view::npos) clause.time_at = from + at;
      from = clause.begin;
    }
  }

  // The rank that a line names is that of its events too, and so are its step and optimizer.
  void share_with_events() {
    const auto optimizer = [&](const Clause& clause) {
      return has(clause.slots, Field::optimizer);
    };
    if (const auto named = std::ranges::find_if(layout_.clauses, optimizer);
        in_our_message_ && named != layout_.clauses.end()) {
      const Slot slot = *std::ranges::find(named->slots, Field::optimizer, &Slot::field);
      for (Clause& clause : layout_.clauses) clause.slots.push_back(slot);
    }
    for (const std::size_t event : events_) {
      std::vector<Slot>& slots = layout_.clauses[event].slots;
      for (const Field field : {Field::rank, Field::id, Field::optimizer}) {
        if (const Slot* slot = figure(field); slot != nullptr && !has(slots, field))
          slots.push_back(*slot);
      }
    }
  }

  std::string_view outline_;
  std::string rest_;  // In lower case, without what has been understood.
  std::vector<Match> matches_;
  std::vector<Pair> pairs_;
  Figures figures_;
  Statement said_;  // By the figures.
  Layout layout_;
  std::vector<std::size_t> events_;  // Indices of clauses, as is the next.
  std::optional<std::size_t> last_figures_;

  bool is_row_ = false;
  bool is_own_ = false;  // A line of our record.
  bool has_exact_event_ = false;
  bool has_evaluation_ = false;
  // These hold from some point of the line on.
  std::size_t context_from_ = 0;
  bool in_evaluation_ = false;
  bool may_have_left_evaluation_ = false;  // Its word was part of one key, as in "test acc".
  bool in_summary_ = false;
  bool in_our_message_ = false;
};

}  // namespace

Layout layout_of(std::string_view outline, const Tables& tables) {
  // Most prose is passed over before anything is made for it.
  const bool may_be_row =
      (tables.current || tables.announced) && outline.find('0') != std::string_view::npos;
  if (!may_be_row && !is_worth_reading(outline)) return {};
  return Reader(outline).read(tables);
}

std::string_view label_of(std::string_view line) {
  const std::size_t start = std::min(line.find_first_not_of(' '), line.size());
  bool digit = false;
  for (std::size_t i = start; i < std::min(line.size(), start + 40) && line[i] != ' '; ++i) {
    if (line[i] == ':') {
      const bool in_a_time =
          i + 1 < line.size() && is_digit(line[i + 1]) && i > 0 && is_digit(line[i - 1]);
      return digit && !in_a_time && line[start] != '"' ? line.substr(0, i + 1) : "";
    }
    digit = digit || is_digit(line[i]);
  }
  return "";
}

}  // namespace scalekeeper::analysis
