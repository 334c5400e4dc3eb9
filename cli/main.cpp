#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <new>

#include "checkpoint/families/description.h"
#include "cli/commands.h"
#include "presets/presets.h"

namespace moefuse::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;
constexpr int kMaxTokens = 1 << 24;

struct Arguments {
  std::string model;
  std::optional<int> layer;
  std::optional<std::string> activations;
  bool print_model = false;
  std::optional<std::string> downloaded_to;
  std::string device = "auto";
  std::string dtype = "bfloat16";
  std::optional<std::string> architecture;
  RunOptions run;
  CheckOptions check;
  BenchOptions bench;
};

// Left to itself, CLI11 reads 010 as octal, and an empty value as the default.
CLI::Validator whole_number(int least, int most) {
  const auto rewrite = [=](std::string& text) -> std::string {
    const char* const end = text.data() + text.size();
    int value = 0;
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || value < least || value > most) {
      return fmt::format("expected a whole number from {} to {}, got '{}'", least, most, text);
    }
    text = std::to_string(value);
    return {};
  };
  return {rewrite, ""};
}

// Before the minutes that a run can take.
std::string why_no_place_for_plot(const std::string& name) {
  const std::filesystem::path path(name);
  if (path.extension() != ".svg") {
    return fmt::format("expected a name that ends in .svg, got '{}'", name);
  }
  return path.has_parent_path() ? CLI::ExistingDirectory(path.parent_path().string()) : "";
}

CLI::App* add_command(CLI::App& app, Arguments& arguments, const char* name, const char* summary) {
  CLI::App* command = app.add_subcommand(name, summary);
  command
      ->add_option("MODEL", arguments.model,
                   fmt::format("A checkpoint folder, owner/name on the Hugging Face Hub,\n"
                               "or a preset with seeded random weights:\n{}",
                               fmt::join(checkpoint::preset_names(), ", ")))
      ->type_name("")
      ->required();
  command
      ->add_option("--layer", arguments.layer,
                   "The checkpoint's layer, counted from 0 (default: its first MoE layer)")
      ->type_name("N")
      ->transform(whole_number(0, checkpoint::kMaxLayers - 1));
  command
      ->add_option("--activations", arguments.activations,
                   "fp8 gives MXFP4 weights 8-bit activations on Hopper")
      ->type_name("FORMAT")
      ->check(CLI::IsMember({"fp8"}).description(""));
  return command;
}

void add_device(CLI::App* command, Arguments& arguments) {
  command
      ->add_option("--device", arguments.device,
                   "auto, cpu, cuda or cuda:N (default: auto, which is an NVIDIA GPU\n"
                   "that can run the layer, or else the CPU)")
      ->type_name("NAME");
}

void add_token_list(CLI::App* command, std::vector<std::int64_t>& tokens, const char* help) {
  command->add_option("--tokens", tokens, help)
      ->type_name("T,T,")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(whole_number(1, kMaxTokens));
}

void add_run(CLI::App& app, Arguments& arguments) {
  CLI::App* command = add_command(app, arguments, "run", "Run the layer on hidden states");
  add_device(command, arguments);
  CLI::Option* tokens =
      command
          ->add_option(
              "--tokens", arguments.run.tokens,
              fmt::format("Run this many seeded random tokens (default: {})", arguments.run.tokens))
          ->type_name("T")
          ->transform(whole_number(0, kMaxTokens));
  command
      ->add_option("--input", arguments.run.input,
                   "A safetensors file with the tensor hidden_states:\n"
                   "[..., hidden width], in bfloat16, float16 or float32")
      ->type_name("FILE")
      ->excludes(tokens);
  command
      ->add_option("--output", arguments.run.output,
                   "Write the result to this safetensors file, as hidden_states")
      ->type_name("FILE");
}

