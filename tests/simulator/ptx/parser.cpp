#include "ptx/parser.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <string>

#include "fault.h"

namespace graft::sim {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_digit(c) || c == '_' || c == '$' ||
         c == '%' || c == '.';
}

// Several times faster than std::count, whose counter is too wide to vectorize well. Modules are
// megabytes long, and every process loads them.
size_t count(std::string_view text, char wanted) {
  constexpr size_t kChunk = 224;
  size_t total = 0;
  for (; !text.empty(); text.remove_prefix(std::min(kChunk, text.size()))) {
    uint8_t found = 0;
    for (const char c : text.substr(0, kChunk)) found += c == wanted ? 1 : 0;
    total += found;
  }
  return total;
}

// Splits PTX into words (which keep their dots), quoted strings and single marks.
class Lexer {
 public:
  Lexer(std::string_view text, int line) : text_(text), line_(line) { advance(); }

  std::string_view peek() const { return token_; }
  int line() const { return line_; }
  bool done() const { return token_.empty(); }

  std::string_view next() {
    if (done()) reject("the PTX ends too early, at line ", line_);
    const std::string_view token = token_;
    advance();
    return token;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) reject("expected '", token, "' at PTX line ", line_, ", not ", token_);
  }

  int64_t integer() {
    const bool negative = accept("-");
    if (done() || !is_digit(token_[0])) reject("expected a number at PTX line ", line_);
    const uint64_t value = std::strtoull(std::string(next()).c_str(), nullptr, 0);
    return static_cast<int64_t>(negative ? -value : value);
  }

  void skip_line() {
    at_ = std::min(text_.find('\n', at_), text_.size());
    advance();
  }

  // Passes over the block that the current token opens, and returns it.
  std::string_view skip_block() {
    const size_t start = at_ - 1;
    for (size_t depth = 1; depth > 0;) {
      const size_t close = text_.find('}', at_);
      if (close == std::string_view::npos)
        reject("the block at PTX line ", line_, " is not closed");
      depth += count(text_.substr(at_, close - at_), '{') - 1;
      at_ = close + 1;
    }
    const std::string_view block = text_.substr(start, at_ - start);
    line_ += static_cast<int>(count(block, '\n'));
    advance();
    return block;
  }

 private:
  bool looking_at(std::string_view prefix) const { return text_.substr(at_).starts_with(prefix); }

  void advance() {
    while (at_ < text_.size()) {
      if (text_[at_] == '/' && looking_at("//")) {
        at_ = std::min(text_.find('\n', at_), text_.size());
      } else if (text_[at_] <= ' ') {
        line_ += static_cast<int>(text_[at_++] == '\n');
      } else {
        break;
      }
    }
    const size_t start = at_;
    while (at_ < text_.size() && (is_word_character(text_[at_]) || looking_at("::"))) {
      at_ += text_[at_] == ':' ? 2 : 1;
    }
    if (at_ == start && at_ < text_.size()) {
      at_ = text_[at_] == '"' ? std::min(text_.find('"', at_ + 1), text_.size() - 1) + 1 : at_ + 1;
    }
    token_ = text_.substr(start, at_ - start);
  }

  std::string_view text_;
  std::string_view token_;
  size_t at_ = 0;
  int line_;
};

std::optional<Space> space_named(std::string_view word) {
  if (word == ".reg") return Space::kRegister;
  if (word == ".global" || word == ".const") return Space::kGlobal;
  if (word == ".shared") return Space::kShared;
  if (word == ".local") return Space::kLocal;
  if (word == ".param") return Space::kParam;
  return std::nullopt;
}

Operand parse_operand(Lexer& lexer);

std::vector<Operand> parse_operands(Lexer& lexer, std::string_view closer) {
  std::vector<Operand> operands;
  while (!lexer.accept(closer)) {
    if (!operands.empty()) lexer.expect(",");
    operands.push_back(parse_operand(lexer));
  }
  return operands;
}

Operand parse_operand(Lexer& lexer) {
  if (lexer.accept("{")) return {.kind = Operand::kList, .items = parse_operands(lexer, "}")};
  if (lexer.accept("(")) return {.kind = Operand::kList, .items = parse_operands(lexer, ")")};
  if (lexer.accept("[")) {
    Operand address = parse_operand(lexer);
    address.kind = Operand::kAddress;
    if (lexer.accept(",")) address.items = parse_operand(lexer).items;
    lexer.expect("]");
    return address;
  }
  Operand operand;
  operand.negated = lexer.accept("!") || lexer.accept("-");
  operand.text = lexer.next();
  if (is_digit(operand.text[0])) operand.kind = Operand::kNumber;
  if (lexer.accept("+") || lexer.peek() == "-") operand.offset = lexer.integer();
  if (lexer.accept("|")) return {.kind = Operand::kList, .items = {operand, parse_operand(lexer)}};
  return operand;
}

