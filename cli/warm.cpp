#include <fmt/core.h>

#include <algorithm>

#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/stopwatch.h"
#include "core/fail.h"
#include "cuda/launch/backend.h"

namespace moefuse::cli {
namespace {

DType parse_input_dtype(const std::string& name) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    if (name == to_string(dtype)) return dtype;
  }
  fail("--dtype: expected bfloat16, float16 or float32, got '{}'", name);
}

}  // namespace

void warm(const Model& model, const std::string& input_dtype) {
  const DType input = parse_input_dtype(input_dtype);
  if (const auto objection = cuda::why_unsupported(model.shapes())) {
    fail("{} has no GPU kernels to compile: {}", model.name(), *objection);
  }
  const std::vector<cuda::Program> programs = cuda::programs(model.shapes(), input);
  std::vector<cuda::Binary> binaries;
  const double seconds = seconds_of([&] {
    const Progress progress("compiling");
    binaries = cuda::compile(programs);
  });
  for (const cuda::Binary& binary : binaries) {
    if (binary.why_not_stored.empty()) continue;
    fail<FileError>("the kernels compiled, but were not kept: {}", binary.why_not_stored);
  }

  fmt::print("model   {}\ncache   {}\n", model.title(), cuda::cache_directory().string());
  for (std::size_t i = 0; i < programs.size(); ++i) {
    fmt::print("        {:<9} {}\n", binaries[i].from_cache ? "cached" : "compiled",
               programs[i].name);
  }
  fmt::print("ready   in {:.2f} s, {} of {} from the cache\n", seconds,
             std::ranges::count(binaries, true, &cuda::Binary::from_cache), binaries.size());
}

}  // namespace moefuse::cli
