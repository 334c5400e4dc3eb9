#include "checkpoint/small_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <sstream>

#include "presets/random.h"

namespace moefuse::checkpoint {

namespace fs = std::filesystem;

Entry make_entry(const std::string& name, const std::string& format,
                 const std::vector<std::int64_t>& shape) {
  std::size_t size = format == "F32" ? 4 : format.ends_with("16") ? 2 : 1;
  for (const std::int64_t length : shape) size *= length;
  Entry entry{format, shape, std::string(size, '\0')};
  const std::uint64_t seed = std::hash<std::string>()(name);
  for (std::size_t i = 0; i < size; ++i) entry.bytes[i] = static_cast<char>(random_bits(seed, i));
  return entry;
}

std::string bytes_of(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  return {static_cast<const char*>(host.data), static_cast<std::size_t>(host.num_bytes())};
}

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void write_file(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string with_header(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

SmallModel::SmallModel(const std::string& family, const std::string& format, std::int64_t width) {
  static int count = 0;
  folder = fs::temp_directory_path() / fmt::format("moefuse modèle {} {}", getpid(), count++);
  const bool deepseek = family == "deepseek_v3";
  const bool mixtral = family == "mixtral";
  const bool granite = family == "granitemoe";
  config = {{"model_type", fmt::format("\"{}\"", family)},
            {"hidden_act", "\"silu\""},
            {"hidden_size", std::to_string(kHidden)},
            {"intermediate_size", "1024"},
            {"num_experts_per_tok", "2"},
            {"num_hidden_layers", deepseek ? "3" : "2"}};
  config[mixtral || granite ? "intermediate_size" : "moe_intermediate_size"] =
      std::to_string(width);
  config[deepseek             ? "n_routed_experts"
         : mixtral || granite ? "num_local_experts"
                              : "num_experts"] = std::to_string(kExperts);
  if (deepseek) {
    config.insert({{"first_k_dense_replace", "1"},
                   {"n_group", "2"},
                   {"topk_group", "1"},
                   {"n_shared_experts", "2"},
                   {"routed_scaling_factor", "1.5"}});
  }
  if (format == "F8_E4M3") {
    config["quantization_config"] = R"({"activation_scheme": "dynamic", "fmt": "e4m3",
                                        "quant_method": "fp8", "weight_block_size": [128, 128]})";
  }

  const auto add_expert = [&](const std::string& name, std::int64_t inner) {
    add_matrix(name + (mixtral ? "w1.weight" : "gate_proj.weight"), format, {inner, kHidden});
    add_matrix(name + (mixtral ? "w3.weight" : "up_proj.weight"), format, {inner, kHidden});
    add_matrix(name + (mixtral ? "w2.weight" : "down_proj.weight"), format, {kHidden, inner});
  };
  for (const int layer : {deepseek ? 2 : 0, 1}) {
    add_matrix(fmt::format("model.layers.{}.self_attn.o_proj.weight", layer), "BF16", {8, 8});
    const std::string block =
        fmt::format("model.layers.{}.{}.", layer, mixtral || granite ? "block_sparse_moe" : "mlp");
    add_matrix(block + (granite ? "router.layer.weight" : "gate.weight"), "BF16",
               {kExperts, kHidden});
    if (granite) {
      add_matrix(block + "input_linear.weight", format, {kExperts, 2 * width, kHidden});
      add_matrix(block + "output_linear.weight", format, {kExperts, kHidden, width});
      continue;
    }
    for (int e = 0; e < kExperts; ++e) add_expert(fmt::format("{}experts.{}.", block, e), width);
    if (deepseek) {
      add_matrix(block + "gate.e_score_correction_bias", "F32", {kExperts});
      add_expert(block + "shared_experts.", 2 * width);
    }
  }
}

SmallModel::~SmallModel() { fs::remove_all(folder); }

void SmallModel::add_matrix(const std::string& name, const std::string& format,
                            std::vector<std::int64_t> shape) {
  tensors[name] = make_entry(name, format, shape);
  if (format != "F8_E4M3") return;
  for (auto size = shape.end() - 2; size != shape.end(); ++size) *size = (*size + 127) / 128;
  tensors[name + "_scale_inv"] = make_entry(name + "_scale_inv", "F32", shape);
}

void SmallModel::rename(const std::string& from, const std::string& to) {
  std::map<std::string, Entry> renamed;
  for (const auto& [name, entry] : tensors) {
    const std::size_t at = name.find(from);
    renamed[at == std::string::npos ? name : std::string(name).replace(at, from.size(), to)] =
        entry;
  }
  tensors = renamed;
}

std::string SmallModel::config_text() const {
  std::vector<std::string> lines;
  for (const auto& [key, value] : config) lines.push_back(fmt::format("  \"{}\": {}", key, value));
  return fmt::format("{{\r\n{}\r\n}}\r\n", fmt::join(lines, ",\r\n"));
}

std::string SmallModel::file_with(const std::vector<std::string>& names) const {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const std::string& name : names) {
    const Entry& entry = tensors.at(name);
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
                          entry.format, fmt::join(entry.shape, ","), data.size(),
                          data.size() + entry.bytes.size());
    data += entry.bytes;
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8 + misalignment, ' ');
  return with_header(header, data);
}

const SmallModel& SmallModel::save(int shards_per_layer) const {
  fs::remove_all(folder);
  fs::create_directories(folder);
  write_file(folder / "config.json", config_text());
  std::map<std::string, std::vector<std::string>> files;
  std::vector<std::string> index;
  for (const auto& [name, entry] : tensors) {
    const std::string file =
        shards_per_layer == 0
            ? "model.safetensors"
            : fmt::format("layer{}-{}.safetensors", name[name.find_first_of("0123456789")],
                          index.size() % shards_per_layer);
    files[file].push_back(name);
    index.push_back(fmt::format(R"("{}": "{}")", name, file));
  }
  for (const auto& [file, names] : files) write_file(folder / file, file_with(names));
  if (shards_per_layer > 0) {
    write_file(
        folder / "model.safetensors.index.json",
        fmt::format(R"({{"metadata": {{}}, "weight_map": {{{}}}}})", fmt::join(index, ", ")));
  }
  return *this;
}

}  // namespace moefuse::checkpoint
