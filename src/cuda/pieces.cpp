#include "cuda/pieces.h"

#include <algorithm>

#include "cuda/arguments.h"
#include "cuda/device.h"
#include "cuda/kernels/piece_params.h"
#include "cuda/memo.h"
#include "cuda/programs.h"

namespace moefuse::cuda {
namespace {

// Enough to fill the card many times over. Beyond that, blocks loop.
constexpr std::int64_t kMaxBlocks = 1 << 16;

struct Kernels {
  Kernel activate;
  Kernel reduce;
};

const Kernels& kernels_of(int device) {
  static Memo<int, Kernels> kernels;
  return kernels.get(device, [&] {
    const Program program = pieces_program();
    const std::vector<char> cubin = compile({&program, 1})[0].cubin;
    return Kernels{Kernel(device, cubin, "moefuse_activate"),
                   Kernel(device, cubin, "moefuse_reduce")};
  });
}

PieceOutput output_of(const Tensor& out) {
  return {matrix_of(out), out.shape[0], static_cast<int>(out.shape[1]),
          static_cast<int>((out.shape[1] + kPieceThreads - 1) / kPieceThreads)};
}

template <typename Params>
void launch(const Kernel& kernel, int device, const Params& params, Stream stream) {
  const std::int64_t blocks = std::min(params.out.rows * params.out.runs_per_row, kMaxBlocks);
  const ContextScope context(device);
  kernel.launch({static_cast<unsigned>(blocks), kPieceThreads}, &params, stream);
}

}  // namespace

Program pieces_program() {
  return {.name = "pieces",
          .purpose = "the activation and the weighted sum on their own",
          .source = "#include \"cuda/kernels/piece_kernels.cuh\"\n"};
}

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out, Stream stream) {
  const int device = out.device.index;
  launch(kernels_of(device).activate, device,
         ActivateParams{matrix_of(gate), matrix_of(up), output_of(out), params}, stream);
}

void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream) {
  const int device = out.device.index;
  const ReduceParams params = {.values = {values.data, values.strides[0], element_of(values.dtype)},
                               .weights = matrix_of(weights),
                               .out = output_of(out),
                               .slot_stride = values.strides[1],
                               .slots = static_cast<int>(values.shape[1])};
  launch(kernels_of(device).reduce, device, params, stream);
}

}  // namespace moefuse::cuda
