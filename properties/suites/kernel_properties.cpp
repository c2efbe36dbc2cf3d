// Properties of the kernels, on each back end that the executable is linked with.
#include <algorithm>

#include "properties/suites/rapid.hpp"
#include "tests/kernels/on_backend.hpp"

namespace scalekeeper::properties {
namespace {

std::vector<KernelCase> smaller(const KernelCase& input) {
  std::vector<KernelCase> all;
  for (std::ptrdiff_t t = 0; t < std::ssize(input.tensors); ++t) {
    std::vector<TensorCase>& fewer = all.emplace_back(input).tensors;
    fewer.erase(fewer.begin() + t);
    for (auto cut = std::ssize(input.tensors[t].bits) / 2; cut > 0; cut /= 4) {
      std::vector<std::uint32_t>& back = all.emplace_back(input).tensors[t].bits;
      back.erase(back.begin(), back.begin() + cut);
      all.emplace_back(input).tensors[t].bits.resize(input.tensors[t].bits.size() - cut);
    }
  }
  return all;
}

KernelCase any_case() {
  return *arbitrary([](Choose& choose) { return generate_kernel_case(choose, 40000); }, smaller);
}

std::vector<std::uint32_t> joined(std::vector<std::uint32_t> a,
                                  const std::vector<std::uint32_t>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

using KernelProperty = OnBackend;

TEST_P(KernelProperty, EqualsTheReference) {
  EXPECT_TRUE(
      rc::check([&] { RC_ASSERT(difference_from_reference(GetParam(), any_case()) == ""); }));
}

TEST_P(KernelProperty, IsUnchangedBySplittingAndRealigning) {
  EXPECT_TRUE(rc::check([&] {
    KernelCase whole = any_case();
    RC_PRE(!whole.tensors.empty());
    whole.tensors.resize(1);
    const auto cut = *rc::gen::resize(
        rc::kNominalSize,
        rc::gen::inRange<std::ptrdiff_t>(0, std::ssize(whole.tensors[0].bits) + 1));
    KernelCase split = whole;
    split.tensors.push_back(whole.tensors[0]);
    split.tensors[0].bits.resize(cut);
    split.tensors[1].bits.erase(split.tensors[1].bits.begin(), split.tensors[1].bits.begin() + cut);
    for (TensorCase& part : split.tensors) part.skew = *rc::gen::inRange(0, 16);

    const KernelResult expected = run_case(GetParam(), whole);
    KernelResult got = run_case(GetParam(), split);
    if (got.census.first.tensor == 1) got.census.first = {0, 0, got.census.first.index + cut};
    RC_ASSERT(difference(got.census, expected.census) == "");
    const std::size_t each = expected.buffers.size();
    for (std::size_t b = 0; b < each; ++b)
      RC_ASSERT(joined(got.buffers[b], got.buffers[each + b]) == expected.buffers[b]);
  }));
}

TEST_P(KernelProperty, MergeIsLawful) {
  EXPECT_TRUE(rc::check([&] {
    const auto any_census = [&] {
      KernelCase input =
          *arbitrary([](Choose& choose) { return generate_kernel_case(choose, 100); }, smaller);
      if (!takes_census(input.pass)) input.pass = Pass::census;
      Census census = run_case(GetParam(), input).census;
      if (census.first.known()) census.first.rank = *rc::gen::element(0, 1);
      return census;
    };
    const Census a = any_census();
    const Census b = any_census();
    const Census c = any_census();
    RC_ASSERT(merge(a, Census{}) == a);
    RC_ASSERT(merge(a, b) == merge(b, a));
    RC_ASSERT(difference(merge(merge(a, b), c), merge(a, merge(b, c))) == "");
    RC_ASSERT(merge(a, b).offenders() == a.offenders() + b.offenders());
    RC_ASSERT(merge_replicas(a, a) == a);
    RC_ASSERT(merge_replicas(a, b) == merge_replicas(b, a));
    RC_ASSERT(merge_replicas(merge_replicas(a, b), c) == merge_replicas(a, merge_replicas(b, c)));
  }));
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Properties, KernelProperty, testing::ValuesIn(backends_under_test()),
                         name_of_backend);

}  // namespace scalekeeper::properties
