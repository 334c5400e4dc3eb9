#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include "checkpoint/small_model.h"
#include "core/refusal.h"
#include "presets/random.h"

namespace moefuse::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

const std::string kFirstBlock = "model.layers.0.mlp.";
const std::string kSingle = "model.safetensors";
const std::string kIndex = "model.safetensors.index.json";
const std::string kShard = "layer0-0.safetensors";

class BadFiles : public testing::Test {
 protected:
  template <typename Error = FileError>
  void expect_fault(const std::string& file, const std::string& cause) const {
    EXPECT_THAT(refusal<Error>([&] { model_.load(); }),
                AllOf(testing::StartsWith(path(file).string() + ": "), HasSubstr(cause)));
  }

  fs::path path(const std::string& file) const { return model_.folder / file; }

  SmallModel model_{"qwen3_moe", "F8_E4M3"};
};

TEST_F(BadFiles, NoCheckpoint) {
  EXPECT_THAT(refusal<FileError>([&] { model_.load(); }),
              HasSubstr("expected a checkpoint folder"));
  model_.save();
  EXPECT_THAT(refusal<FileError>([&] { load_layer(path(kSingle), {}, {}); }),
              HasSubstr("expected a checkpoint folder, with config.json in it, got a file"));
  fs::remove(path(kSingle));
  EXPECT_THAT(refusal<FileError>([&] { model_.load(); }),
              HasSubstr("expected model.safetensors or model.safetensors.index.json"));
}

TEST_F(BadFiles, SomethingElseInAFilesPlace) {
  for (const std::string& file : {std::string("config.json"), kShard}) {
    model_.save(1);
    write_file(path(file), "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n");
    expect_fault(file, "Git LFS pointer");
    fs::remove(path(file));
    expect_fault(file, "No such file");
    fs::create_symlink("../blobs/ab", path(file));
    expect_fault(file, "a link to '../blobs/ab', which is missing");
    fs::remove(path(file));
    ASSERT_EQ(mkfifo(path(file).c_str(), 0600), 0);
    expect_fault(file, "expected a file, got a pipe");
  }
}

TEST_F(BadFiles, ACutDownload) {
  const std::uintmax_t size = fs::file_size(model_.save().folder / kSingle);
  for (const std::uintmax_t kept : std::vector<std::uintmax_t>{size - 1, size / 2, 100, 8, 7, 0}) {
    fs::resize_file(path(kSingle), kept);
    expect_fault(kSingle, "cut short");
  }
  for (const std::uintmax_t kept : {40, 0}) {
    fs::resize_file(path("config.json"), kept);
    expect_fault("config.json", "expected JSON");
  }
}

TEST_F(BadFiles, AHeaderThatIsWrong) {
  const auto entry = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}": {{"dtype": "F32", "shape": {}, "data_offsets": {}}})", name, shape,
                       offsets);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("a", "[4]", "[1000, 1016]"), "a ends at byte"},
      {entry("a", "[4]", "[16, 0]"), "two rising data_offsets"},
      {entry("a", "[4]", "[-16, 0]"), "two rising data_offsets"},
      {entry("a", "[4]", "[0, 18446744073709551615]"), "two rising data_offsets"},
      {entry("a", "[5]", "[0, 16]"), "a: expected 20 bytes for F32 [5], got 16"},
      {entry("a", "[4294967296, 4294967296]", "[0, 0]"), "for F32 [4294967296, 4294967296], got 0"},
      {entry("a", "[2]", "[0, 8]") + "," + entry("b", "[2]", "[4, 12]"), "a overlapping b"},
      {R"("a": 3)", "a: expected a dtype, a shape"},
      {R"("a": )" + std::string(100, '['), "nested at most 64 deep"}};
  model_.save();
  for (const auto& [entries, cause] : cases) {
    write_file(path(kSingle), with_header("{" + entries + "}", std::string(16, '\0')));
    expect_fault(kSingle, cause);
  }
  write_file(path(kSingle), with_header("[]"));
  expect_fault(kSingle, "expected a JSON object, got []");
  write_file(path(kSingle), "<!DOCTYPE html>");
  expect_fault(kSingle, "not a safetensors file: expected a header of at most 100000000 bytes");
}

