// Where each of a call's buffers lies in its scratch memory.
#pragma once

#include "cuda/kernels/params/workspace.h"
#include "cuda/launch/configs.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {

struct WorkspaceLayout {
  Workspace buffers;
  ScratchSize size;
};

// Where the counters start, and where the rest does.
struct WorkspaceBase {
  void* counters = nullptr;
  void* data = nullptr;
};

// Without a `base`, only the size means anything.
WorkspaceLayout lay_out_workspace(const KernelConfig& config, int tokens, bool ids_may_repeat,
                                  WorkspaceBase base = {});

// Longer inputs run in chunks of this many tokens. That caps the workspace, and keeps every offset
// inside it within 32 bits. With peers it is the limit of a call.
int max_chunk_tokens(const KernelConfig& config);

}  // namespace moefuse::cuda
