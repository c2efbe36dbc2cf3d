// `explain`, on whole logs and on each kind of line and mess.
#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>
#include <filesystem>
#include <set>

#include "tests/analysis/logs.hpp"

namespace scalekeeper::analysis {
namespace {

TEST(Explain, GivesEachLogItsAnswerHoweverItWasSaved) {
  EXPECT_EQ(answers_in("logs").size(), 13U);
  for (const auto& cells : answers_in("logs")) {
    const std::string log = read_data("logs/" + cells[0]);
    std::string wide = "\xff\xfe";
    for (const char c : log) wide += {c, '\0'};
    for (const std::string& text :
         {log, wide, "\xef\xbb\xbf" + boost::replace_all_copy(log, "\n", "\r\n"),
          boost::replace_all_copy(log, "\r", "\n"),
          boost::replace_all_copy(log, "\n", "\x1b[0m\n\x1b[1;32m"),
          boost::replace_all_copy(log, "\n", " \xff\n\n"), on_each_line(log, {"> "}),
          boost::replace_all_copy(log, " ", "\xc2\xa0"),
          "Why does my loss scale fall? Here is the log:\n```\n" + log + "```\nThanks!"}) {
      EXPECT_EQ(gist(text), cells[1] + " " + cells[2] + " " + cells[3])
          << cells[0] << ": " << text.substr(0, 60);
    }
  }
}

TEST(Explain, ASkipWhoseScalesFollowItIsNotTakenForOneAtTheFloor) {
  const std::string fused =
      "Grad overflow on iteration {n}\nReducing dynamic loss scale from {from} to {to}";
  const std::string ours = "step {n}: skipped: overflow; scale lowered from {from} to {to}";
  EXPECT_EQ(gist(lines(fused, 1, 12)), "inconclusive 12 16");
  EXPECT_EQ(gist(lines(ours, 1, 26)), "inconclusive 26 0.0009765625");
  EXPECT_EQ(gist(lines(fused, 1, 16) +
                 lines("Grad overflow on iteration {n}\nReducing dynamic loss scale from 1 to 1",
                       17, 26)),
            "stuck_at_floor 26 1");
}

TEST(Explain, GivesRealLogsTheirAnswersWhereTheyAreAtHand) {
  const std::filesystem::path shared = SOURCE_DIR "/../shared";
  if (!exists(shared / "logs/public"))
    GTEST_SKIP() << "other people's logs are not part of this repository";
  for (const auto& [file, answer] :
       {std::pair{"logs/public/deepspeed_opt_1.3b.log", "healthy 139 32768"},
        {"logs/public/apex_gnmt_8_ranks.log", "healthy 40 8192"},
        // Its last overflow leaves 2, but later lines show loss_scale 4.
        {"logs/public/fairseq_transformer.log", "healthy 6 4"},
        {"seeds/000_cce7eef7bd2caaad.txt", "nonfinite_loss 4 16384"},
        {"seeds/002_db740e539897a2a2.txt", "stuck_at_floor 15 1"}}) {
    std::ostringstream text;
    text << std::ifstream(shared / file).rdbuf();
    EXPECT_EQ(gist(text.str()), answer) << file;
  }
}

TEST(Explain, ReadsEachKindOfLine) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[deepspeed] OVERFLOW! Skipping step. Attempted loss scale: 8, reducing to 4", "1 4"},
      {"[deepspeed] fp16 dynamic loss scale overflow! Rank 3 Skipping step. Attempted loss scale: "
       "8, reducing to 4.0",
       "1 4"},
      {"[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 8, but hysteresis is 2. "
       "Reducing hysteresis to 1",
       "1 8"},
      {"[deepspeed] OVERFLOW! Rank 0 Skipping step.", "1 NA"},
      {"[deepspeed] OVERFLOW! Skipping step. Gradients are non-finite, weights were not updated.",
       "1 NA"},
      {"Grad overflow on iteration: 3\nReducing dynamic loss scale from 8 to 4\nOverflow detected. "
       "Skipping step. Attempted loss scale: 8, reducing to 4",
       "1 4"},
      {"Reducing dynamic loss scale from 8 to 4\nOverflow detected. Skipping step. Attempted loss "
       "scale: 8, reducing to 4",
       "1 4"},
      {"Grad overflow on iteration 3\nKeeping dynamic loss scale at 8, hysteresis now 1", "1 8"},
      {"Grad overflow on iteration 3\nUsing dynamic loss scale of 4", "1 4"},
      {"Grad overflow on iteration: 3\nUsing static loss scale of: 128", "1 128"},
      {"No Grad overflow for 1000 iterations\nIncreasing dynamic loss scale from 8 to 16", "0 16"},
      {"[deepspeed] setting loss scale from None -> 64", "0 64"},
      {"[deepspeed] setting loss scale from 8 -> 64", "0 64"},
      {"Creating fp16 unfused optimizer with static loss scale: 32", "0 32"},
      {"Consecutive hysteresis is enabled. Restoring hysteresis to 2", "0 NA"},
      {"rank:0 step=20, skipped=3, lr=[0.1], mom=[0.9]", "3 NA"},
      {" iteration 10/ 99 | lm loss 2.5E+00 | loss scale 8.0 |", "0 8"},
      {"OVERFLOW within closure! Skipping step, reducing loss scale to 4", "1 4"},
      {"Gradient overflow.  Skipping step, reducing loss scale to 1e-3", "1 0.001"},
      {"Gradient overflow, skipping update", "1 NA"},
      {"NOTE: overflow detected, setting loss scale to: 4.0", "1 4"},
      {"AMP: overflow detected, setting scale to to 4.0\nAMP: skipping this batch.", "1 4"},
      {"{'loss': '2.5', 'grad_norm': 'nan', 'learning_rate': '1.25e-05', 'epoch': '1'}", "0 NA"},
      {R"({"scalekeeper": 1, "step": 1, "skipped": true, "loss": 2.5, "loss_scale": 16.0})",
       "1 16"},
      {"step 7, optimizer 1: skipped: the gradients have 1 NaN. Scale lowered from 8 to 4.", "1 4"},
      {"[INFO] loss_scale ........ 0\ninitial_loss_scale ..... 65536\nloss info", "0 NA"}};
  for (const auto& [text, answer] : cases) EXPECT_EQ(gist(text), "inconclusive " + answer) << text;
}

