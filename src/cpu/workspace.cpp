#include "cpu/workspace.h"

#include <array>
#include <atomic>

namespace moefuse::cpu {
namespace {

// There is no lock, which a forked child could inherit in another thread's hands.
constexpr int kMostKept = 256;
std::array<std::atomic<Workspace*>, kMostKept> kept{};
std::atomic<std::int64_t> shares = 0;

// The main thread's stack grows on demand, and that is a crash where the workspace has taken the
// last of the address space. So it grows first, by more than any task needs.
[[gnu::noinline]] bool grow_stack() {
  constexpr int kStackBytes = 160 << 10;
  constexpr int kPageBytes = 4096;
  std::array<volatile char, kStackBytes> stack;
  for (int end = kStackBytes; end > 0; end -= kPageBytes) stack[end - kPageBytes] = 0;
  return true;
}

}  // namespace

std::unique_ptr<Workspace> take_workspace() {
  [[maybe_unused]] thread_local const bool has_grown = grow_stack();
  for (std::atomic<Workspace*>& place : kept) {
    if (Workspace* const left = place.exchange(nullptr)) return std::unique_ptr<Workspace>(left);
  }
  return std::make_unique<Workspace>();
}

void leave_workspace(std::unique_ptr<Workspace> workspace) {
  for (std::atomic<Workspace*>& place : kept) {
    workspace.reset(place.exchange(workspace.release()));
    if (!workspace) return;
  }
}

void release_workspaces() {
  for (std::atomic<Workspace*>& place : kept) delete place.exchange(nullptr);
}

std::shared_ptr<void> share_workspaces() {
  ++shares;
  return {nullptr, [](void* /*nothing*/) {
            if (--shares == 0) release_workspaces();
          }};
}

}  // namespace moefuse::cpu
