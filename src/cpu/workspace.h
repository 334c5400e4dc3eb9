// The CPU back end's scratch memory. All layers share it, and it goes with the last of them.
#pragma once

#include <memory>
#include <vector>

#include "cpu/experts.h"
#include "cpu/simd/rows.h"

namespace moefuse::cpu {

struct Workspace {
  RowStore x;
  RowStore router_input;
  RowStore logits;
  std::vector<Slot> slots;
  std::vector<Slot> shared_slots;
  ExpertPass routed;
  ExpertPass shared;
};

// One that an earlier call has left, or else a new one. So there are as many as there have been
// calls at once, however many threads made them.
std::unique_ptr<Workspace> take_workspace();
void leave_workspace(std::unique_ptr<Workspace> workspace);

// Frees those that have been left.
void release_workspaces();
// Each layer holds one of these. The end of the last releases the workspaces.
std::shared_ptr<void> share_workspaces();

}  // namespace moefuse::cpu