TEST(Explain, ReadsLossesAsScriptsPrintThemAndLeavesOtherLossesAlone) {
  for (const char* line :
       {"loss {loss}", "[{n}] Loss : {loss}", "iter {n}: loss={loss}, lr=0.1",
        "loss: tensor({loss}, grad_fn=<Mean>)",
        "Epoch 0:  4%| | {n}/99 [00:01<00:09, 9.1it/s, train_loss={loss}, val_loss=99]",
        "global step {n} | train/loss {loss}", "total_loss={loss}", "step_loss={loss}"}) {
    EXPECT_EQ(gist(lines(line, 1, 9)), "healthy 0 NA") << line;
  }
  for (const char* line :
       {"{{'eval_loss': nan}}", "validation loss nan", "val loss: nan", "Validation loss is nan",
        "Test set: Average loss: nan", "| valid on 'valid' subset | loss nan",
        "val_a_loss 1.5 val_b_loss inf", "val_a_loss nan\nval_b_loss 1.5"}) {
    const std::string log = training + lines(line, 1, 3);
    EXPECT_EQ(gist(log), "inconclusive 0 NA") << line;
    EXPECT_THAT(findings(log), HasSubstr("The last evaluation is not finite, at line 3")) << line;
    EXPECT_THAT(explained(log).advice, HasSubstr("running statistics")) << line;
    EXPECT_EQ(verdict(log + "step 31 loss 2\nval_loss 2.1"), "healthy") << line;
    EXPECT_EQ(verdict(log + training), "healthy") << line;
  }
  for (const char* line : {"{'train_runtime': 3, 'train_loss': 9.5}", "best_val_loss: inf",
                           "val_loss 900 val_ppl inf"})
    EXPECT_EQ(gist(training + line), "healthy 0 NA") << line;
}

