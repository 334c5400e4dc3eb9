#include "ggml_layer.h"

#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>

#include "tensors.h"
#include "tests/gguf/blocks.h"

namespace moefuse::bench {
namespace {

constexpr float kSmallestSum = 0x1p-14F;

ggml_context_ptr make_context() {
  return ggml_context_ptr(
      ggml_init({256 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
}

// Making every row would take minutes, so a few hundred repeat. Any bytes are a valid block, and
// the i-quants' quantisers take seconds to start.
void fill_randomly(ggml_tensor* weights, unsigned seed) {
  constexpr int kDistinctRows = 251;
  const int width = static_cast<int>(weights->ne[0]);
  const Tensor all = llama::view_of(*weights);
  if (is_gguf(all.dtype)) {
    return repeat(test::random_blocks(all.dtype, 1, kDistinctRows, width, seed), all);
  }
  const std::vector<float> values = random_normal(std::int64_t{kDistinctRows} * width,
                                                  1 / std::sqrt(static_cast<float>(width)), seed);
  const Tensor rows = Tensor::empty(all.dtype, {kDistinctRows, width});
  ggml_quantize_chunk(weights->type, values.data(), rows.data, 0, kDistinctRows, width, nullptr);
  repeat(rows, all);
}

}  // namespace

void repeat(const Tensor& pattern, const Tensor& all) {
  const std::int64_t size = pattern.num_bytes();
  const std::int64_t bytes = all.num_bytes();
#pragma omp parallel for
  for (std::int64_t at = 0; at < bytes; at += size) {
    std::memcpy(static_cast<std::byte*>(all.data) + at, pattern.data, std::min(size, bytes - at));
  }
}

std::vector<float> random_normal(std::int64_t count, float deviation, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

GgmlLayer::GgmlLayer(const Shape& shape, ggml_type format, int threads)
    : shape_(shape), backend_(ggml_backend_cpu_init()), weights_context_(make_context()) {
  ggml_backend_cpu_set_n_threads(backend_.get(), threads);
  router_ = ggml_new_tensor_2d(weights_context_.get(), GGML_TYPE_F32, shape.hidden, shape.experts);
  plain_ = repacked_ = allocate(format, ggml_backend_cpu_buffer_type());
  unsigned seed = 0;
  for (ggml_tensor* weights : {router_, plain_.gate, plain_.up, plain_.down})
    fill_randomly(weights, ++seed);
  repack(format);
}

GgmlLayer::Projections GgmlLayer::allocate(ggml_type format, ggml_backend_buffer_type_t memory) {
  const auto matrices = [&](int columns, int rows) {
    return ggml_new_tensor_3d(weights_context_.get(), format, columns, rows, shape_.experts);
  };
  const Projections projections = {matrices(shape_.hidden, shape_.inner),
                                   matrices(shape_.hidden, shape_.inner),
                                   matrices(shape_.inner, shape_.hidden)};
  buffers_.emplace_back(ggml_backend_alloc_ctx_tensors_from_buft(weights_context_.get(), memory));
  return projections;
}

// As llama.cpp's loader does: the first of the CPU's own kinds of memory that can run the product.
void GgmlLayer::repack(ggml_type format) {
  ggml_backend_dev_t cpu = ggml_backend_get_device(backend_.get());
  const auto kinds =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
  for (ggml_backend_buffer_type_t* kind = kinds(cpu); *kind != nullptr; ++kind) {
    const ggml_context_ptr context = make_context();
    ggml_tensor* probe = ggml_dup_tensor(context.get(), plain_.gate);
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(*kind, 0));
    probe->buffer = empty.get();
    ggml_tensor* product = ggml_mul_mat_id(
        context.get(), probe, ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, shape_.hidden, 1),
        ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, 1));
    if (!ggml_backend_dev_supports_op(cpu, product)) continue;
    repacked_ = allocate(format, *kind);
    for (const auto part : {&Projections::gate, &Projections::up, &Projections::down}) {
      ggml_backend_tensor_set(repacked_.*part, (plain_.*part)->data, 0, ggml_nbytes(plain_.*part));
    }
    return;
  }
}

LayerSpec GgmlLayer::spec() const {
  return {.router_weight = llama::view_of(*router_)[0][0],
          .routing = {.num_experts = shape_.experts,
                      .top_k = shape_.top_k,
                      .normalize = true,
                      .norm_min = kSmallestSum},
          .experts = {.gate_up = llama::view_of(*plain_.gate)[0],
                      .down = llama::view_of(*plain_.down)[0],
                      .up = llama::view_of(*plain_.up)[0]}};
}

void GgmlLayer::prepare(std::int64_t tokens) {
  graph_context_ = make_context();
  ggml_context* const c = graph_context_.get();
  graph_ = ggml_new_graph(c);
  x_ = ggml_new_tensor_2d(c, GGML_TYPE_F32, shape_.hidden, tokens);
  ggml_set_input(x_);
  ggml_set_output(x_);

  ggml_tensor* scores = ggml_soft_max(c, ggml_mul_mat(c, router_, x_));
  ggml_tensor* ids = ggml_argsort_top_k(c, scores, shape_.top_k);
  ggml_tensor* chosen = ggml_reshape_2d(
      c, ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, shape_.experts, tokens), ids), shape_.top_k,
      tokens);
  ggml_tensor* weights =
      ggml_div(c, chosen, ggml_clamp(c, ggml_sum_rows(c, chosen), kSmallestSum, INFINITY));

  ggml_tensor* input = ggml_reshape_3d(c, x_, shape_.hidden, 1, tokens);
  ggml_tensor* hidden = ggml_swiglu_split(c, ggml_mul_mat_id(c, repacked_.gate, input, ids),
                                          ggml_mul_mat_id(c, repacked_.up, input, ids));
  ggml_tensor* slots = ggml_mul(c, ggml_mul_mat_id(c, repacked_.down, hidden, ids),
                                ggml_reshape_3d(c, weights, 1, shape_.top_k, tokens));
  for (int i = 0; i < shape_.top_k; ++i) {
    ggml_tensor* slot =
        ggml_view_2d(c, slots, shape_.hidden, tokens, slots->nb[2], i * slots->nb[1]);
    out_ = i == 0 ? slot : ggml_add(c, out_, slot);
  }
  ggml_build_forward_expand(graph_, out_);
  allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
  if (!ggml_gallocr_alloc_graph(allocator_.get(), graph_)) throw std::bad_alloc();
}

void GgmlLayer::run() const {
  if (ggml_backend_graph_compute(backend_.get(), graph_) != GGML_STATUS_SUCCESS) {
    throw std::runtime_error("ggml could not run the layer");
  }
}

Tensor GgmlLayer::x() const { return llama::view_of(*x_)[0][0]; }

Tensor GgmlLayer::out() const { return llama::view_of(*out_)[0][0]; }

}  // namespace moefuse::bench
