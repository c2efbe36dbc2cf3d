#include "scalekeeper/evidence.hpp"

#include <stdexcept>
#include <type_traits>

namespace scalekeeper {

static_assert(std::is_trivially_copyable_v<Evidence>);

Evidence Evidence::of(Loss loss, const Census& census, Tensors gradients) {
  const std::size_t tensor = census.first.tensor;
  return {.findings = {.census = census, .loss = loss},
          .offender = TensorName(tensor < gradients.size() ? gradients[tensor].name : "")};
}

Evidence Evidence::of_flag(bool overflow, Loss loss) {
  return {.findings = {.census = {}, .loss = loss, .measured = false, .flagged = overflow},
          .offender = {}};
}

Evidence& Evidence::on_rank(std::uint32_t rank) {
  set_rank(findings, rank);
  return *this;
}

Evidence& Evidence::before_reduction(const Census& census) {
  findings.finite_before_reduction = census.offenders() == 0;
  return *this;
}

Evidence merge(std::span<const Evidence> of_ranks, Layout layout) {
  if (of_ranks.empty()) throw std::invalid_argument("merge() needs the evidence of a rank or more");
  Evidence all = of_ranks.front();
  for (const Evidence& next : of_ranks.subspan(1)) {
    if (next.findings.census.first.precedes(all.findings.census.first))
      all.offender = next.offender;
    all.findings = merge(all.findings, next.findings, layout);
  }
  return all;
}

}  // namespace scalekeeper
