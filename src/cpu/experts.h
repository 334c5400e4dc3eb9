#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/int8.h"
#include "cpu/router.h"
#include "cpu/simd/rows.h"

namespace moefuse::cpu {

// Runs one set of experts on a chunk of tokens, and holds their outputs until they are combined.
class ExpertPass {
 public:
  // `slots` has the same number of entries for each row of `x`, and must outlive `add_outputs`.
  void run(const Bank& bank, const Rows& x, std::span<const Slot> slots);

  // Adds one token's weighted outputs to `sum`, in slot order.
  void add_outputs(std::int64_t token, std::span<float> sum) const;

  // What `run` keeps for each slot.
  static std::int64_t bytes_per_slot(const Bank& bank);

 private:
  // Up to `kMaxInputs` adjacent rows that go to one expert.
  struct Batch {
    int expert;
    std::int64_t first;
    std::int64_t size;
  };

  void group_by_expert(const Bank& bank);
  void project_up(const Bank& bank, const Batch& batch, std::int64_t first_column,
                  std::int64_t columns);
  void project_down(const Bank& bank, const Batch& batch, std::int64_t first_column,
                    std::int64_t columns);

  std::span<const Slot> slots_;
  std::int64_t slots_per_token_ = 0;
  // Each slot that is not skipped has a row, and rows are sorted by expert.
  std::vector<std::int64_t> row_of_slot_;
  std::vector<std::int64_t> token_of_row_;
  // What is still to be multiplied in: 1, once a weight has gone on the input.
  std::vector<float> weight_of_row_;
  std::int64_t first_identity_row_ = 0;
  std::vector<Batch> batches_;
  Rows x_;
  Rows hidden_;
  Rows outputs_;
  RowStore hidden_store_;
  RowStore output_store_;
  // What projections in GGUF formats read in place of `x_` and of `hidden_`.
  Int8Store int8_x_;
  Int8Store int8_hidden_;
};

}  // namespace moefuse::cpu