TEST(Explain, AFrameworksAbortIsFinalUnlessTheRunStartsAgain) {
  for (const auto& [line, answer] :
       {std::pair{"Rank 3: found NaN in local forward loss calculation", "nonfinite_loss"},
        {"found Inf in local grad norm for bucket #0", "nonfinite_gradients"},
        {"FloatingPointError: gradients are Nan/Inf", "nonfinite_gradients"},
        {"AMP: Minimum loss scale reached (0.0001). Your loss is probably exploding.",
         "stuck_at_floor"},
        {"step 9: training failed (reduction_overflow) after 8", "nonfinite_gradients"}}) {
    EXPECT_EQ(to_string(explained(training + line + "\nstep 31 loss 2").verdict), answer);
    EXPECT_THAT(gist(training + line + "\n" + training), testing::StartsWith("healthy"));
    EXPECT_THAT(findings(training + line + "\n" + training), HasSubstr("An earlier run aborted"));
  }
}

TEST(Explain, OneSkipPrintedByManyRanksIsOneSkip) {
  const std::string log = lines(apex_skip, 1, 3) + training + lines(apex_skip, 3, 3) +
                          lines("step {n} loss {loss}", 31, 60);
  std::vector<std::string> labels;
  for (int rank = 0; rank < 300; ++rank) labels.push_back(fmt::format("[rank{}]: ", rank));
  EXPECT_EQ(gist(on_each_line(log, labels)), "healthy 4 8192");
  EXPECT_EQ(gist(on_each_line(log, std::vector<std::string>(300))), "healthy 4 8192");

  const std::string stuck = lines(zero_skip, 1, 16) + lines(floor_skip, 1, 10);
  for (const std::vector<std::string>& ranks :
       {std::vector<std::string>(8), {"0: ", "1: ", "2: "}, {"a1: ", "a1: ", "b2: ", "b2: "}}) {
    EXPECT_EQ(gist(on_each_line(stuck, ranks)), "stuck_at_floor 26 1");
  }
}

TEST(Explain, ARankThatLagsAddsNoSkipsAndDoesNotTurnTheScaleBack) {
  EXPECT_EQ(gist(lines("0: " + zero_skip, 1, 3) + lines("1: " + zero_skip, 1, 2) + training),
            "healthy 3 8192");
  const std::string pair = lines(apex_skip, 1, 2);
  EXPECT_EQ(gist(pair + pair + training), "healthy 2 16384");
}

TEST(Explain, TheHuggingFaceTrainerLogsANanLossAsZero) {
  const std::string start =
      lines("{{'loss': {loss}, 'grad_norm': 1.{n}, 'learning_rate': 0.1}}", 1, 20);
  EXPECT_EQ(gist(start + lines("{{'loss': 0.0, 'grad_norm': nan}}", 1, 2)), "nonfinite_loss 0 NA");
  EXPECT_EQ(gist(start + lines("{{'loss': '0', 'learning_rate': '0.1'}}", 1, 2)),
            "nonfinite_loss 0 NA");
  EXPECT_EQ(gist(start + lines("{{'loss': 0.0, 'grad_norm': 0.{n}}}", 1, 2)), "healthy 0 NA");
  EXPECT_EQ(gist(start + lines("{{'loss': 2.0{n}, 'grad_norm': nan}}", 1, 9)),
            "nonfinite_gradients 9 NA");
  EXPECT_EQ(gist(lines("{{'loss': {loss}, 'grad_norm': inf}}", 1, 3) + start), "healthy 3 NA");
}

