#include "ffi/specs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <vector>

#include "core/argument.h"
#include "core/fail.h"
#include "core/fields.h"
#include "ffi/dlpack.h"

namespace moefuse::python {
namespace {

class Fields {
 public:
  explicit Fields(Arguments& arguments) {
    for (int left = arguments.integer("fields"); left > 0; --left) {
      const std::string name(arguments.text("field"));
      values_.emplace(name, arguments.take_one(name));
    }
  }

  template <typename Spec>
  void fill(Spec& spec, const std::string& prefix) {
    std::optional<std::string_view> format;
    if (auto given = values_.extract(prefix + "format")) format = read_format(given.mapped());
    visit_fields(spec, [&]<typename Field>(std::string_view name, Field& field) {
      const std::string path = prefix + std::string(name);
      if constexpr (requires { visit_fields(field, [](auto, auto&) {}); }) {
        fill(field, path + ".");
      } else if constexpr (std::is_same_v<Field, std::optional<ExpertsSpec>>) {
        if (values_.contains(path + ".gate_up")) fill(field.emplace(), path + ".");
      } else if (auto given = values_.extract(path)) {
        auto own = values_.extract(prefix + "format." + std::string(name));
        read(given.mapped(), name, own ? read_own_format(own.mapped()) : format, field);
      }
    });
    if constexpr (std::is_same_v<Spec, ExpertsSpec>) {
      if (!format || !spec.gate_up_scale) return;
      const DType scales = spec.gate_up_scale->dtype;
      if (find_format(spec.gate_up.dtype, scales)->name == *format) return;
      fail("gate_up_scale: expected the scales of {}, got {} ones", *format, to_string(scales));
    }
  }

  void require_all_used() const {
    if (!values_.empty()) fail("{}: expected a field of the spec", values_.begin()->first);
  }

 private:
  static std::optional<std::string_view> read_format(Arguments value) {
    const std::optional<std::string_view> name = value.optional(&Arguments::text, "format");
    std::vector<std::string_view> known;
    for (const Format& format : kFormats) {
      if (needs_name(format) && !std::ranges::count(known, format.name))
        known.push_back(format.name);
    }
    if (!name || std::ranges::count(known, *name) > 0) return name;
    fail("format: expected {} or None, got '{}'", fmt::join(known, ", "), *name);
  }

  // One projection's.
  static std::optional<std::string_view> read_own_format(Arguments value) {
    const std::optional<std::string_view> name = read_format(value);
    if (name && !is_gguf(std::ranges::find(kFormats, *name, &Format::name)->code)) {
      fail("format: expected a tuple to hold GGUF formats or None, got '{}'", *name);
    }
    return name;
  }

  // Bytes stand for what the field and the format make of them.
  static Tensor read_tensor(Arguments& value, std::string_view name,
                            std::optional<std::string_view> format) {
    if (format && (name == "gate_up" || name == "up" || name == "down"))
      return value.packed_weight(name, *format);
    if (name.ends_with("_zero_point")) return value.bytes_as(name, DType::kU8);
    if (!name.ends_with("_scale") || name == "expert_scale") return value.weight(name);
    return value.bytes_as(name, format == "nvfp4" ? DType::kF8E4M3 : DType::kF8E8M0);
  }

  template <typename Field>
  static void read(Arguments value, std::string_view name, std::optional<std::string_view> format,
                   Field& field) {
    if constexpr (requires { field.emplace(); }) {
      if (!value.skip_none()) read(value, name, format, field.emplace());
    } else if constexpr (std::is_same_v<Field, Tensor>) {
      if (name == "router_weight" && value.skip_none()) return;
      field = read_tensor(value, name, format);
    } else if constexpr (std::is_same_v<Field, Score>) {
      field = parse_score(value.text(name));
    } else if constexpr (std::is_same_v<Field, ActivationKind>) {
      field = Activation::named(value.text("activation")).kind;
    } else if constexpr (std::is_same_v<Field, ActivationFormat>) {
      field = parse_activation_format(value.text(name));
    } else if constexpr (std::is_same_v<Field, bool>) {
      field = value.boolean(name);
    } else if constexpr (std::is_same_v<Field, int>) {
      field = value.integer(name);
    } else {
      field = value.real(name);
    }
  }

  std::map<std::string, Arguments> values_;
};

}  // namespace

template <typename Spec>
Spec read_spec(Arguments& arguments) {
  Fields fields(arguments);
  Spec spec;
  fields.fill(spec, "");
  fields.require_all_used();
  return spec;
}

template Routing read_spec(Arguments&);
template Activation read_spec(Arguments&);
template ExpertsSpec read_spec(Arguments&);
template LayerSpec read_spec(Arguments&);

std::optional<ActivationFormat> read_activations(Arguments& arguments) {
  if (arguments.skip_none()) return std::nullopt;
  return parse_activation_format(arguments.text("activations"));
}

DType read_input_dtype(Arguments& arguments) {
  const std::string_view name = arguments.text("dtype");
  for (const DType dtype : kFloatTypes) {
    if (name == to_string(dtype)) return dtype;
  }
  fail("dtype: expected float32, float16 or bfloat16, got '{}'", name);
}

}  // namespace moefuse::python
