// One MoE layer with random weights, as llama.cpp runs it on the CPU.
#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <string>
#include <vector>

#include "moefuse/spec.h"

namespace moefuse::bench {

struct Shape {
  std::string name;
  int hidden;
  int inner;
  int experts;
  int top_k;
};

class GgmlLayer {
 public:
  GgmlLayer(const Shape& shape, ggml_type format, int threads);

  // The same layer, on the weights as a GGUF file has them.
  LayerSpec spec() const;
  bool is_repacked() const { return repacked_.down != plain_.down; }

  // Builds the graph. `x` and `out` are then [T, H], and stay apart.
  void prepare(std::int64_t tokens);
  void run() const;
  Tensor x() const;
  Tensor out() const;

 private:
  struct Projections {
    ggml_tensor* gate;
    ggml_tensor* up;
    ggml_tensor* down;
  };

  Projections allocate(ggml_type format, ggml_backend_buffer_type_t memory);
  void repack(ggml_type format);

  Shape shape_;
  ggml_backend_ptr backend_;
  ggml_context_ptr weights_context_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
  ggml_tensor* router_ = nullptr;
  Projections plain_{};
  Projections repacked_{};
  ggml_context_ptr graph_context_;
  ggml_gallocr_ptr allocator_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* x_ = nullptr;
  ggml_tensor* out_ = nullptr;
};

// Fills a packed tensor with copies of the pattern's bytes.
void repeat(const Tensor& pattern, const Tensor& all);

std::vector<float> random_normal(std::int64_t count, float deviation, unsigned seed);

}  // namespace moefuse::bench
