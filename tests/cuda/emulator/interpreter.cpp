// Parses a kernel's inline PTX once, and runs it.
#include <cstring>
#include <regex>
#include <unordered_map>

#include "cuda/emulator/instructions.h"

namespace moefuse::emulator {

struct Instruction {
  enum class Kind : std::uint8_t { kOperand, kRegister, kConstant };
  struct Source {
    Kind kind;
    Bits number;
  };

  std::string opcode;
  std::vector<Source> sources;
  Behaviour behaviour;
};

namespace {

constexpr int kMostRegisters = 4;

Behaviour behaviour_of(const std::string& opcode) {
  static const std::array tables = {scalar_instructions(), warp_instructions(),
                                    memory_instructions()};
  static std::unordered_map<std::string, Behaviour> known;
  if (known.contains(opcode)) return known[opcode];
  for (const std::vector<Definition>& table : tables) {
    for (const auto& [opcodes, behaviour] : table) {
      if (std::regex_match(opcode, std::regex(opcodes))) return known[opcode] = behaviour;
    }
  }
  fault("an unknown instruction: " + opcode);
}

std::vector<std::string> split(const std::string& text, const char* separators) {
  std::vector<std::string> parts;
  for (std::size_t first = 0, end = 0;
       (first = text.find_first_not_of(separators, end)) != std::string::npos;) {
    end = text.find_first_of(separators, first);
    parts.push_back(text.substr(first, end - first));
  }
  return parts;
}

std::vector<Instruction> parse(const std::string& ptx) {
  using enum Instruction::Kind;
  std::vector<Instruction> code;
  std::unordered_map<std::string, Bits> registers;
  for (const std::string& statement : split(ptx, ";")) {
    const std::vector<std::string> words = split(statement, " ,|{}[]");
    if (words.empty() || words[0] == ".reg") continue;
    Instruction& instruction = code.emplace_back(Instruction{words[0], {}, {}});
    for (auto word = words.begin() + 1; word != words.end(); ++word) {
      if (word->starts_with("%%")) {
        instruction.opcode.append(" ").append(*word, 2);
      } else if (word->starts_with("%")) {
        instruction.sources.push_back({kOperand, std::stoull(word->substr(1))});
      } else if (std::isdigit(word->front()) != 0) {
        instruction.sources.push_back({kConstant, std::stoull(*word, nullptr, 0)});
      } else {
        instruction.sources.push_back(
            {kRegister, registers.try_emplace(*word, registers.size()).first->second});
      }
    }
    instruction.behaviour = behaviour_of(instruction.opcode);
  }
  if (registers.size() > kMostRegisters) fault("too many registers in " + ptx);
  return code;
}

}  // namespace

const std::string& Arguments::opcode() const { return instruction->opcode; }
int Arguments::count() const { return static_cast<int>(instruction->sources.size()); }

Operand Arguments::operand(int index) const {
  const auto [kind, number] = instruction->sources.at(index);
  if (kind == Instruction::Kind::kOperand) return operands[number];
  if (kind == Instruction::Kind::kConstant) return {number, nullptr, sizeof(Bits)};
  return {0, &registers[number].bits, sizeof(Bits)};
}

Bits Arguments::bits(int index) const {
  Operand source = operand(index);
  if (source.place != nullptr) std::memcpy(&source.bits, source.place, source.bytes);
  return source.bits;
}

void Arguments::set(int index, Bits value) const {
  const Operand destination = operand(index);
  if (destination.place == nullptr) fault(opcode() + " writes to an input");
  std::memcpy(destination.place, &value, destination.bytes);
}

Behaviour for_warp(std::function<void(const Lanes&)> behaviour) {
  return [behaviour = std::move(behaviour)](Arguments& arguments) {
    Warp& warp = self().warp();
    warp.lanes[self().lane()] = &arguments;
    meet(warp.meeting, kLanes, [&] {
      for (const Arguments* lane : warp.lanes) {
        if (lane->instruction != arguments.instruction) fault("lanes diverge at " + lane->opcode());
      }
      behaviour(warp.lanes);
    });
  };
}

void execute(const char* ptx, Operand* operands) {
  static std::unordered_map<const char*, std::vector<Instruction>> parsed;
  std::vector<Instruction>& code = parsed[ptx];
  if (code.empty()) code = parse(ptx);
  std::array<Operand, kMostRegisters> registers{};
  for (const Instruction& instruction : code) {
    Arguments arguments{&instruction, operands, registers.data()};
    instruction.behaviour(arguments);
  }
}

}  // namespace moefuse::emulator