TEST(Explain, MegatronsCountersCoverOneInterval) {
  const auto line = [](const char* middle, int skipped, int nans) {
    return fmt::format(
        " iteration {{tens}}/ 999 | {} | number of skipped iterations: {} | number of nan "
        "iterations: {} |",
        middle, skipped, nans);
  };
  const std::string start = lines(line("lm loss: {loss} | loss scale: 8.0", 0, 0), 1, 9);
  EXPECT_EQ(gist(start + lines(line("loss scale: 1.0", 10, 10), 10, 10)), "nonfinite_loss 10 1");
  EXPECT_EQ(gist(start + lines(line("lm loss: 0.0E+00 | loss scale: 1.0", 10, 0), 10, 12)),
            "stuck_at_floor 30 1");
  EXPECT_EQ(gist(start + lines(line("lm loss: 2.1 | loss scale: 1.0", 9, 9), 10, 10)),
            "nonfinite_loss 9 1");
  EXPECT_EQ(gist(start + lines(line("lm loss: 2.1 | loss scale: 8.0", 1, 1), 10, 11)),
            "healthy 2 8");
  EXPECT_EQ(gist(on_each_line(start + lines(line("lm loss: 2.1 | loss scale: 8.0", 1, 0), 10, 11),
                              {"", ""})),
            "healthy 2 8");
}

TEST(Explain, ACumulativeCounterSurvivesARestart) {
  const std::string before = lines("step={tens}, skipped={n}, lr=[0.1]", 1, 9);
  EXPECT_EQ(gist(before + lines("step={tens}, skipped={n}, lr=[0.1]", 5, 12)), "healthy 16 NA");
  EXPECT_EQ(gist(before + before), "healthy 18 NA");
}

TEST(Explain, TheFloorIsTheLogsOwnAndTakesPatience) {
  const std::string high_floor =
      "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 512, reducing to 512";
  EXPECT_EQ(gist(training + lines(high_floor + "\nstep 3{n} loss {loss}", 1, 9)),
            "stuck_at_floor 9 512");
  EXPECT_EQ(gist(training + lines(floor_skip, 1, 7)), "inconclusive 7 1");
  EXPECT_EQ(gist(lines(floor_skip, 1, 20) + training), "healthy 20 1");
  EXPECT_EQ(gist(training + lines(apex_skip, 1, 45)), "stuck_at_floor 45 1.862645149230957e-09");
  EXPECT_EQ(explained(training + lines(floor_skip, 1, 40)).would_stop.value_or(Position{}).step,
            30 + Config{}.patience);
}

TEST(Explain, NeverGuessesHealthy) {
  for (const std::string& text :
       {std::string(), std::string("hello"), lines(zero_skip, 1, 12), lines("loss {loss}", 1, 2),
        training + "step 31 loss nan", training + lines(zero_skip, 1, 6),
        lines("step {n} loss 2.5", 1, 30)}) {
    const Explanation found = explained(text);
    EXPECT_EQ(found.verdict, Verdict::inconclusive) << text;
    EXPECT_THAT(found.advice, HasSubstr("Log the loss"));
  }
}

TEST(Explain, OneNanLossFromSeveralRanksIsOneButFromAnyRankCounts) {
  const std::string start = on_each_line(lines("loss {loss}", 1, 9), {"0: ", "1: "});
  EXPECT_EQ(gist(start + "0: loss nan\n1: loss nan\n"), "inconclusive 0 NA");
  EXPECT_EQ(gist(start + lines("0: loss 2\n1: loss nan", 1, 2)), "nonfinite_loss 0 NA");
}

TEST(Explain, DivergenceBeforeTheFloorIsAFinding) {
  const std::string log = training + lines("step {n} loss 9.{n}", 31, 50) + lines(floor_skip, 1, 9);
  EXPECT_EQ(gist(log), "stuck_at_floor 9 1");
  EXPECT_THAT(findings(log), HasSubstr("diverging: From step 31 (line 31) the loss rose"));
}