TEST_F(BadFiles, AShardNameCannotLeaveTheFolder) {
  model_.save(1);
  for (const std::string& name :
       {path(kShard).string(), "../" + kShard, "a/../../" + kShard, std::string("..\\u0000/a")}) {
    write_file(path(kIndex), fmt::format(R"({{"weight_map": {{"w": "{}"}}}})", name));
    expect_fault(kIndex, "w: expected the name of a file inside the folder");
    EXPECT_THROW(files_for_layer(model_.folder, 0), FileError);
  }
  write_file(path(kIndex), "{}");
  expect_fault(kIndex, "weight_map: expected an object, got none");
}

TEST_F(BadFiles, AMissingTensorIsNamed) {
  const std::map<std::string, Entry> whole = model_.tensors;
  for (const char* part : {"gate.weight", "experts.0.gate_proj.weight", "experts.3.up_proj.weight",
                           "experts.2.down_proj.weight_scale_inv"}) {
    model_.tensors = whole;
    const std::string index = read_file(model_.save(1).folder / kIndex);
    model_.tensors.erase(kFirstBlock + part);
    model_.save();
    expect_fault(kSingle, "the tensor " + kFirstBlock + part + " is missing");
    write_file(model_.save(1).folder / kIndex, index);
    expect_fault(kShard, kFirstBlock + part + " is missing, though the index puts it here");
  }
}

TEST_F(BadFiles, AnUnusedTensorInTheBlockIsAnError) {
  const std::string index = read_file(model_.save(1).folder / kIndex);
  model_.add_matrix(kFirstBlock + "gate.bias", "F32", {4});
  model_.save();
  expect_fault(kSingle, kFirstBlock + "gate.bias is in the MoE block");
  EXPECT_NO_THROW(model_.load(1));
  write_file(model_.save(1).folder / kIndex, index);
  expect_fault(kShard, kFirstBlock + "gate.bias is in the MoE block");
}

TEST_F(BadFiles, TensorsOfTheWrongKind) {
  const std::string name = kFirstBlock + "experts.1.up_proj.weight";
  model_.tensors[name + "_scale_inv"].shape = {2, 1};
  model_.save();
  expect_fault(kSingle, "expected shape [1, 2] from blocks of 128 x 128, got [2, 1]");
  model_.tensors[name].format = "F8_E5M2";
  model_.save();
  expect_fault<ArgumentError>(kSingle,
                              name + ": expected dtype F32 or F16 or BF16 or F8_E4M3, got F8_E5M2");
  model_.add_matrix(name, "BF16", model_.tensors[name].shape);
  model_.save();
  expect_fault<ArgumentError>(kSingle, name + ": expected dtype F8_E4M3, like " + kFirstBlock +
                                           "experts.0.gate_proj.weight, got BF16");
}

// The scales have the shape that a spec wants, but their first block covers gate and up rows.
TEST_F(BadFiles, StackedFp8BlocksMustNotSpanGateAndUp) {
  EXPECT_THAT(refusal([] { SmallModel("granitemoe", "F8_E4M3", 96).save().load(); }),
              HasSubstr("expected stacked FP8 experts a multiple of 128 wide, got 96"));
}

TEST_F(BadFiles, DamagedTextLoadsOrIsRefused) {
  constexpr std::string_view kDamage = "0129-.e\"\\[]{},: \xFF";
  model_.save(1);
  int refused = 0;
  for (const std::string& file : {std::string("config.json"), kIndex, kShard}) {
    const std::string whole = read_file(path(file));
    const std::size_t text_bytes = file == kShard ? whole.find("}}") : whole.size();
    for (int trial = 0; trial < 200; ++trial) {
      std::string damaged = whole;
      damaged[random_bits(1, trial) % text_bytes] = kDamage[random_bits(2, trial) % kDamage.size()];
      write_file(path(file), damaged);
      // Any other exception fails the test.
      try {
        model_.load();
      } catch (const FileError&) {
        ++refused;
      } catch (const ArgumentError&) {
        ++refused;
      }
    }
    write_file(path(file), whole);
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace moefuse::checkpoint
