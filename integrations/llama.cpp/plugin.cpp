// What ggml loads: a registry with one device, and that device's kind of memory.
#include <ggml-backend-impl.h>

#include <string_view>

#include "backend.h"
#include "claims.h"
#include "host.h"
#include "report.h"

namespace moefuse::llama {
namespace {

constexpr const char* kDescription = "Fused MoE layers on the CPU";

ggml_backend_dev_t device();
ggml_backend_reg_t registry();

ggml_backend_buffer_t relabel(ggml_backend_buffer_t buffer, ggml_backend_buffer_type_t type) {
  if (buffer != nullptr) buffer->buft = type;
  return buffer;
}

// Plain host memory under another name. Without a kind of its own the device would never see the
// experts, since the loader would give their weights to the CPU back end to repack.
ggml_backend_buffer_type_t memory() {
  static ggml_backend_buffer_type type = [] {
    ggml_backend_buffer_type_i functions{};
    functions.get_name = [](ggml_backend_buffer_type_t) { return kName; };
    functions.alloc_buffer = [](ggml_backend_buffer_type_t own, std::size_t size) {
      return relabel(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size), own);
    };
    functions.get_alignment = [](ggml_backend_buffer_type_t) {
      return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
    };
    functions.is_host = [](ggml_backend_buffer_type_t) { return true; };
    return ggml_backend_buffer_type{functions, device(), nullptr};
  }();
  return &type;
}

void get_properties(ggml_backend_dev_t /*device*/, ggml_backend_dev_props* properties) {
  *properties = {};
  properties->name = kName;
  properties->description = kDescription;
  properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  // The weights stay in the mapped file.
  properties->caps.buffer_from_host_ptr = true;
  [](auto& caps) {
    if constexpr (requires { caps.mmap_support; }) caps.mmap_support = true;
  }(properties->caps);
}

ggml_backend_dev_t device() {
  static ggml_backend_device only = [] {
    ggml_backend_device_i functions{};
    functions.get_name = [](ggml_backend_dev_t) { return kName; };
    functions.get_description = [](ggml_backend_dev_t) { return kDescription; };
    functions.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) {
      *free = *total = 0;
    };
    functions.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    functions.get_props = get_properties;
    functions.init_backend = [](ggml_backend_dev_t own, const char*) { return make_backend(own); };
    functions.get_buffer_type = [](ggml_backend_dev_t) { return memory(); };
    functions.buffer_from_host_ptr = [](ggml_backend_dev_t, void* data, std::size_t size,
                                        std::size_t) {
      return relabel(ggml_backend_cpu_buffer_from_ptr(data, size), memory());
    };
    functions.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
      return claims(*node);
    };
    functions.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
      return ggml_backend_buft_is_host(type);
    };
    return ggml_backend_device{functions, registry(), nullptr};
  }();
  return &only;
}

ggml_backend_reg_t registry() {
  static ggml_backend_reg only = [] {
    ggml_backend_reg_i functions{};
    functions.get_name = [](ggml_backend_reg_t) { return kName; };
    functions.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
    functions.get_device = [](ggml_backend_reg_t, std::size_t) { return device(); };
    functions.get_proc_address = [](ggml_backend_reg_t, const char* name) {
      return std::string_view(name) == "ggml_backend_set_n_threads"
                 ? reinterpret_cast<void*>(set_threads)
                 : nullptr;
    };
    return ggml_backend_reg{GGML_BACKEND_API_VERSION, functions, nullptr};
  }();
  return &only;
}

}  // namespace
}  // namespace moefuse::llama

extern "C" ggml_backend_reg_t ggml_backend_init() {
  if (const auto reason = moefuse::llama::why_host_differs()) {
    moefuse::llama::tell("not loaded: " + *reason);
    return nullptr;
  }
  return moefuse::llama::registry();
}
