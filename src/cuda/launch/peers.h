// The layer kernel as one of several ranks. Arguments arrive validated, but for their number.
#pragma once

#include <cstdint>
#include <memory>

#include "cuda/launch/call.h"
#include "cuda/launch/layer_kernel.h"
#include "cuda/runtime/memo.h"
#include "moefuse/distributed.h"

namespace moefuse::detail {

// A shard without a router weight stands for experts alone.
class PeerRunner {
 public:
  // Need shapes alone.
  static std::int64_t buffer_bytes(const LayerSpec& shard, Rank rank, int max_tokens);
  static cuda::KernelConfig config(const LayerSpec& shard, cuda::CallKind call, int ranks,
                                   int max_tokens);

  // `own` are the shard's experts.
  PeerRunner(LayerSpec shard, ExpertRange own, Peers peers);

  void run_layer(const Tensor& x, const Tensor& out, Stream stream, const Extras& extras) const;
  void run_experts(const Fp8Rows& x, const Choice& choice, const Tensor& out, Stream stream,
                   const std::optional<Tensor>& received) const;
  void warm(DType input) const;
  void check() const;

 private:
  int device() const { return shard_.experts.gate_up.device.index; }
  int ranks() const { return static_cast<int>(peers_.buffers.size()); }
  const cuda::LayerKernel& kernel_for(cuda::CallKind call) const;
  cuda::Launch begin(const Tensor& x) const;
  void run(cuda::CallKind call, cuda::Launch& launch, Stream stream) const;

  cuda::LayerParams constants_;
  LayerSpec shard_;
  Router router_;
  Peers peers_;
  std::shared_ptr<void> status_;
  mutable cuda::Memo<cuda::CallKind, cuda::LayerKernel> kernels_;
};

}  // namespace moefuse::detail
