// Several files, as of ranks and launches.
#include "tests/analysis/logs.hpp"

namespace scalekeeper::analysis {
namespace {

// The verdict, the skipped steps and the file that decides.
std::string of_files(const std::vector<std::string>& texts, const std::string& prefix = "") {
  std::vector<Explanation> parts;
  for (const std::string& text : texts) {
    const std::string name = prefix + std::to_string(parts.size());
    parts.emplace_back(explained(text)).file = name;
  }
  const Explanation whole = combine_files(std::move(parts));
  return fmt::format("{} {} {}", to_string(whole.verdict), whole.skipped_steps, whole.file);
}

TEST(ExplainFiles, TheWorstRankDecidesAndTheLastLaunch) {
  const std::string skips = lines(apex_skip, 1, 2);
  const std::string good = skips + lines("step {n} loss {loss}", 1, 40);
  const std::string dead = skips + training + lines("step {n} loss nan", 31, 40);
  const std::string resumed = skips + lines("step {n} loss {loss}", 25, 90);
  EXPECT_EQ(of_files({good, good, "hello", skips}), "healthy 2 0");
  EXPECT_EQ(of_files({dead, good}), "nonfinite_loss 2 0");
  EXPECT_EQ(of_files({good, dead}), "nonfinite_loss 2 1");
  for (const int first : {1, 20}) {
    const std::string other = lines("step {n} loss {loss}", first, first == 1 ? 90 : 30);
    EXPECT_EQ(of_files({dead, other}), "nonfinite_loss 2 0");
    EXPECT_EQ(of_files({other, dead}), "nonfinite_loss 2 1");
  }
  EXPECT_EQ(of_files({good, "NaN in tensor"}), "inconclusive 2 1");
  EXPECT_EQ(of_files({dead, resumed}), "healthy 4 1");
  EXPECT_EQ(of_files({resumed, resumed, dead, dead}), "healthy 4 0");
  EXPECT_EQ(of_files({good, lines("step {n} loss nan", 41, 50)}), "nonfinite_loss 2 1");
}

TEST(ExplainFiles, AFileThatLearnsLongAfterADeadOneIsANewLaunchUnlessTheyAreNamedRanks) {
  const std::string dead = training + lines("step {n} loss nan", 31, 40);
  const std::string afresh =
      for_steps(1, 200, [](int n) { return fmt::format("step {} loss {}\n", n, 3 - (n / 100.0)); });
  EXPECT_EQ(of_files({dead, afresh}, "try"), "healthy 0 try1");
  EXPECT_EQ(of_files({afresh, dead}, "node1/logs/try"), "healthy 0 node1/logs/try0");
  EXPECT_EQ(of_files({dead, afresh}, "logs/rank_"), "nonfinite_loss 0 logs/rank_0");
}

}  // namespace
}  // namespace scalekeeper::analysis