// Reads what precedes the name: ".shared .align 16 .b8".
Declaration parse_attributes(Lexer& lexer) {
  // Inline assembly may leave out the space: ".reg.b32".
  const std::string_view first = lexer.next();
  const size_t dot = std::min(first.find('.', 1), first.size());
  const auto space = space_named(first.substr(0, dot));
  if (!space) reject("unknown directive ", first, " at PTX line ", lexer.line());
  Declaration declaration{.space = *space};
  bool describes_pointee = false;
  const auto apply = [&](std::string_view word) {
    if (const auto type = Type::named(word.substr(1))) {
      declaration.type = *type;
      declaration.alignment = std::max<size_t>(declaration.alignment, type->bits / 8);
    } else if (word == ".align") {
      const int64_t alignment = lexer.integer();
      if (!describes_pointee) declaration.alignment = alignment;
    } else if (word.starts_with(".ptr")) {
      describes_pointee = true;
    } else if (!describes_pointee) {
      reject("unknown attribute ", word, " at PTX line ", lexer.line());
    }
  };
  if (dot < first.size()) apply(first.substr(dot));
  while (lexer.peek().starts_with('.')) apply(lexer.next());
  return declaration;
}

Declaration parse_declarator(Lexer& lexer, Declaration declaration) {
  declaration.name = lexer.next();
  if (lexer.accept("<")) {
    declaration.numbered = true;
    declaration.count = lexer.integer();
    lexer.expect(">");
  }
  while (lexer.accept("[")) {
    declaration.count *= lexer.peek() == "]" ? 0 : lexer.integer();
    lexer.expect("]");
  }
  if (lexer.accept("=")) {
    Operand value = parse_operand(lexer);
    declaration.initial_values = value.kind == Operand::kList ? value.items : std::vector{value};
  }
  return declaration;
}

std::vector<Declaration> parse_parameters(Lexer& lexer) {
  std::vector<Declaration> parameters;
  if (!lexer.accept("(")) return parameters;
  while (!lexer.accept(")")) {
    parameters.push_back(parse_declarator(lexer, parse_attributes(lexer)));
    lexer.accept(",");
  }
  return parameters;
}

void parse_function(Lexer& lexer, Outline& outline) {
  Function function{.is_kernel = lexer.next() == ".entry"};
  function.results = parse_parameters(lexer);
  const std::string_view name = lexer.next();
  function.parameters = parse_parameters(lexer);
  while (lexer.peek().starts_with('.')) {
    const std::string_view directive = lexer.next();
    if (directive == ".maxntid" || directive == ".reqntid") {
      function.max_threads = lexer.integer();
      while (lexer.accept(",")) function.max_threads *= lexer.integer();
    } else if (directive == ".minnctapersm" || directive == ".maxnreg") {
      lexer.integer();
    } else if (directive != ".noreturn") {
      reject("unknown directive ", directive, " on ", name);
    }
  }
  if (lexer.peek() == "{") {
    function.body_line = lexer.line();
    function.body = lexer.skip_block();
  } else {
    lexer.expect(";");
  }
  outline.functions[name] = std::move(function);
}

SourcePosition parse_position(Lexer& lexer) {
  return {static_cast<int>(lexer.integer()), static_cast<int>(lexer.integer()),
          static_cast<int>(lexer.integer())};
}

void parse_loc(Lexer& lexer, Statement& statement) {
  statement.kind = Statement::kLoc;
  statement.position = parse_position(lexer);
  while (lexer.accept(",")) {
    if (lexer.next() == "inlined_at") {
      statement.inlined_at = parse_position(lexer);
    } else {
      parse_operand(lexer);
    }
  }
}

void parse_label_or_instruction(Lexer& lexer, Statement& statement) {
  if (lexer.accept("@")) statement.guard = parse_operand(lexer);
  statement.text = lexer.next();
  if (lexer.accept(":")) {
    statement.kind = lexer.accept(".branchtargets") ? Statement::kBranchTargets : Statement::kLabel;
  }
  if (statement.kind != Statement::kLabel) statement.operands = parse_operands(lexer, ";");
}

}  // namespace

