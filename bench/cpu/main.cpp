// Times one layer beside ggml, and prints the tables of docs/performance.md.
#include <cblas.h>
#include <fmt/core.h>
#include <ggml-cpu.h>
#include <hwy/targets.h>
#include <omp.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>

#include "cli/limits.h"
#include "cli/stopwatch.h"
#include "core/parts.h"
#include "cpu/backend.h"
#include "ggml_layer.h"
#include "moefuse/layer.h"
#include "reference/compare.h"
#include "scaled_layers.h"

namespace moefuse::bench {
namespace {

const std::vector<Shape> kShapes = {{"qwen3-30b", 2048, 768, 128, 8},
                                    {"wide-experts", 2048, 1792, 32, 4}};

// Both round activations, in different groups. More than this means that one is wrong.
constexpr double kLargestDifference = 5e-2;

constexpr std::int64_t kSmallestGemmBatch = 128;

// Of all but the first, which warms things up.
double median(std::vector<double> values) {
  values.erase(values.begin());
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Reads 128 MiB that no cache holds, as eight streams for each thread, which is faster than
// fewer. It also evicts the layer's weights, as a model's other layers do between two calls.
double read_bytes_per_second() {
  constexpr std::int64_t kStreams = 8;
  constexpr std::int64_t kStreamWords = 24'584;
  constexpr std::int64_t kPieces = 85;
  constexpr std::int64_t kWords = kPieces * kStreams * kStreamWords;
  constexpr std::int64_t kLineWords = 8;
  constexpr int kTurns = 4;
  static const std::vector<std::int64_t> kOnes(kTurns * kWords, 1);
  static int turn = 0;
  const std::int64_t* words = &kOnes[turn++ % kTurns * kWords];
  std::int64_t lines = 0;
  const double seconds = cli::seconds_of([&] {
#pragma omp parallel for schedule(dynamic) reduction(+ : lines)
    for (std::int64_t piece = 0; piece < kPieces; ++piece) {
      for (std::int64_t i = 0; i < kStreamWords; i += kLineWords) {
        for (std::int64_t stream = 0; stream < kStreams; ++stream) {
          lines += words[(piece * kStreams + stream) * kStreamWords + i];
        }
      }
    }
  });
  return static_cast<double>(lines * kLineWords * sizeof(std::int64_t)) / seconds;
}

// On large square matrices, where OpenBLAS is at its best.
double sgemm_flops_per_second() {
  constexpr int kSide = 2048;
  static const std::vector<float> kFactor(std::size_t{kSide} * kSide, 0.5F);
  static std::vector<float> product(kFactor.size());
  return 2.0 * kSide * kSide * kSide / cli::seconds_of([&] {
           cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, kSide, kSide, kSide, 1,
                       kFactor.data(), kSide, kFactor.data(), kSide, 0, product.data(), kSide);
         });
}

// The router's, and those of each expert that some token goes to.
double weight_bytes(const Layer& layer, const Tensor& x) {
  const LayerSpec& spec = layer.spec();
  const Dims shape = {x.shape[0], spec.routing.top_k};
  const Choice choice = {Tensor::empty(DType::kI32, shape), Tensor::empty(DType::kF32, shape)};
  layer.route(x, choice);
  const std::vector<std::int64_t> ids = reference::read_ids(choice.ids).values;
  const std::int64_t used = std::ssize(std::set(ids.begin(), ids.end()));
  std::int64_t bytes = spec.router_weight.num_bytes();
  for (const Projection& projection : stored_projections(spec.experts)) {
    for (const auto& part :
         {std::optional(projection.weights), projection.scales, projection.zero_points}) {
      if (part) bytes += used * (*part)[0].num_bytes();
    }
  }
  return static_cast<double>(bytes);
}

struct Timing {
  double ours;
  double ggml;
  double bytes;
  double bandwidth;
  // 0 where the comparison means nothing: for quantised weights, or a small batch.
  double sgemm;
};

// Everything takes turns, so that a change in the machine's speed reaches all.
Timing time_both(GgmlLayer& peer, std::int64_t tokens, int rounds) {
  const Layer layer(peer.spec());
  peer.prepare(tokens);
  const Tensor x = peer.x();
  const Tensor out = Tensor::empty(DType::kF32, x.shape);
  std::memcpy(x.data, random_normal(x.num_elements(), 1, 9).data(), x.num_bytes());
  const bool is_like_sgemm =
      tokens >= kSmallestGemmBatch && !is_gguf(layer.spec().experts.down.dtype);
  std::vector<double> ours;
  std::vector<double> ggml;
  std::vector<double> bandwidth;
  std::vector<double> sgemm;
  for (int round = 0; round <= rounds; ++round) {
    sgemm.push_back(is_like_sgemm ? sgemm_flops_per_second() : 0);
    bandwidth.push_back(read_bytes_per_second());
    ours.push_back(cli::seconds_of([&] { layer(x, out); }));
    read_bytes_per_second();
    ggml.push_back(cli::seconds_of([&] { peer.run(); }));
  }
  const double difference =
      reference::relative_error(reference::read_values(out), reference::read_values(peer.out()))
          .batch;
  if (difference > kLargestDifference) {
    throw std::runtime_error(fmt::format("the outputs differ from ggml's by {:.3g}", difference));
  }
  return {median(ours), median(ggml), weight_bytes(layer, x), median(bandwidth), median(sgemm)};
}

ggml_type parse_format(const std::string& name) {
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    const char* known = ggml_type_name(static_cast<ggml_type>(type));
    if (known != nullptr && name == known) return static_cast<ggml_type>(type);
  }
  throw std::invalid_argument("--formats: expected ggml's name for a type, such as q4_K, got " +
                              name);
}

std::string share_of_bandwidth(double bytes, double seconds, double bandwidth) {
  return fmt::format("{:.0f}% of {:.0f} GB/s", 100 * bytes / seconds / bandwidth, bandwidth / 1e9);
}

void report_beside_ggml(const Shape& shape, const std::vector<std::string>& formats,
                        const std::vector<int>& batches, int rounds) {
  std::string head = "| Weights |";
  std::string rule = "|---|";
  for (const int tokens : batches) {
    head += tokens == 1 ? " 1 token | Of bandwidth |" : fmt::format(" {} tokens |", tokens);
    rule += tokens == 1 ? "---|---|" : "---|";
  }
  fmt::print("\nmoefuse's ms / ggml's, and the speed-up:\n\n{}\n{}\n", head, rule);
  for (const std::string& format : formats) {
    GgmlLayer peer(shape, parse_format(format), omp_get_max_threads());
    fmt::print("| {}{} |", format, peer.is_repacked() ? ", repacked" : "");
    for (const int tokens : batches) {
      // Short calls vary more, and cost less.
      const Timing time = time_both(peer, tokens, rounds * std::clamp(64 / tokens, 1, 10));
      fmt::print(" {:.3g} / {:.4g}, {:.2f}x", time.ours * 1e3, time.ggml * 1e3,
                 time.ggml / time.ours);
      if (tokens == 1)
        fmt::print(" | {}", share_of_bandwidth(time.bytes, time.ours, time.bandwidth));
      if (time.sgemm > 0) {
        const double flops =
            2.0 * tokens * shape.hidden * (3 * shape.top_k * shape.inner + shape.experts);
        fmt::print(" ({:.0f}% of SGEMM's {:.0f} GFLOP/s)", 100 * flops / time.ours / time.sgemm,
                   time.sgemm / 1e9);
      }
      fmt::print(" |");
    }
    fmt::print("\n");
    std::fflush(stdout);
  }
}

void report_beside_bf16(const Shape& shape, int rounds) {
  const auto specs = scaled_layers(shape);
  const Tensor x = Tensor::empty(DType::kF32, {1, shape.hidden});
  const Tensor out = Tensor::empty(DType::kF32, x.shape);
  std::memcpy(x.data, random_normal(x.num_elements(), 1, 9).data(), x.num_bytes());
  std::vector<Layer> layers;
  for (const auto& [name, spec] : specs) layers.emplace_back(spec);
  std::vector<std::vector<double>> seconds(layers.size());
  std::vector<double> bandwidth;
  for (int round = 0; round <= 10 * rounds; ++round) {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      bandwidth.push_back(read_bytes_per_second());
      seconds[i].push_back(cli::seconds_of([&] { layers[i](x, out); }));
    }
  }
  fmt::print(
      "\n| Weights | 1 token, ms | Speed-up over BF16 | Of bandwidth |\n|---|---|---|---|\n");
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const double time = median(seconds[i]);
    fmt::print("| {} | {:.3g} | {:.2f}x | {} |\n", specs[i].first, time * 1e3,
               median(seconds[0]) / time,
               share_of_bandwidth(weight_bytes(layers[i], x), time, median(bandwidth)));
  }
}

