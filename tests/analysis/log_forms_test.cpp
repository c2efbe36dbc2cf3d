// `explain` on wording that no format names, and on tables and JSON.
#include <boost/algorithm/string/replace.hpp>
#include <functional>

#include "analysis/text.hpp"
#include "tests/analysis/logs.hpp"

namespace scalekeeper::analysis {
namespace {

TEST(ExplainForms, GivesEachOtherTrainersLogItsAnswer) {
  EXPECT_EQ(answers_in("logs/more").size(), 29U);
  for (const auto& [file, verdicts, skipped, scale] : answers_in("logs/more")) {
    const std::string log = read_data("logs/more/" + file);
    for (const std::string& text :
         {log, "\xef\xbb\xbf" + boost::replace_all_copy(log, "\n", "\r\n"),
          boost::replace_all_copy(log, "\n", "\x1b[0m\n\n")}) {
      const Explanation found = explained(text);
      EXPECT_THAT(verdicts, HasSubstr(to_string(found.verdict))) << file;
      EXPECT_TRUE(skipped == "NA" || found.skipped_steps == std::stoull(skipped)) << file;
      EXPECT_TRUE(scale == "NA" || found.run.scale == std::stod(scale)) << file;
    }
  }
}

TEST(ExplainForms, AnyKeyThatNamesATrainingLossCounts) {
  for (const std::string key :
       {"avr_loss=", "train_loss_step=", "actor/pg_loss:", "Training Loss: ", "trainLoss ",
        "lossG = ", "\"loss/total\": ", "Loss content: ", "l_pix: ", "xent: ", "loss (avg): ",
        "loss: [", "loss is ", "Cost ", "D_real: 0.5 G_GAN: ", "0.3s/it loss ", "max mem: 91 loss ",
        "loss_0: 1.5 loss_1: 1.5 total_loss: ", "loss=tensor("}) {
    const std::string start = lines("it {n} " + key + "{loss}", 1, 9);
    EXPECT_EQ(verdict(start), "healthy") << key;
    for (const char* bad :
         {"nan", "NaN", "-nan(ind)", "nan.0", "nanxxx", "1.#QNAN", "inf", "-Infinity"})
      EXPECT_EQ(verdict(start + lines("it {n} " + key + bad, 10, 12)), "nonfinite_loss")
          << key << bad;
  }
  for (const char* line :
       {"Steps:  1%| | {n}/999 [00:01<00:09, step_loss={loss}]",
        "TRAIN Batch 4/{tens} loss {loss} rank 0",
        "step:{n} - actor/kl_loss:0.1 - actor/pg_loss:{loss}", "epoch {n} - loss - {loss}",
        "| entropy_loss | 0.5 |\n| loss | {loss} |\n| value_loss | 7 |"}) {
    EXPECT_EQ(verdict(lines(line, 1, 9)), "healthy") << line;
  }
  EXPECT_EQ(verdict(lines("Loss at step {n}: {loss}", 1, 9)), "healthy");
  EXPECT_EQ(verdict(lines("| step | {n} |\n| loss | {loss} |", 1, 9)), "healthy");
}

TEST(ExplainForms, AnyKeyThatNamesANormOrAScaleCounts) {
  for (const std::string key :
       {"actor/grad_norm:", "Grad Norm: ", "gnorm=", "grad_norm={{'0_default': ", "gradient_norm ",
        "total_norm=", "norm: "}) {
    EXPECT_EQ(verdict(lines("step {n} loss 2.{n}1 " + key + "nan", 11, 40)), "nonfinite_gradients")
        << key;
  }
  for (const std::string key :
       {"Fp16 Grad Scale: ", "grad_scale: ", "amp/scale=", "scaler ", "LossScale=", "scale: "})
    EXPECT_EQ(gist(lines("step {n} loss {loss} " + key + "512", 1, 9)), "healthy 0 512") << key;
  EXPECT_EQ(gist(lines("step {n} loss {loss} lg_loss_scale 9", 1, 9)), "healthy 0 512");
  EXPECT_EQ(gist(lines("step {n} loss {loss} Logit Scale: 99.9 Clipping_scale=2.0 "
                       "max_grad_norm=1.0 best_loss=inf",
                       1, 9)),
            "healthy 0 NA");
}

TEST(ExplainForms, ReadsTheUsualWaysOfSayingThatAStepWasSkipped) {
  for (const char* line :
       {"WARNING: non-finite gradient, skipping update", "NaN loss detected, skip this batch",
        "Found inf in grads. Optimizer step skipped.",
        "The grad norm is nan. Skipping updating the model.", "loss is nan, ignoring the batch",
        "Inf gradient, will skip this step. No harm done if rare.", "found_inf: True"}) {
    EXPECT_EQ(gist(training + line + "\n" + lines("step {n} loss {loss}", 32, 60)), "healthy 1 NA")
        << line;
  }
  for (const char* line : {"Reducing loss scale to 256", "grad scale decreased from 512.0 to 256.0",
                           "Overflow, skipping step\nloss scale 512 -> 256",
                           "NaN gradients, skipping\nlowering the scale to 256"}) {
    EXPECT_EQ(gist(training + line + "\n" + lines("step {n} loss {loss}", 32, 60)), "healthy 1 256")
        << line;
  }
}

TEST(ExplainForms, ReadsTheUsualWaysOfSayingThatARunStopped) {
  for (const auto& [line, answer] :
       {std::pair{"Loss is nan, stopping training", "nonfinite_loss"},
        {"FloatingPointError: Loss became infinite or NaN at iteration=31!\n"
         "loss_dict = {'loss_0': nan, 'loss_1': nan, 'loss_2': nan}",
         "nonfinite_loss"},
        {"Batch 12: Invalid loss, terminating training", "nonfinite_loss"},
        {"Loss is not a number, stopping", "nonfinite_loss"},
        {"ERROR: Model diverged with loss = NaN.", "nonfinite_loss"},
        {"RuntimeError: Function 'MulBackward0' returned nan values in its 0th output.",
         "nonfinite_gradients"},
        {"RuntimeError: grad_scale is too small, exiting: 1e-10", "stuck_at_floor"}}) {
    EXPECT_EQ(verdict(training + line), answer) << line;
  }
  EXPECT_EQ(findings("Training will stop if the loss is NaN\n" + training),
            findings("\n" + training));
}

TEST(ExplainForms, ALineAboutTroubleThatWasNotUnderstoodRulesOutHealthyAndIsQuoted) {
  for (const char* line : {"Warning: NaN or Inf found in input tensor.",
                           "step 31 objective nan",
                           "overflow!",
                           "batch skipped",
                           "FoundInfinite",
                           "NaNLossError",
                           "step 31 | test acc 0.1 | loss nan",
                           "gradsHaveNaN=1",
                           "loss:nannan",
                           "The gradient is invalid",
                           "Optimizer step was not applied",
                           "\xe6\xba\xa2\xe5\x87\xba",
                           "RuntimeError: CUDA error: unknown",
                           "CUDA out of memory.",
                           "Killed",
                           "Segmentation fault",
                           "Grad scale is small: 1e-26",
                           "step 31 loss 2.0 reward: nan",
                           "step 31 loss 2.0 loss_mask nan",
                           "step 31 loss 2.0 num_overflows: 7",
                           "step 31 loss 2.0 (nan)",
                           "Traceback (most recent call last):",
                           "NaN gradients: skipped 50 of the last 60 steps",
                           "step 31 loss 2.0 max_grad_norm inf",
                           "{'train_runtime': 3, 'train_loss': nan}"}) {
    EXPECT_EQ(verdict(training + line), "inconclusive") << line;
    EXPECT_THAT(findings(training + line),
                HasSubstr(std::string("Line 31 was not understood: ") + line));
    EXPECT_EQ(verdict(line + ("\n" + training)), "healthy") << line;
  }
  EXPECT_THAT(findings(training + "\x07skip\x08"), HasSubstr(R"(\x07skip\x08)"));
  for (const char* line :
       {"step 31 loss 2.0 overflow: False nan_count: 0", "INFO inference with nanoGPT",
        "RelativeError: 0.1", "hasNaN=0", "getInfo", "step 31 loss 2.0 overflow cond: False",
        "val_loss improved from inf to 2.1", "step 31 loss 2.0 grad_norm 1.5 (inf)"}) {
    EXPECT_EQ(verdict(training + line), "healthy") << line;
  }
}

using Row = std::array<std::string, 3>;  // Step, loss and norm.

std::vector<std::string> in_every_form(const std::vector<Row>& rows) {
  const auto form = [&](std::string text, const char* pattern, const char* between,
                        const char* end) {
    for (const Row& row : rows)
      text += fmt::format(fmt::runtime(pattern), row[0], row[1], row[2]) +
              (&row == &rows.back() ? end : between);
    return text;
  };
  const char* object = R"({{"grad_norm": {2}, "loss": {1}, "step": {0}}})";
  return {
      form("", "step {} loss {} grad_norm {}", "\n", ""),
      form("", object, "\n", "\n"),
      form(R"({"global_step": 9, "note": "}\"[{", "log_history": [)", object, ", ",
           R"(], "max_steps": 9})"),
      form("[", object, ",", "]"),
      form("{\n  \"log_history\": [\n",
           "    {{\n      \"grad_norm\": {2},\n      \"loss\": {1},\n      \"step\": {0}\n    }}",
           ",\n", "\n  ]\n}\n"),
      form("step,train_loss,grad_norm,val_loss\n", "{0},{1},{2},\n{0},,,99", "\n", "\n"),
      form("\"Step\",\"test-run-1 - train/loss\",\"test-run-1 - train/loss__MIN\",\"test-run-1 - "
           "train/grad_norm\"\n",
           R"("{0}","{1}","{1}","{2}")", "\n", ""),
      boost::replace_all_copy(form("My run\n\nstep;loss;grad_norm\n", "{};{};{}", "\n", ""), ".",
                              ","),
      form("Step\tTraining Loss\tGrad Norm\n", "{}\t{}\t{}", "\n", ""),
      form("| step | loss | grad norm |\n|---|---|---|\n", "| {} | {} | {} |", "\n", ""),
      form("  Step  Training Loss  grad_norm\n",
           "  {}/999   {}   {}\nthe loss at this step was saved", "\n", ""),
  };
}

TEST(ExplainForms, TheSameDataGivesTheSameVerdictInAnyForm) {
  const std::vector<std::pair<std::string, std::function<std::array<double, 2>(int)>>> endings{
      {"healthy 0 NA", [](int n) { return std::array{2 + (1.0 / n), 1.0 + (n % 3)}; }},
      {"healthy 1 NA",
       [](int n) { return std::array{2 + (1.0 / n), n == 50 ? NAN : 1.0 + (n % 3)}; }},
      {"nonfinite_loss 0 NA", [](int) { return std::array<double, 2>{NAN, NAN}; }},
      {"nonfinite_loss 0 NA", [](int) { return std::array<double, 2>{0, NAN}; }},
      {"nonfinite_gradients 30 NA",
       [](int n) { return std::array<double, 2>{2 + (0.01 * (n % 3)), NAN}; }},
      {"stalling 10 NA",
       [](int n) { return std::array{2 + (1.0 / n), n % 3 == 0 ? INFINITY : 1.5}; }},
      {"diverging 0 NA",
       [](int n) { return std::array{std::pow(1.3, n - 36), std::pow(1.3, n - 36)}; }}};
  for (const auto& [answer, ending] : endings) {
    std::vector<Row> rows;
    for (int n = 1; n <= 70; ++n) {
      const auto [loss, norm] = n <= 40 ? std::array{2 + (1.0 / n), 1.0 + (n % 3)} : ending(n);
      rows.push_back({std::to_string(n), fmt::format("{:.4f}", loss), fmt::format("{:.4f}", norm)});
    }
    for (const std::string& text : in_every_form(rows))
      EXPECT_EQ(gist(text), answer) << text.substr(0, 200);
  }
}

TEST(ExplainForms, LongTablesAndDocumentsAreReadToTheEnd) {
  std::vector<Row> rows;
  for (int n = 1; n <= 40'000; ++n)
    rows.push_back(
        {std::to_string(n), n > 39'990 ? "NaN" : fmt::format("{:.6f}", 2 + (1.0 / n)), "1.5"});
  for (const std::string& text : in_every_form(rows)) {
    const Explanation found = explained(text);
    EXPECT_EQ(found.run.finite_losses.count, 39'990U) << text.substr(0, 200);
    EXPECT_EQ(found.run.final_bad_losses.first.step, 39'991U) << text.substr(0, 200);
  }
}

TEST(ExplainForms, ALineMayHaveAnyNumberOfKeys) {
  std::string line;
  for (int n = 0; n < 50'000; ++n) line += "part_loss_1 2.5 ";
  EXPECT_EQ(verdict(lines(line + "step {n} loss nan", 1, 2)), "nonfinite_loss");
}

TEST(ExplainForms, RowsThatLoseTheirLossAreNotHealthy) {
  EXPECT_EQ(verdict("loss\n" + lines("{loss}", 1, 20)), "healthy");
  EXPECT_EQ(verdict("step,loss\n" + lines("{n},{loss}", 1, 20) + lines("{n},", 21, 26)),
            "inconclusive");
  EXPECT_EQ(verdict(training + lines("step {n} loss: N/A", 31, 36)), "inconclusive");
  const std::string start = "step;loss\n" + lines("{n};{loss}", 1, 20);
  EXPECT_EQ(verdict(start + lines("{n};#NUM!", 21, 26)), "inconclusive");
  EXPECT_EQ(verdict(start + lines("{n};1 0{n},5", 21, 26)), "inconclusive");
  EXPECT_EQ(verdict(start + lines("1 0{n};nan", 21, 26)), "nonfinite_loss");
  EXPECT_EQ(verdict(training + lines(R"({{"step": {n}, "loss": null}})", 31, 36)), "inconclusive");
}

TEST(ExplainForms, OldYoloNamesOnlyThePartsOfItsLoss) {
  const std::string header = "  Epoch  gpu_mem  box  obj  cls  labels  img_size\n";
  const std::string start =
      lines(header + "  {n}/99  3.1G  {loss}  0.1  0.2  40  640: 100%|#| 8/8 [00:03<00:00]", 1, 9);
  EXPECT_EQ(verdict(start), "healthy");
  EXPECT_EQ(verdict(start + lines(header + "  {n}/99  3.1G  0.1  nan  0.2  40  640", 10, 12)),
            "nonfinite_loss");
}

TEST(ExplainForms, ADocumentThatWasCutShortHidesNothingAfterIt) {
  EXPECT_EQ(verdict("{\n  \"a\": [\n" + training + lines("step {n} loss nan", 31, 33)),
            "nonfinite_loss");
}

TEST(ExplainForms, NumbersKeepTheirSignsAndExponents) {
  for (const char* number :
       {"7", "-7", "0.25", "-0.25", "+2.5", "-.5", "1.5e-07", "-1.5E+03", "2e3", "1e-30",
        "12345678.12345", "0.000000001234567", "123456789012345678901234"}) {
    for (const std::string key : {"loss ", "loss=", "loss - ", "loss\n"})
      EXPECT_EQ(explained(key + number).run.last_loss, std::stod(number)) << key << number;
  }
}

TEST(ExplainForms, LinesAreCountedAsAnEditorDoesAcrossEveryBlock) {
  const auto line_of_the_nan = [](const std::string& text) {
    return explained(text).run.final_bad_losses.first.line;
  };
  const std::string log =
      lines("bar\r\x1b[1mstep {n}\xc2\xa0loss\x1b[0m {loss}", 1, 99'999) + "loss nan";
  EXPECT_EQ(explained(log).run.finite_losses.count, 99'999U);
  EXPECT_EQ(line_of_the_nan(log), 100'000U);
  EXPECT_EQ(line_of_the_nan(boost::replace_all_copy(log, "\n", "\r\n")), 100'000U);
  EXPECT_EQ(line_of_the_nan(boost::replace_all_copy(log, "\n", "\r")), 199'999U);
  EXPECT_EQ(line_of_the_nan("[\n" + lines(" {{\n  \"loss\": {loss}\n }},", 1, 30'000) +
                            " {\n  \"loss\": NaN\n }\n]"),
            90'002U);
}

TEST(ExplainForms, ALineOverTheLimitIsRefusedUnlessItIsJson) {
  for (const char filler : {'x', '7'}) {
    EXPECT_THAT([&] { explained(training + std::string(3'000'000, filler) + "\n"); },
                testing::ThrowsMessage<InputError>(HasSubstr("line 31 is longer")));
  }
  const std::string objects =
      boost::replace_all_copy(lines(R"({{"loss": {loss}}},)", 1, 90'000), "\n", "");
  EXPECT_EQ(verdict("state\nhistory: [" + objects + R"({"loss": NaN},{"loss": NaN}])"),
            "nonfinite_loss");
}

// 3,000 lines, in each of which `{0}` is another word.
std::string with_free_text(const std::string& pattern) {
  std::string text;
  for (int n = 1; n <= 3000; ++n) {
    std::string word = "zq";
    for (int rest = n; rest > 0; rest /= 10) word += "hjkquvwxyz"[rest % 10];
    text += fmt::format(fmt::runtime(pattern + "\n"), word, n, 2 + (1.0 / n));
  }
  return text;
}

TEST(ExplainForms, LinesThatDifferInFreeTextAreAllRead) {
  for (const auto& [header, line] : std::vector<std::pair<std::string, std::string>>{
           {"", "step {1} loss {2} file /data/{0}.jpg"},
           {"", "{0}.jpg: step {1} id={0}{1} loss {2} and {0}"},
           {"", R"({{"step": {1}, "prompt": "Say {0}, {1} times.", "loss": {2}}})"},
           {"", "step {1} {0}_loss {2}"},
           {"step,file,loss\n", "{1},{0}.jpg,{2}"}}) {
    const auto run = explained(header + with_free_text(line)).run;
    EXPECT_EQ(run.finite_losses.count, 3000U) << line;
    EXPECT_EQ(run.finite_losses.last.step, 3000U) << line;
    EXPECT_DOUBLE_EQ(run.last_loss, 2 + (1.0 / 3000)) << line;
  }
}

TEST(ExplainForms, FreeTextHidesNoWordThatMatters) {
  const std::string log = with_free_text("step {1} {0}, loss {2} {0}");
  EXPECT_EQ(verdict(log + "step 3001 zq, loss 2.0 some other words"), "healthy");
  for (const char* words : {"OVERFLOW", "reward nan", "grad_norm inf loss nan", "batch skipped"})
    EXPECT_EQ(verdict(log + "step 3001 zq, loss 2.0 " + words), "inconclusive") << words;
  EXPECT_EQ(explained(log + "step 3001 on test data, loss 9.5 zq").run.finite_losses.count, 3000U);
  EXPECT_EQ(gist(with_free_text("step {1} loss {2}\n10:00:00 NaN gradients on {0}.wav, skipping")),
            "nonfinite_gradients 3000 NA");
  EXPECT_LT(
      explained(with_free_text("step {1} {0}_loss {2}") + "step 3001 val_loss 9.5").run.last_loss,
      3);
  const std::string joined = with_free_text("step {1} {0} loss {2}");
  EXPECT_LT(explained(joined + "step 3001 best loss 9.5").run.last_loss, 3);
}

TEST(ExplainForms, APlaceInTheSourceIsNoFigure) {
  for (const std::string place : {"[loss_scaler.py:183:update_scale] ", "[loss.py:50] ",
                                  "loss.py 50 ", "model.loss:908 INFO ", "grad_norm.cpp:7] "}) {
    const Explanation found = explained(lines(place + "step {n} ce_loss {loss}", 1, 10));
    EXPECT_EQ(found.run.finite_losses.count, 10U) << place;
    EXPECT_EQ(found.run.last_loss, 2.1) << place;
    EXPECT_EQ(explained(lines(place + floor_skip, 1, 9)).run.records.count, 0U) << place;
  }
}

TEST(ExplainForms, ASteadyLossDoesNotVouchForAnotherThatRises) {
  const auto log = [](const std::string& first, const std::string& between,
                      const std::string& second, const std::string& end) {
    const std::string start = "step {n} " + first + " {loss}" + between + second;
    return lines(start + " {loss}", 1, 60) + lines(start + end, 61, 90);
  };
  for (const auto& [first, second] : {std::pair{"loss_d", "loss_g"}, {"loss_g", "loss_d"}}) {
    EXPECT_EQ(verdict(log(first, ", ", second, " {n}.5")), "diverging");
    EXPECT_NE(verdict(log(first, "\nstep {n} ", second, " {n}.5")), "healthy");
    EXPECT_EQ(verdict(log(first, "\nstep {n} ", second, " {loss}")), "healthy");
  }
  EXPECT_EQ(verdict(lines("step {n} rec_loss 0.1{n} gan_loss 0", 1, 60) +
                    lines("step 10{n} rec_loss 0.1 gan_loss {to}", 1, 9)),
            "healthy");
  EXPECT_EQ(explained("box_loss 1.5, cls_loss 2, kl_loss 9").run.last_loss, 3.5);
  EXPECT_EQ(explained("box_loss 1.5, cls_loss 2, loss 3").run.last_loss, 3);
}

TEST(ExplainForms, EachStepsLossCountsOnce) {
  const std::string twice = "Iteration {n}, loss = {loss}\n  output #0: loss = {loss}";
  EXPECT_EQ(explained(lines(twice, 1, 20)).run.finite_losses.count, 20U);
  EXPECT_EQ(verdict(lines(twice, 1, 20) + "Iteration 21, loss = nan\n  output #0: loss = nan"),
            "inconclusive");
  EXPECT_EQ(
      gist("step 1 cat loss 2.5\nstep 2 dog loss 2.4\nstep 3 owl loss 2.3\nstep 4 elk loss 2.2"),
      "healthy 0 NA");
}

TEST(ExplainForms, APerplexityStandsInForALossThatIsNotShown) {
  const std::string start = lines("Iter {n} ; PPL {to} ;", 1, 9);
  EXPECT_EQ(verdict(start + "Validation perplexity: nan"), "inconclusive");
  EXPECT_DOUBLE_EQ(explained(start).run.last_loss, std::log(128));
  EXPECT_EQ(verdict(start + lines("Iter {n} ; PPL nan ;", 10, 11)), "nonfinite_loss");
  EXPECT_EQ(verdict(training + lines("perplexity inf", 1, 3)), "inconclusive");
  EXPECT_EQ(verdict(lines("ppl: {to}", 1, 9)), "inconclusive");
  EXPECT_EQ(verdict(start + lines("Iter {n} ; PPL 1.00 ;", 10, 15)), "inconclusive");
  EXPECT_EQ(explained("ppl 7.4 loss 2").run.last_loss, 2);
  EXPECT_DOUBLE_EQ(explained("step 1 train/Perplexity=195,153").run.last_loss, std::log(195'153));
}

TEST(ExplainForms, TheWordsOfAPromptDoNotMakeALineOneOfEvaluation) {
  EXPECT_EQ(verdict(training + lines(R"({{"prompt": "Write a test for it", "loss": NaN}})", 1, 2)),
            "nonfinite_loss");
  EXPECT_EQ(verdict(training + lines(R"({{"split": "test", "loss": NaN}})", 1, 2)), "inconclusive");
}

TEST(ExplainForms, AColumnMayNameWhatItIsTheLossOf) {
  const Explanation found = explained("E   #    LOSS TAGGER  LOSS NER  SCORE\n" +
                                      lines("0  {tens}  0.5  {loss}  0.9", 1, 10));
  EXPECT_EQ(found.verdict, Verdict::healthy);
  EXPECT_EQ(found.run.last_loss, 2.6);
  EXPECT_EQ(found.run.finite_losses.last.step, 100U);
}

TEST(ExplainForms, StepsInOneLineAreToldFromFirstToLast) {
  EXPECT_THAT(findings(R"([{"step": 1, "loss": NaN}, {"step": 2, "loss": NaN}])"),
              HasSubstr("from step 1 (line 1) to step 2 (line 1)"));
}

TEST(ExplainForms, ASentenceIsNoHeader) {
  for (const std::string sentence : {"loss of batch", "We now print its mean training loss, step"})
    EXPECT_EQ(
        explained(sentence + "\n" + lines("{n} {n} {n}\n{n},{n}", 1, 9)).run.finite_losses.count,
        0U)
        << sentence;
}

}  // namespace
}  // namespace scalekeeper::analysis
