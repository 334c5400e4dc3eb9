#include "cuda/launch/ops.h"

#include <algorithm>

#include "cuda/kernels/params/ops.h"
#include "cuda/launch/arguments.h"
#include "cuda/launch/configs.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/memo.h"

namespace moefuse::cuda {
namespace {

// Enough to fill the card many times over. Beyond that, blocks loop.
constexpr std::int64_t kMaxBlocks = 1 << 16;

struct Kernels {
  Kernel activate;
  Kernel reduce;
  Kernel gather;
  Kernel quantize;
};

const Kernels& kernels_of(int device) {
  static Memo<std::pair<int, Target>, Kernels> kernels;
  const Target target = target_of(device);
  return kernels.get({device, target}, [&] {
    const std::vector<char> cubin = compile(ops_program(target)).cubin;
    const auto load = [&](const char* name) {
      return Kernel(device, cubin, name, 0, target.is_hopper());
    };
    return Kernels{load("moefuse_activate"), load("moefuse_reduce"), load("moefuse_gather"),
                   load("moefuse_quantize")};
  });
}

OpOutput output_of(const Tensor& out) {
  return {matrix_of(out), out.shape[0], static_cast<int>(out.shape[1]),
          static_cast<int>((out.shape[1] + kOpThreads - 1) / kOpThreads)};
}

template <typename Params>
void launch(const Kernel& kernel, int device, std::int64_t blocks, const Params& params,
            Stream stream) {
  const ContextScope context(device);
  kernel.launch({static_cast<unsigned>(blocks), kOpThreads}, &params, stream);
}

template <typename Params>
void launch(const Kernel& kernel, int device, const Params& params, Stream stream) {
  launch(kernel, device, std::min(params.out.rows * params.out.runs_per_row, kMaxBlocks), params,
         stream);
}

}  // namespace

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out, Stream stream) {
  const int device = out.device.index;
  launch(kernels_of(device).activate, device,
         ActivateParams{matrix_of(gate), matrix_of(up), output_of(out), params}, stream);
}

void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream) {
  const int device = out.device.index;
  const ReduceParams params = {.values = {values.data, values.strides[0], values.dtype},
                               .weights = matrix_of(weights),
                               .out = output_of(out),
                               .slot_stride = values.strides[1],
                               .slots = static_cast<int>(values.shape[1])};
  launch(kernels_of(device).reduce, device, params, stream);
}

void gather(const Tensor& source, const Tensor& rows, const Tensor& out, Stream stream) {
  const int device = out.device.index;
  const GatherParams params = {.source = static_cast<const char*>(source.data),
                               .source_pitch = source.strides[0] * size_of(source.dtype),
                               .rows = static_cast<const std::int32_t*>(rows.data),
                               .rows_stride = rows.strides[0],
                               .out = static_cast<char*>(out.data),
                               .row_bytes = static_cast<int>(out.shape[1] * size_of(out.dtype))};
  launch(kernels_of(device).gather, device, out.shape[0], params, stream);
}

void quantize(const Tensor& x, const Tensor& codes, const Tensor& scales, Stream stream) {
  const int device = x.device.index;
  const QuantizeParams params = {.x = matrix_of(x),
                                 .codes = matrix_of(codes),
                                 .scales = matrix_of(scales),
                                 .rows = x.shape[0],
                                 .width = static_cast<int>(x.shape[1]),
                                 .x_is_aligned = has_aligned_rows(x)};
  launch(kernels_of(device).quantize, device, std::min(params.rows, kMaxBlocks), params, stream);
}

void warm_ops(int device) { kernels_of(device); }

}  // namespace moefuse::cuda
