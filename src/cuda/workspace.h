// Where each of a call's buffers lies in its scratch memory.
#pragma once

#include <cstddef>

#include "cuda/kernels/params.h"

namespace moefuse::cuda {

struct WorkspaceLayout {
  Workspace buffers;
  std::size_t bytes;
};

// With a null `base`, only the size means anything.
WorkspaceLayout lay_out_workspace(const RoutingConfig& routing, const ExpertsConfig& experts,
                                  int tokens, bool ids_are_given, void* base);

// Longer inputs run in chunks of this many tokens. That caps the workspace, and keeps every offset
// inside it within 32 bits. With peers it is the limit of a call.
int max_chunk_tokens(const RoutingConfig& routing, const ExpertsConfig& experts);

}  // namespace moefuse::cuda