void add_check(CLI::App& app, Arguments& arguments) {
  CLI::App* command = add_command(app, arguments, "check",
                                  "Check accuracy against float64, and that the bits never change");
  add_device(command, arguments);
  add_token_list(command, arguments.check.tokens,
                 "Batch sizes (default: 1,7,64 on the CPU; 1,7,64,513,4096 on a GPU)");
  command
      ->add_option("--activation", arguments.check.activations,
                   "Check with each of these: an activation's name, or model for the\n"
                   "model's own (default: model)")
      ->type_name("NAME,")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_bench(CLI::App& app, Arguments& arguments) {
  CLI::App* command =
      add_command(app, arguments, "bench", "Time the layer against the hardware's limit");
  add_device(command, arguments);
  add_token_list(command, arguments.bench.tokens,
                 "Batch sizes (default: 1,8,64 on the CPU; 1,8,64,512,4096,16384 on a GPU)");
  command->add_flag("--json", arguments.bench.json, "Print JSON in place of the table");
  command->add_option("--plot", arguments.bench.plot, "Also draw time against the floor, in SVG")
      ->type_name("FILE")
      ->check(why_no_place_for_plot);
}

void add_explain(CLI::App& app, Arguments& arguments) {
  add_device(add_command(app, arguments, "explain",
                         "Describe the layer's formula, its formats and its kernels"),
             arguments);
}

void add_warm(CLI::App& app, Arguments& arguments) {
  CLI::App* const command =
      add_command(app, arguments, "warm",
                  "Compile the layer's GPU kernels into the cache (needs NVRTC, but no GPU)");
  command
      ->add_option("--dtype", arguments.dtype,
                   "Of the hidden states: bfloat16, float16 or float32 (default: bfloat16)")
      ->type_name("NAME");
  command
      ->add_option("--arch", arguments.architecture,
                   "Such as sm_86 (default: that of GPU 0, or else sm_90)")
      ->type_name("NAME");
}

// The Hub's client is in Python. python/moefuse/__main__.py asks which layer is wanted, downloads
// it, and runs the same command line again with the folder.
void add_hidden_options(CLI::App& app, Arguments& arguments) {
  app.add_flag("--print-model", arguments.print_model)->group("");
  app.add_option("--downloaded-to", arguments.downloaded_to)->group("");
}

void dispatch(const std::string& command, const Arguments& arguments) {
  if (arguments.print_model) {
    return fmt::print("{}{}{}", arguments.model, '\0',
                      arguments.layer ? std::to_string(*arguments.layer) : "");
  }
  std::optional<ActivationFormat> activations;
  if (arguments.activations) activations = parse_activation_format(*arguments.activations);
  const Model model(arguments.model, arguments.layer, arguments.downloaded_to, activations);
  if (command == "warm") return warm(model, arguments.dtype, arguments.architecture);
  const Placement placement = place(model.shapes(), arguments.device);
  if (command == "run") return run(model, placement, arguments.run);
  if (command == "check") return check(model, placement, arguments.check);
  if (command == "bench") return bench(model, placement, arguments.bench);
  explain(model, placement);
}

void parse_and_run(int argc, char** argv) {
  CLI::App app("Runs the Mixture-of-Experts layer of a model as one fused operation.", "moefuse");
  app.set_version_flag("--version", "moefuse " MOEFUSE_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "Environment:\n"
      "  MOEFUSE_CACHE_DIR           Where compiled kernels are kept (default: ~/.cache/moefuse)\n"
      "  MOEFUSE_ARCH                Such as sm_86: runs that GPU's kernel on a newer one\n"
      "  MOEFUSE_MULTIPROCESSORS     The most that a kernel uses (default: all)\n"
      "  MOEFUSE_SWAP_AB             0 or 1 forces one tile orientation on the GPU\n"
      "  OMP_NUM_THREADS             Threads on the CPU (default: one for each core)");
  Arguments arguments;
  add_hidden_options(app, arguments);
  for (const auto add : {add_run, add_check, add_bench, add_explain, add_warm}) add(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return;
  }
  // Left to CLI11, this would hide the name of a misspelt subcommand.
  if (app.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
  dispatch(app.get_subcommands().front()->get_name(), arguments);
}

// Messages can quote a compiler's log or a file's text, which must not reach a terminal raw.
int report(int status, std::string message) {
  std::ranges::replace_if(
      message, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  std::fprintf(stderr, "moefuse: %s\n", message.c_str());
  return status;
}

}  // namespace
}  // namespace moefuse::cli

int main(int argc, char** argv) {
  namespace cli = moefuse::cli;
  // Through a pipe too, each line of a long run shows when it is ready.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    cli::parse_and_run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      return cli::report(cli::kFailure, "cannot write to standard output");
    }
    return 0;
  } catch (const CLI::ParseError& error) {
    return cli::report(cli::kBadUsage, std::string(error.what()) + " (see --help)");
  } catch (const std::bad_alloc&) {
    return cli::report(cli::kFailure, "out of memory");
  } catch (const std::exception& error) {
    return cli::report(cli::kFailure, error.what());
  }
}
