// PTX as it is written. All strings are views of the module's text.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace graft::sim {

struct Type {
  enum Kind : uint8_t { kBits, kUnsigned, kSigned, kFloat, kHalf, kBfloat, kPredicate };

  // `name` has no dot: "u32".
  static std::optional<Type> named(std::string_view name);

  bool is_integer() const { return kind <= kSigned; }
  bool is_signed() const { return kind == kSigned; }
  bool is_half() const { return kind == kHalf || kind == kBfloat; }
  bool operator==(const Type&) const = default;

  Kind kind = kBits;
  int bits = 0;  // 32 for a pair of halves.
};

inline constexpr Type kB32{Type::kBits, 32};
inline constexpr Type kB64{Type::kBits, 64};
inline constexpr Type kF32{Type::kFloat, 32};
inline constexpr Type kF64{Type::kFloat, 64};
inline constexpr Type kPred{Type::kPredicate, 1};

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParam, kRegister };

struct Operand {
  // A list is {a, b}, (a, b) or a|b. An address is [text + offset], or [text, {items}].
  enum Kind : uint8_t { kName, kNumber, kAddress, kList };

  Kind kind = kName;
  bool negated = false;  // By ! or -.
  std::string_view text;
  int64_t offset = 0;
  std::vector<Operand> items;
};

// The bits of a literal when it is read as `type`.
uint64_t literal_bits(const Operand& number, Type type);

struct Declaration {
  size_t size_bytes() const { return count * type.bits / 8; }

  Space space = Space::kRegister;  // Constant memory counts as global.
  Type type;
  std::string_view name;
  size_t alignment = 1;
  size_t count = 1;       // Of an array's elements; 0 for dynamic shared memory.
  bool numbered = false;  // %r<count> declares %r0, %r1 and so on.
  std::vector<Operand> initial_values;
};

struct SourcePosition {
  auto operator<=>(const SourcePosition&) const = default;

  int file = 0;  // 0 if unknown.
  int line = 0;
  int column = 0;
};

struct Statement {
  enum Kind : uint8_t { kInstruction, kDeclaration, kLabel, kBranchTargets, kOpen, kClose, kLoc };

  Kind kind = kInstruction;
  int ptx_line = 0;
  std::string_view text;  // An opcode with its modifiers, or a label.
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  Declaration declaration;
  SourcePosition position;
  SourcePosition inlined_at;
};

// A kernel or device function whose body has not been parsed yet.
struct Function {
  bool is_kernel = false;
  std::vector<Declaration> results;
  std::vector<Declaration> parameters;
  unsigned max_threads = 1024;
  std::string_view body;  // With its braces. Empty if the function is only declared.
  int body_line = 0;
};

}  // namespace graft::sim
