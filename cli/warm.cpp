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

cuda::Target target_for(const std::optional<std::string>& architecture) {
  if (architecture) return cuda::target_named(*architecture, "--arch");
  if (!cuda::why_unavailable(0)) return cuda::target_of(0);
  return cuda::forced_target().value_or(cuda::kHopper);
}

}  // namespace

void warm(const Model& model, const std::string& input_dtype,
          const std::optional<std::string>& architecture) {
  const DType input = parse_input_dtype(input_dtype);
  if (const auto objection = cuda::why_unsupported(model.shapes())) {
    fail("{} has no GPU kernels to compile: {}", model.name(), *objection);
  }
  const cuda::Target target = target_for(architecture);
  cuda::require_compiler_for(target);
  const std::vector<cuda::Program> programs = cuda::programs(model.shapes(), input, target);
  std::vector<cuda::Binary> binaries;
  const double seconds = seconds_of([&] {
    const Progress progress("compiling");
    binaries = cuda::compile(programs);
  });
  for (const cuda::Binary& binary : binaries) {
    if (binary.why_not_stored.empty()) continue;
    fail<FileError>("the kernels compiled, but were not kept: {}", binary.why_not_stored);
  }

  fmt::print("model   {}\ngpu     {}\ncache   {}\n", model.title(), target.name(),
             cuda::cache_directory().string());
  for (std::size_t i = 0; i < programs.size(); ++i) {
    fmt::print("        {:<9} {}\n", binaries[i].from_cache ? "cached" : "compiled",
               programs[i].name);
  }
  fmt::print("ready   in {:.2f} s, {} of {} from the cache\n", seconds,
             std::ranges::count(binaries, true, &cuda::Binary::from_cache), binaries.size());
}

}  // namespace moefuse::cli
