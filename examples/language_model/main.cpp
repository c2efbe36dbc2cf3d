// Trains a small language model in fp16 under scalekeeper, and then in fp32 to compare.
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>
#include <scalekeeper/scaler.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "model.hpp"

namespace {

constexpr const char* usage =
    "usage: language_model [TEXT_FILE] [--unscaled | --break-forward]\n"
    "  --unscaled       train in fp16 with no loss scale, which does worse\n"
    "  --break-forward  make the fp16 forward pass overflow mid-run, which stops it\n";

constexpr int steps = 1500;
constexpr std::size_t batch = 128;
constexpr std::size_t text_limit = std::size_t{64} << 20;

struct Run {
  bool half_precision = true;
  bool scaled = true;
  bool break_forward = false;
};

std::vector<std::size_t> draw(std::mt19937& random, std::string_view text, std::size_t count) {
  std::vector<std::size_t> positions(count);
  for (std::size_t& position : positions)
    position = Model::context + (random() % (text.size() - Model::context));
  return positions;
}

// Returns the final loss on a large sample of the text.
float train(std::string_view text, const Run& run) {
  Model model(run.half_precision);
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are compared
  const std::vector<scalekeeper::Tensor> gradients = model.gradients();
  // Leaves out the changes of scale between skips, which the progress lines show.
  const auto print = [](const scalekeeper::Report& report) {
    using Kind = scalekeeper::Report::Kind;
    if (report.kind != Kind::scale_change && report.kind != Kind::failure)
      std::printf("  %s\n", report.message().c_str());
  };
  scalekeeper::Scaler scaler(
      {.scaling = run.scaled ? scalekeeper::Scaling::dynamic : scalekeeper::Scaling::none}, print);
  scaler.find_origins_with([&] { return model.find_origin(); });

  for (int step = 1; step <= steps; ++step) {
    if (run.break_forward && step == steps / 3) model.inflate_activations();
    const float loss = model.forward(text, draw(random, text, batch));
    if (step == 1 || step % 150 == 0) {
      std::printf("step %4d  loss %.3f  scale %-10.10g  %s\n", step, loss, scaler.scale(),
                  std::string(to_string(scaler.state())).c_str());
    }
    model.backward(scaler.scale());
    const scalekeeper::Decision decision = scaler.step(loss, gradients);
    if (!decision.apply()) continue;
    scalekeeper::cpu::multiply(gradients, decision.multiplier);
    model.update(0.004F * static_cast<float>(steps + 1 - step) / steps);
  }
  return model.forward(text, draw(random, text, 16384));
}

std::string read_text(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(text_limit, '\0');
  text.resize(file.read(text.data(), text_limit).gcount());
  if (!file.is_open() || file.bad())
    throw std::runtime_error(std::string("cannot read the text: ") + std::strerror(errno));
  if (text.size() < 100)
    throw std::runtime_error("the text is too short: it needs 100 bytes or more");
  std::printf("Training on %s%zu bytes of text.\n", text.size() == text_limit ? "the first " : "",
              text.size());
  return text;
}

}  // namespace

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  Run run;
  const char* path = nullptr;
  for (int i = 1; i < argc; ++i) {
    const std::string_view argument = argv[i];
    if (argument == "--unscaled") {
      run.scaled = false;
    } else if (argument == "--break-forward") {
      run.break_forward = true;
    } else if (argument.starts_with('-') || path != nullptr) {
      std::fputs(usage, stderr);
      return argument == "--help" ? 0 : 2;
    } else {
      path = argv[i];
    }
  }
  const std::string text = read_text(path != nullptr ? path : DEFAULT_TEXT);
  std::printf("\nfp16, %s:\n", run.scaled ? "with a dynamic loss scale" : "with no loss scale");
  const float half = train(text, run);
  std::printf("\nfp32, for comparison:\n");
  const float full = train(text, {.half_precision = false, .scaled = false});
  std::printf("\nFinal loss: %.4f in fp16 and %.4f in fp32, a difference of %+.2f%%\n", half, full,
              100 * (half - full) / std::max(full, 1e-6F));
  return 0;
} catch (const scalekeeper::TrainingFailed& failure) {
  std::fprintf(stderr, "\n%s\n", failure.what());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
