#include "cuda/jit/compiler.h"

#include <future>

#include "cuda/jit/disk_cache.h"

namespace moefuse::cuda {

std::vector<Binary> Compiler::compile(std::span<const Program> programs,
                                      const std::filesystem::path& folder) {
  std::vector<std::future<Binary>> jobs;
  jobs.reserve(programs.size());
  for (const Program& program : programs) {
    jobs.push_back(std::async(std::launch::async,
                              [this, &program, &folder] { return compile_one(program, folder); }));
  }
  std::vector<Binary> binaries;
  binaries.reserve(jobs.size());
  for (std::future<Binary>& job : jobs) binaries.push_back(job.get());
  return binaries;
}

Compiler::Slot& Compiler::slot_for(const Program& program, const std::filesystem::path& folder) {
  const std::scoped_lock lock(slots_mutex_);
  return slots_[{folder.string(), program.name, program.architecture + program.source}];
}

std::string Compiler::key_of(const Program& program) const {
  std::string key;
  // Each part follows its length, so text cannot move from one to the next unnoticed.
  const auto add = [&key](std::string_view part) {
    key.append(std::to_string(part.size())).append("\n").append(part).append("\n");
  };
  add(nvrtc().identity);
  add(program.architecture);
  add(program.name);
  add(program.source);
  add(std::to_string(headers_.size()));
  for (const Header& header : headers_) {
    add(header.name);
    add(header.text);
  }
  return key;
}

Binary Compiler::compile_one(const Program& program, const std::filesystem::path& folder) {
  Slot& slot = slot_for(program, folder);
  const std::scoped_lock lock(slot.mutex);
  if (slot.binary) return *slot.binary;

  const CacheEntry entry(folder, program.name, key_of(program));
  slot.binary = entry.read();
  if (slot.binary) return *slot.binary;

  Binary built = nvrtc().build(program, headers_);
  built.why_not_stored = entry.write(built);
  slot.binary = built;
  slot.binary->from_cache = true;
  return built;
}

}  // namespace moefuse::cuda
