// What the plug-in claims once ggml knows of a GPU, which here is a stand-in that runs nothing.
#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <gtest/gtest.h>

namespace {

TEST(BesideAGpu, LargeBatchesAreLeftForItButTheWeightsAreTaken) {
  ggml_backend_reg_t registry = ggml_backend_load(MOEFUSE_LLAMA_PLUGIN);
  ASSERT_NE(registry, nullptr);
  ggml_backend_dev_t plugin = ggml_backend_reg_dev_get(registry, 0);
  const ggml_context_ptr owner(ggml_init({64 * ggml_tensor_overhead(), nullptr, true}));
  ggml_context* context = owner.get();
  ggml_tensor* weights = ggml_new_tensor_3d(context, GGML_TYPE_Q8_0, 64, 32, 4);
  const ggml_backend_buffer_ptr memory(
      ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_dev_buffer_type(plugin)));
  const auto claims = [&](int tokens) {
    return ggml_backend_dev_supports_op(
        plugin,
        ggml_mul_mat_id(context, weights, ggml_new_tensor_3d(context, GGML_TYPE_F32, 64, 1, tokens),
                        ggml_new_tensor_2d(context, GGML_TYPE_I32, 2, tokens)));
  };
  ggml_backend_buffer_set_usage(memory.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  EXPECT_TRUE(claims(512));

  static ggml_backend_device gpu{};
  gpu.iface.get_name = gpu.iface.get_description = [](ggml_backend_dev_t) { return "GPU"; };
  gpu.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  ggml_backend_device_register(&gpu);
  EXPECT_TRUE(claims(31));
  EXPECT_FALSE(claims(32));
  // As in the loader's probe.
  ggml_backend_buffer_set_usage(memory.get(), GGML_BACKEND_BUFFER_USAGE_ANY);
  EXPECT_TRUE(claims(512));
}

}  // namespace