std::optional<Type> Type::named(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> kTypes[] = {{"b32", kB32},
                                                                 {"u32", {kUnsigned, 32}},
                                                                 {"s32", {kSigned, 32}},
                                                                 {"b64", kB64},
                                                                 {"u64", {kUnsigned, 64}},
                                                                 {"s64", {kSigned, 64}},
                                                                 {"f32", kF32},
                                                                 {"f64", kF64},
                                                                 {"pred", kPred},
                                                                 {"b16", {kBits, 16}},
                                                                 {"u16", {kUnsigned, 16}},
                                                                 {"s16", {kSigned, 16}},
                                                                 {"b8", {kBits, 8}},
                                                                 {"u8", {kUnsigned, 8}},
                                                                 {"s8", {kSigned, 8}},
                                                                 {"f16", {kHalf, 16}},
                                                                 {"f16x2", {kHalf, 32}},
                                                                 {"bf16", {kBfloat, 16}},
                                                                 {"bf16x2", {kBfloat, 32}}};
  for (const auto& [known, type] : kTypes) {
    if (name == known) return type;
  }
  return std::nullopt;
}

uint64_t literal_bits(const Operand& number, Type type) {
  const std::string text(number.text);
  if (number.kind != Operand::kNumber) reject("expected a literal, not ", text);
  const int prefix = text.size() > 2 ? std::tolower(text[1]) : 0;
  double value = 0;
  if (prefix == 'f' || prefix == 'd') {
    const uint64_t bits = std::strtoull(text.c_str() + 2, nullptr, 16);
    const int width = prefix == 'f' ? 32 : 64;
    if (type.bits == width) return bits ^ (uint64_t{number.negated} << (width - 1));
    value = width == 32 ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                        : std::bit_cast<double>(bits);
  } else if (text.find('.') != std::string::npos) {
    value = std::strtod(text.c_str(), nullptr);
  } else {
    const uint64_t bits =
        std::strtoull(text.c_str() + (prefix == 'b' ? 2 : 0), nullptr, prefix == 'b' ? 2 : 0);
    if (type.kind != Type::kFloat || bits == 0) return number.negated ? -bits : bits;
  }
  if (type.kind != Type::kFloat || value == 0) {
    if (text.find_first_not_of("0.fFdD") == std::string::npos && !number.negated) return 0;
    reject("the literal ", text, " does not suit the instruction's type");
  }
  if (number.negated) value = -value;
  return type.bits == 32 ? std::bit_cast<uint32_t>(static_cast<float>(value))
                         : std::bit_cast<uint64_t>(value);
}

Outline parse_outline(std::string_view ptx) {
  Outline outline;
  for (Lexer lexer(ptx, 1); !lexer.done();) {
    const std::string_view word = lexer.peek();
    if (word == ".version" || word == ".target" || word == ".address_size" || word == ".pragma") {
      lexer.skip_line();
    } else if (word == ".visible" || word == ".extern" || word == ".weak") {
      lexer.next();
    } else if (word == ".entry" || word == ".func") {
      parse_function(lexer, outline);
    } else if (lexer.accept(".file")) {
      const int index = static_cast<int>(lexer.integer());
      outline.files[index] = lexer.peek().substr(1, lexer.peek().size() - 2);
      lexer.skip_line();
    } else if (lexer.accept(".section")) {
      while (lexer.peek() != "{") lexer.next();
      lexer.skip_block();
    } else {
      Declaration variable = parse_declarator(lexer, parse_attributes(lexer));
      lexer.expect(";");
      const std::string_view name = variable.name;
      outline.variables[name] = std::move(variable);
    }
  }
  return outline;
}

std::vector<Statement> parse_body(const Function& function) {
  std::vector<Statement> statements;
  for (Lexer lexer(function.body, function.body_line); !lexer.done();) {
    Statement statement{.ptx_line = lexer.line()};
    if (lexer.accept(";")) continue;
    if (lexer.accept(".pragma")) {
      parse_operands(lexer, ";");
      continue;
    }
    if (lexer.accept("{")) {
      statement.kind = Statement::kOpen;
    } else if (lexer.accept("}")) {
      statement.kind = Statement::kClose;
    } else if (lexer.accept(".loc")) {
      parse_loc(lexer, statement);
    } else if (lexer.peek().starts_with('.')) {
      statement.kind = Statement::kDeclaration;
      const Declaration attributes = parse_attributes(lexer);
      do {
        statement.declaration = parse_declarator(lexer, attributes);
        statements.push_back(statement);
      } while (lexer.accept(","));
      continue;
    } else {
      parse_label_or_instruction(lexer, statement);
    }
    statements.push_back(std::move(statement));
  }
  return statements;
}

}  // namespace graft::sim