void report(const Shape& shape, const std::vector<std::string>& formats,
            const std::vector<int>& batches, int rounds) {
  fmt::print(
      "\n{}: H {}, I {}, E {}, k {}. {} threads of {}, with an FP32 peak of {:.0f} GFLOP/s.\n",
      shape.name, shape.hidden, shape.inner, shape.experts, shape.top_k, omp_get_max_threads(),
      cpu::instruction_set(), cli::measure_cpu_limits().flops_per_second / 1e9);
  if (std::ranges::count(batches, 1) > 0) report_beside_bf16(shape, rounds);
  report_beside_ggml(shape, formats, batches, rounds);
}

}  // namespace
}  // namespace moefuse::bench

int main(int argc, char** argv) {
  using moefuse::bench::kShapes;
  std::vector<std::string> shapes;
  for (const auto& shape : kShapes) shapes.push_back(shape.name);
  std::vector<std::string> formats = {
      "bf16",   "q8_0",   "q6_K", "q5_K",  "q5_1",    "q5_0", "q4_K",  "q4_1",   "q4_0",   "mxfp4",
      "iq4_nl", "iq4_xs", "q3_K", "iq3_s", "iq3_xxs", "q2_K", "iq2_s", "iq2_xs", "iq2_xxs"};
  std::vector<int> tokens = {1, 32, 512};
  int rounds = 5;
  CLI::App app("Times one MoE layer beside ggml. OMP_NUM_THREADS sets the threads of both.");
  app.option_defaults()->delimiter(',')->always_capture_default();
  app.add_option("--shapes", shapes)->check(CLI::IsMember(std::vector(shapes)));
  app.add_option("--formats", formats);
  app.add_option("--tokens", tokens)->check(CLI::PositiveNumber);
  app.add_option("--rounds", rounds)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  // Beside a ggml that was built for AVX2, moefuse keeps to that too.
  if (ggml_cpu_has_avx2() && !ggml_cpu_has_avx512()) hwy::DisableTargets(HWY_AVX2 - 1);
  ggml_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) fmt::print(stderr, "{}", text);
      },
      nullptr);
  try {
    for (const auto& shape : kShapes) {
      if (std::ranges::count(shapes, shape.name) > 0)
        moefuse::bench::report(shape, formats, tokens, rounds);
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
