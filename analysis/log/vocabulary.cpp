#include "analysis/log/vocabulary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <vector>

#include "analysis/log/number.hpp"
#include "analysis/log/regex.hpp"

namespace scalekeeper::analysis {
namespace {

using enum Role::Kind;

struct Key {
  std::string_view pattern;  // For a normal key. A dot stands for either separator.
  Role role;
};

// The first row that matches wins.
// clang-format off
constexpr auto keys = std::to_array<Key>({
  {R"(^scalekeeper$)", {figure, Field::own}},
  {R"(scalekeeper\.steps$)", {figure, Field::step}},
  {R"(scalekeeper\.skips$)", {figure, Field::total}},
  {R"(scalekeeper\.scale$)", {figure, Field::scale, 1}},
  {R"(scalekeeper\.stalling$)", {figure, Field::stalling}},
  {R"(scalekeeper\.diverging$)", {figure, Field::diverging}},
  {R"(scalekeeper\.clipped.while.scaled$)", {figure, Field::clipped}},
  {R"(scalekeeper\.(skipped|scale.below.one)$)", {unrelated}},
  {R"(scalekeeper\.loss.not.finite$)", {figure, Field::trouble}},

  {R"(\bmin.loss.scale$)", {figure, Field::floor}},
  {R"(\b(val|valid|validation|eval|evaluation|test|testing|dev|cv|heldout)(loss)?\b[^ ]*( \S*(loss|norm|ppl|perplexity)\S*)?$|\b(validation|val|eval|test) (avg|average|mean|total) loss$)", {evaluation}},
  {R"(\b(best|lowest|min|minimum|max|maximum|init|initial|use|prev|previous)\b.*(loss|norm|scale|step|iter|epoch))", {unrelated}},
  {R"((loss|norm|scale)\w*\b.*\b(weights?|coefs?|coeff|lambda|alpha|beta|ratio|threshold|window|time|ms|fn|type|std|var|min|max|best|count|tokens|interval|power|rate|diff|delta|eps|clip|mask\.sum)$)", {unrelated}},
  {R"(\b(weight|lambda|coef|time|timing|timer)\.\S*loss|\b(logit|clip|clipping|lr|guidance|cfg|noise|img|image|lora|reward|layer|depth|width|multi|time)s?.?scal\w+$)", {unrelated}},

  {R"(\b(lg|log).loss.scale$)", {figure, Field::log_scale}},
  {R"((loss|cost|grad|gradient|amp|fp|cur|current|scaler).?scal(e|er|ing)(.value|.factor)?$)", {figure, Field::scale, 1}},
  {R"((^| |\b(train|training|optim|optimizer)\.)scaler?$)", {figure, Field::scale}},
  {R"(\b(skipped|skips|skip|nans?|infs?|overflows?|overflowed|non.?finite)(\b[^ ]*| (steps|iterations|iters|batches|updates|count|loss|losses|cond|flag|status|detected|found))$)", {figure, Field::trouble}},

  {R"((^| |\b(train|training|total|global|actor|optim)\.)(g|grad|grads|gradient|total|global).?norm$)", {figure, Field::norm, 1}},
  {R"(\bgnorm|grad(s|ient|ients)?.?((l|global|total).)?norm[^ ]*$|\bnorm.(of.)?grad\w*(.global|.total)?$|(^| )norm$|\btotal.norm$)", {figure, Field::norm}},

  // The whole loss of a step, then a mean of it, then any part of it.
  {R"((^|(^|train\w*|total|lm|step|batch|current|cur|info|epoch)\W|\b(train|total|step|batch))(loss)(.(step|total|all|train|value|tok))?$)", {figure, Field::loss, Role::of_whole_loss}},
  {R"(\b(avg|avr|ave|average|mean|running|smooth\w*|ema).(train\w*.)?loss$|\bloss.(epoch|avg|mean)$)", {figure, Field::loss, 1}},
  {R"(\b(kl|entropy|aux|reg|regularization|z|balanc\w+).?loss$)", {figure, Field::loss, -1}},
  {R"(loss[^ ]*( [^ ]+)?$)", {figure, Field::loss}},
  {R"((^| )[gd]\.(gan|adv|real|fake|l|a|b)$)", {figure, Field::loss}},
  {R"((^| |\btrain\w*\.)(l\.(g|d|pix|total|percep|gan|rec)\b[^ ]*|xent|nll|ce|mse|cost|cross.?entropy)$)", {figure, Field::loss, -1}},
  {R"((^| |\btrain\w*\.)(ppl|perplexity)$)", {figure, Field::loss, Role::of_perplexity}},

  {R"(\bnum.updates$)", {figure, Field::step}},
  {R"(\b(total|per|warmup|every|num|logging|save|accumulation|micro|data).(steps?|iters?|iterations?|batch|batches|epoch)$)", {unknown}},
  {R"(\b(global|current|cur).?(steps?|iter)$)", {figure, Field::tick, 2}},
  {R"((^| |^\.|\b(train|training|trainer|num)\.)(steps?|iters?|iterations?|itr|updates?)$)", {figure, Field::tick, 1}},
  {R"((^| )(it|up|batch|batch.(idx|id))$)", {figure, Field::tick}},
  {R"((^| |\b(train|training|current|global)\.)(epoch|ep)$)", {figure, Field::epoch}},
  {R"((^| )rank$)", {figure, Field::rank}},
  {R"((^|\.)learning\.rate$)", {figure, Field::rate}},
});
// clang-format on

// Letters end a word here, and underscores do not join words.
std::string word(const std::string& any_of) { return "(?:^|[^a-z])(?:" + any_of + ")(?:$|[^a-z])"; }

const std::string not_finite =
    R"(\b(nans?|nanx+|qnan|infs?|infinite|infinity|not a number|non-?finite|(not|isn't) finite|overflow\w*|invalid (loss|grad\w*)|(loss|grad\w*) (is|are) invalid)\b)";

// A metric such as "RelativeError: 0.1" is none.
const std::string crash =
    R"(traceback \(most|\w(error|exception): +[^0 ]|out of memory|segmentation fault|core dumped|\bsig(kill|segv|abrt)\b|\bkilled\b)";

// The last is Chinese for an overflow.
const std::string other_trouble =
    R"(not a number|nannan|invalid (loss|grad)|(loss|grad\w*) (is|are) invalid|(step|update) (is |was )?not applied|\xe6\xba\xa2\xe5\x87\xba)";

// As in "gradsHaveNaN".
const std::string trouble_in_a_name =
    R"(NaN|Nan[A-Z]|[a-z](Nan|Inf|Infinite|Overflow|Skipped)($|[^a-z]))";

const std::string worth_reading =
    "(?-i:" + trouble_in_a_name + ")|" + other_trouble + "|" + crash + "|" +
    R"(loss|norm|scal|finite|(over|under)flow|skip|diverg|explod|gpu_mem|floatingpoint|)"
    R"((^|[^a-z])(is|q)?(nan|inf|infinity)[sx]*($|[^a-z])|#in|\xe2\x88\x9e|0 */ *[0?]|0it |0 avg|)"
    R"((step|iter\w*|itr|epoch|updates|(l|\b[gd])_\w+|xent|nll|\bce|mse|cost|entropy|ppl|perplexity)s?[ "':=\[|]+-?0|)"
    R"((^|[^a-z])(val|eval|test)[a-z0 ]*: *$|running training|engine config|json = |fp0\w* \.\.|training failed|step 0:)";

// The group holds a word for evaluation. A word inside a path or a longer name does not count.
const std::string phase =
    R"((?:^|[^\w/.-])(?:(val|valid|validat\w+|eval|evaluat\w+|test|testing|dev|cv|sanity)|train|training)(?:$|[^\w/.-]|\.\.))";

const std::string skipping =
    R"(\b(skip(s|ped|ping)?|ignor(e|ed|ing)|discard\w*|dropp(ed|ing)|not (updat|stepp)\w+|zero(ing)? (out )?grad\w*)\b)";
const std::string stopping =
    R"(\b(stop(s|ped|ping)?|abort\w*|exit\w*|terminat(e|ed|ing)|halt\w*|quit\w*|ending|diverged)\b|\w(error|exception):)";

// An expression for any word in the patterns of `keys`, and for longer words that begin with one.
std::string words_of_keys() {
  static const Regex piece(R"(\\.|([a-z][a-z]+\??)|.)");
  std::set<std::string> words;
  for (const Key& key : keys) {
    re2::StringPiece rest(key.pattern.data(), key.pattern.size());
    for (std::string found; RE2::Consume(&rest, piece, &found);) {
      if (!found.empty()) words.insert(found + (found.size() > 2 ? "[a-z]*" : R"(\b)"));
    }
  }
  return fmt::format("{}", fmt::join(words, "|"));
}

// Finds the numbers in "scale reduced from A to B", "lowering the scale to B" and "scale A -> B".
void read_scale_change(std::string_view text, Statement& said) {
  static const std::string number = R"((0(?:\.0)?(?:e[-+]?0)?))";
  static const Regex change("scale[a-z ]*?[:= ]+(?:(?:from )?" + number +
                            R"( *(?:to|-+>|=>|\xe2\x86\x92)|to:?|now:?) *)" + number);
  static const Regex falls(R"(\b(reduc|decreas|lower|halv|back\w* ?off|drop|fell|shr[iu]nk))");
  static const Regex logarithm(R"(\b(lg|log)_)");
  std::array<re2::StringPiece, 3> found;
  if (logarithm.is_in(text) ||
      !change.Match(text, 0, text.size(), RE2::UNANCHORED, found.data(), found.size()))
    return;
  if (found[1].data() != nullptr) said.scale_from = found[1].data() - text.data();
  said.scale_to = found[2].data() - text.data();
  said.scale_fell = falls.is_in(text);
}

}  // namespace

std::string normal_key(std::string_view key) {
  std::string normal;
  char gap = 0;
  char last = 0;
  for (const char c : key) {
    if (!is_letter(c)) {
      gap = c == ' ' || gap == ' ' ? ' ' : '.';
      continue;
    }
    if (gap == 0 && last >= 'a' && c < 'a' && !(c == 'N' && normal.ends_with("na"))) gap = '.';
    if (gap != 0 && !normal.empty()) normal += gap;
    normal += folded(c);
    gap = 0;
    last = c;
  }
  // "loss_2" is one part of the loss.
  if (key.ends_with('0') && normal.ends_with("loss")) normal += ".part";
  return normal;
}

Role role_of(const std::string& normal) {
  static const RegexSet set(keys, &Key::pattern);
  // Where every line has an outline of its own, the keys still repeat.
  thread_local std::unordered_map<std::string, Role> known;
  if (known.size() > 4096) known.clear();
  const auto [entry, is_new] = known.try_emplace(normal);
  if (is_new) {
    if (const std::vector<int> rows = set.rows_in(normal); !rows.empty())
      entry->second = keys[rows.front()].role;
  }
  return entry->second;
}

Role role_in_training(const std::string& normal) {
  static const Regex of_evaluation(
      R"(\b(?:val|valid|validation|eval|evaluation|test|testing|dev|cv|heldout)(?:(loss)|\b[. ]?))");
  std::string key = normal;
  RE2::GlobalReplace(&key, of_evaluation, "\\1");
  if (key.ends_with('.')) key.pop_back();
  return role_of(key);
}

std::optional<Role> role_in_record(const std::string& normal) {
  if (normal == "step") return Role{figure, Field::step};
  if (normal == "skipped") return Role{figure, Field::recent};
  if (normal == "optimizer") return Role{figure, Field::optimizer};
  if (normal == "at.step") return Role{figure, Field::id};
  return std::nullopt;
}

bool names_a_mean(const std::string& normal) {
  static const Regex mean(R"(\b(avg|avr|ave|average|mean|running|smooth\w*|ema|epoch)\b)");
  return mean.is_in(normal);
}

bool is_worth_reading(std::string_view text) {
  static const Regex anything("(?i)" + worth_reading);
  return anything.is_in(text);
}

bool may_change_the_reading(std::string_view words) {
  static const Regex matters = [] {
    const std::string key = "(?:" + words_of_keys() + ")";
    const std::string with_a_value = "(^|[^a-z])" + key + R"([ "':=\[|]+0)";
    const std::string before_a_key = "(^| )([^ .]*[^a-z .])?" + key + R"([^ .]*\.? ([^ .]+\.? )?$)";
    const std::string in_a_key = "^_" + key + "|(^|[^a-z])" + key + "[_/@-]$";
    return Regex(fmt::format(
        R"((?i){}|{}|{}|{}|{}|{}|{}|[\r\n].|stalling|clipped_|invalid|train_runtime|(namespace|arguments|config)\()",
        worth_reading, with_a_value, before_a_key, in_a_key, phase, skipping, stopping));
  }();
  return matters.is_in(words);
}

std::optional<bool> turns_to_evaluation(std::string_view text) {
  static const Regex last("^.*" + phase);
  static const Regex quoted_prose(R"(: *"([^" ]* ){3}([^"\\]|\\.)*")");
  std::string own_words;
  if (text.find('"') != std::string_view::npos && last.is_in(text)) {
    own_words = text;
    RE2::GlobalReplace(&own_words, quoted_prose, " ");
    text = own_words;
  }
  re2::StringPiece of_evaluation;
  if (!last.is_in(text) || !RE2::PartialMatch(text, last, &of_evaluation)) return std::nullopt;
  return !of_evaluation.empty();
}

bool speaks_of_trouble(std::string_view text) {
  static const Regex trouble(
      word("q?nanx*|nans|infs?|isnan|isinf|infinite|infinity|non.?finite|finite|"
           "(over|under)flow[a-z]*|skip[a-z]*|(grad|loss|un)?scal(e|er|ed|ing)|diverg(ed|ing)|"
           "explod[a-z]*|floatingpointerror") +
      "|" + crash + "|" + other_trouble + R"(|0\.#in[df]|\xe2\x88\x9e)");
  return trouble.is_in(text);
}

bool names_trouble(std::string_view text) {
  static const Regex trouble(trouble_in_a_name);
  return trouble.is_in(text);
}

Statement read_sentence(std::string_view text, Statement known) {
  static const Regex bad(not_finite);
  static const Regex hypothetical(
      R"(\b(if|would|may|might|can|when|whether|unless|never|checking|enabled?|disabled?|why|how)\b[^.]*)" +
      not_finite + R"(|\b(no|without) (\w+ )?)" + not_finite);
  static const Regex of_loss(R"(loss(es)?($|[^ _a-z]|[ _]($|[^s]|s[^c])))");
  static const Regex of_gradients(R"(grad|backward|overflow)");
  static const Regex of_evaluation(word("val|valid|validation|eval|test"));
  static const Regex skips(skipping);
  static const Regex stops(stopping);
  static const Regex many(
      R"(skip\w* 0|0 (\w+ )?(steps|batches|updates|iter\w*s|times)|0 ?%|in a row|consecutive|\b(all|every|many|rest|remaining|again)\b)");
  static const Regex planned(R"(\b(reached|finished|completed?)\b)");
  static const Regex too_small(R"(scale\w* (is |became |got )?too (small|low))");

  Statement said = known;
  if (hypothetical.is_in(text) || of_evaluation.is_in(text)) return said;
  if (bad.is_in(text)) {
    said.bad_gradients = said.bad_gradients || of_gradients.is_in(text);
    said.bad_loss = said.bad_loss || (of_loss.is_in(text) && !of_gradients.is_in(text));
  } else if (too_small.is_in(text) && stops.is_in(text)) {
    said.stopped = Cause::stuck_at_floor;
  }
  read_scale_change(text, said);
  if (!said.bad_loss && !said.bad_gradients && !bad.is_in(text)) return said;
  said.skipped = skips.is_in(text);
  said.may_be_many = many.is_in(text);
  // A stop that gives a reason of its own only shares the line with a figure that is NaN.
  const bool is_planned = planned.is_in(text) && !bad.is_in(text);
  if (!said.skipped && stops.is_in(text) && !is_planned) {
    said.stopped = said.bad_loss        ? Cause::nonfinite_loss
                   : said.bad_gradients ? Cause::nonfinite_gradients
                                        : Cause::none;
  }
  return said;
}

}  // namespace scalekeeper::analysis
