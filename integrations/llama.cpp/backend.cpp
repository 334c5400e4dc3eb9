#include "backend.h"

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-impl.h>
#include <omp.h>

#include <exception>
#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "census.h"
#include "claims.h"
#include "describe.h"
#include "graph/operations.h"
#include "prepare.h"
#include "report.h"

namespace moefuse::llama {
namespace {

// Nodes for ggml, and then a group if one follows them.
struct Stage {
  std::vector<ggml_tensor*> unfused;
  std::function<void(Stream)> fused;
  graph::Pattern pattern = graph::Pattern::kLayer;
};

struct Program {
  // ggml's number for one graph at one set of addresses. 0 is no number.
  std::uint64_t uid = 0;
  std::vector<Stage> stages;
};

Program compile(const ggml_cgraph& source, Census& census) {
  const std::vector<graph::Node> nodes = describe(source);
  const graph::Plan plan = graph::make_plan(nodes);
  report_plan(nodes, plan);
  if (const auto line = census.count(source, plan)) tell(*line);
  const int num_inputs = plan.num_nodes - source.n_nodes;
  Program program{source.uid, std::vector<Stage>(1)};
  for (const graph::Step& step : graph::steps(plan, num_inputs, plan.num_nodes)) {
    Stage& stage = program.stages.back();
    if (step.group != nullptr) {
      stage.fused = graph::make_operation(*step.group);
      stage.pattern = step.group->pattern;
      program.stages.emplace_back();
    } else if (ggml_tensor* tensor = source.nodes[step.node - num_inputs]; !is_view(*tensor)) {
      stage.unfused.push_back(tensor);
    }
  }
  return program;
}

// The count belongs to the host's thread, which gets its own back.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

class Backend {
 public:
  explicit Backend(ggml_backend_ptr cpu) : cpu_(std::move(cpu)) {
    set_threads(omp_get_max_threads());
  }

  void set_threads(int threads) {
    threads_ = threads;
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu_.get()));
    void* setter = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(setter)(cpu_.get(), threads);
  }

  ggml_status run(const ggml_cgraph& source) {
    // llama.cpp runs the same graphs for token after token.
    Program& program = source.uid == 0 ? unnumbered_ : programs_[&source];
    if (source.uid == 0 || source.uid != program.uid) program = compile(source, census_);
    const ThreadCount count(threads_);
    for (Stage& stage : program.stages) {
      if (!stage.unfused.empty()) {
        ggml_cgraph part = source;
        part.nodes = stage.unfused.data();
        part.n_nodes = static_cast<int>(stage.unfused.size());
        part.uid = 0;
        const ggml_status status = ggml_backend_graph_compute(cpu_.get(), &part);
        if (status != GGML_STATUS_SUCCESS) return status;
      }
      if (!stage.fused) continue;
      stage.fused({});
      report_run(stage.pattern);
    }
    return GGML_STATUS_SUCCESS;
  }

 private:
  ggml_backend_ptr cpu_;
  Census census_;
  int threads_ = 1;
  std::unordered_map<const ggml_cgraph*, Program> programs_;
  Program unnumbered_;
};

Backend& self(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

ggml_status compute(ggml_backend_t backend, ggml_cgraph* source) {
  try {
    return self(backend).run(*source);
  } catch (const std::exception& error) {
    tell(error.what());
    return GGML_STATUS_FAILED;
  }
}

}  // namespace

ggml_backend_t make_backend(ggml_backend_dev_t device) {
  static ggml_guid guid = {0x6d, 0x6f, 0x65, 0x66, 0x75, 0x73, 0x65, 0x3a,
                           0x9b, 0x41, 0xd7, 0x05, 0xc2, 0x5e, 0x88, 0x17};
  ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  if (!cpu) return nullptr;
  ggml_backend_i functions{};
  functions.get_name = [](ggml_backend_t) { return kName; };
  functions.free = [](ggml_backend_t backend) {
    delete &self(backend);
    delete backend;
  };
  functions.graph_compute = compute;
  // Newer releases pass a third argument.
  functions.graph_optimize = [](ggml_backend_t, ggml_cgraph* source, auto... allocator) {
    fold_expert_scales(*source);
    for (ggml_tensor* input : group_inputs(*source)) {
      keep_until(*input, *source->nodes[source->n_nodes - 1], allocator...);
    }
  };
  return new ggml_backend{&guid, functions, device, new Backend(std::move(cpu))};
}

void set_threads(ggml_backend_t backend, int threads) { self(backend).set_threads(threads); }

}  // namespace moefuse::llama
