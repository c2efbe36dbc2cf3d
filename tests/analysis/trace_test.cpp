#include "analysis/trace.hpp"

#include "analysis/line_reader.hpp"
#include "analysis/text.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper::analysis {
namespace {

const std::string header = "step,loss,grad_amax,grad_norm,backward_amax,u01,u10,u50\n";

Trace read(const std::string& text) {
  std::istringstream in(text);
  return read_trace(in);
}

std::string utf16(const std::string& text) {
  std::string wide = "\xff\xfe";
  for (const char c : text) wide += {c, '\0'};
  return wide;
}

TEST(Trace, IsTheSameHoweverItWasSaved) {
  const std::string row = "0,2.5,0.5,1e+1,0.75,-20,-17,-14";
  for (const std::string& text :
       {header + row, "\xef\xbb\xbf" + header.substr(5) + row.substr(2) + "\r\n\r\n",
        utf16(header + row + "\r\n"),
        "Run 7\r\r" + header.substr(0, header.size() - 1) + "\r" + row + ",\r,,,\r# end\r",
        std::string("\"Loss\"; Grad amax;grad_norm;backward_amax;u01;u10;u50\n\"2,5\"; "
                    "0,5;10;+0,75;-20;-17;-14\n"),
        std::string("u50\tu10\tu01\tnote\tbackward_amax\tgrad_norm\tgrad_amax\tloss\n-14\t-17\t-"
                    "20\ta, b\t.75\t10\t.5\t2.5\n")}) {
    EXPECT_THAT(read(text), ElementsAre(TraceRow{2.5, 0.5, 10, 0.75, -20, -17, -14})) << text;
  }
}

TEST(Trace, AnErrorNamesTheLine) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {"step,loss,grad_amax,grad_norm,u01,u10,u50\n",
       "line 1: the header has no column named backward_amax"},
      {"loss," + header, "line 1: the header has more than one column named loss"},
      {header + "0,1,1,1,1,1,1,1\r\n\r\n1,1,1x,1,1,1,1,1\n",
       "line 4: grad_amax is \"1x\", but must be a number"},
      {header + "0,1,1,nan,1,1,1,1\n", "line 2: grad_norm is \"nan\", but must be finite"},
      {header + "0,1,1,1,-1,1,1,1\n", "line 2: backward_amax is \"-1\", but must be 0 or more"},
      {header + "0,1,1,1,1,1,1\n", "line 2: u50 is \"\""},
      {header + "0,1,5,1,1,1,1,1,1\n", "line 2 has 9 values, but the header has 8"},
      {header + std::string(2'000'000, '1'), "line 2 is longer than the limit"},
      {header, "no rows"},
      {"", "no header"},
      {std::string(100, '\x01'), "binary file"}};
  for (const auto& each : cases)
    EXPECT_THAT([&] { read(each.first); }, ThrowsMessage<InputError>(HasSubstr(each.second)));
}

TEST(Trace, TheFlushedShareMeetsThePercentiles) {
  const TraceRow row{1, 1, 1, 1, -30, -26, -20};
  EXPECT_DOUBLE_EQ(row.flushed_share(5), 0.01);
  EXPECT_DOUBLE_EQ(row.flushed_share(1), 0.1);
  EXPECT_DOUBLE_EQ(row.flushed_share(-5), 0.5);
  EXPECT_EQ(row.flushed_share(-50), 1);
}

TEST(LineReader, LinesAndTheirNumbersSurviveEveryBlockBoundary) {
  std::string text;
  for (int line = 1; line <= 200'000; ++line)
    text += "bar\r" + std::to_string(line) + (line % 3 == 0 ? "\n" : "\r\n");
  std::istringstream in(text);
  LineReader lines(in);
  for (std::uint64_t line = 1; line <= 200'000; ++line) {
    ASSERT_EQ(lines.next(), "bar");
    ASSERT_EQ(lines.next(), std::to_string(line));
    ASSERT_EQ(lines.line_number(), 2 * line);
  }
  EXPECT_EQ(lines.next(), std::nullopt);
}

}  // namespace
}  // namespace scalekeeper::analysis