TEST(Explain, SummariesAndProseDoNotHideHowTheRunEnded) {
  const std::string broken = training + lines("step {n} loss nan", 31, 40);
  for (const char* after :
       {"Best loss: 2.03", "  train_loss = 2.31", "In fp32 it reaches loss 1.9"}) {
    EXPECT_EQ(gist(broken + after), "nonfinite_loss 0 NA") << after;
  }
  EXPECT_EQ(gist(broken + "***** Running training *****"), "inconclusive 0 NA");
  EXPECT_EQ(gist(training + lines("step {n} aux loss 0.1 | loss nan", 31, 32)),
            "nonfinite_loss 0 NA");
}

TEST(Explain, ARiseCountsAtEitherEndOfTheLogButARerunIsNone) {
  EXPECT_EQ(gist(lines("step {n} loss {loss}", 1, 99) + lines("step 10{n} loss 1e{n}", 1, 4)),
            "diverging 0 NA");
  EXPECT_EQ(gist(lines("step {n} loss {loss}", 10, 15) + lines("step {n} loss 8.{n}", 16, 50)),
            "diverging 0 NA");
  const std::string falling =
      lines("step {n} loss 9.{n}", 1, 20) + lines("step {n} loss {loss}", 21, 200);
  EXPECT_EQ(gist(falling + lines("step {n} loss 9.{n}", 1, 20)), "healthy 0 NA");
}

TEST(Explain, OneLineForEachEpochIsEnough) {
  EXPECT_EQ(gist(lines("Epoch {n}: 100%|##| 391/391 [00:09<00:00, 41it/s, loss={loss}]", 1, 9)),
            "healthy 0 NA");
  EXPECT_EQ(gist(lines(lines(apex_skip, 1, 1) + "Epoch {n} train loss {loss}", 1, 12)),
            "healthy 12 32768");
}

TEST(Explain, ALossThatRoundsToZeroIsNoNan) {
  EXPECT_EQ(gist(lines("{{'loss': {to}e-5}}", 1, 12) + lines("{{'loss': 0.0}}", 1, 12)),
            "healthy 0 NA");
}

TEST(Explain, TheTailOfAFusedDeepSpeedLogShowsADynamicScale) {
  EXPECT_EQ(gist(lines("Grad overflow on iteration {n}\nReducing dynamic loss scale from 1 to 1",
                       50, 60)),
            "stuck_at_floor 11 1");
}

TEST(Explain, TimesTellRanksFromSteps) {
  const std::string ranks = lines("[10:00:00,{n}00] " + lines(zero_skip, 1, 1), 1, 8);
  EXPECT_EQ(gist(ranks + training), "healthy 1 32768");
  EXPECT_EQ(gist(lines("[10:00:00,{n}00] " + floor_skip, 1, 9)), "stuck_at_floor 9 1");
}

TEST(Explain, APrintedDeepSpeedConfigIsChecked) {
  const std::string config =
      "[INFO] [config.py:1:print]   json = {\n  \"bf16\": {\n\"enabled\": "
      "true},\n\"communication_data_type\": \"fp16\"\n}\n";
  EXPECT_THAT(findings(on_each_line(config, {"0: "}) + training),
              HasSubstr("config: In the DeepSpeed config, communication_data_type is fp16"));
  EXPECT_THAT(findings("json = {\"fp16\": {\"hysterisis\\u001b\": 2}}\n"),
              HasSubstr(R"("fp16.hysterisis\x1b" is not a known key)"));
}

TEST(Explain, ALongLogIsReadInBatchesAndPlottedInBoundedSpace) {
  std::string log;
  for (int step = 1; step <= 150'000; ++step) {
    log += fmt::format("step {} loss {}\n", step, step == 70'001 ? 777 : 2 + (1.0 / step));
    if (step % 2000 == 1000) log += lines(apex_skip, 1, 1) + lines(apex_skip, 1, 1);
  }
  const Explanation found = explained(log);
  EXPECT_EQ(found.run.tally.skipped(), 75U);
  EXPECT_LE(found.run.series.losses.buckets().size(), 4096U);
  EXPECT_THAT(plot(found, "<log>"), AllOf(HasSubstr("&lt;log&gt;: healthy"), HasSubstr(">800<")));
}

}  // namespace
}  // namespace scalekeeper::analysis
