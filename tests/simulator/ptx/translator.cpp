#include "ptx/translator.h"

#include <algorithm>
#include <map>
#include <utility>

#include "instructions/families.h"
#include "instructions/lanewise.h"
#include "ptx/decoder.h"

namespace graft::sim {
namespace {

// The label after a function's last instruction. No label in PTX can have this name.
constexpr std::string_view kReturnLabel = "<return>";

void do_nothing(Warp&, const Instruction&, LaneMask) {}

void fail_assertion(Warp&, const Instruction&, LaneMask active) {
  throw Fault(CUDA_ERROR_ASSERT, "an assertion failed", first_lane(active));
}

// Handles what concerns more than one statement: scopes, labels, calls and line information.
class Translator {
 public:
  Translator(const Outline& module, const PlaceVariable& place_variable, Program& program)
      : module_(module), program_(program), symbols_(module, place_variable, draft_, program) {}

  void translate_kernel(const Function& kernel) {
    for (const Declaration& parameter : kernel.parameters) {
      symbols_.declare_kernel_parameter(parameter);
    }
    translate_function(kernel);
    DraftInstruction& exit = draft_.code.emplace_back();
    exit.flow = Flow::kExit;
    exit.guard = draft_.always();
    exit.origin.opcode = "ret";
    if (!errors_.empty()) {
      std::string message = "its PTX is rejected";
      for (const auto& [opcode, error] : errors_) message += concat("\n  ", opcode, error);
      reject(message);
    }
    symbols_.finish();
    guard_async_registers(draft_);
    allocate_registers(draft_, program_);
  }

 private:
  struct LabelScope {
    std::map<std::string_view, size_t> labels;
    std::vector<std::pair<size_t, std::string_view>> branches;  // Those not resolved yet.
  };

  void translate_function(const Function& function) {
    if (std::ranges::count(call_stack_, &function) > 0) reject("recursion is not simulated");
    call_stack_.push_back(&function);
    open_scope();
    for (const Statement& statement : parse_body(function)) translate_statement(statement);
    label_scopes_.back().labels[kReturnLabel] = draft_.code.size();
    close_scope();
    call_stack_.pop_back();
  }

  void translate_statement(const Statement& statement) {
    switch (statement.kind) {
      case Statement::kOpen:
        return open_scope();
      case Statement::kClose:
        return close_scope();
      case Statement::kDeclaration:
        return symbols_.declare(statement.declaration);
      case Statement::kLabel:
        label_scopes_.back().labels[statement.text] = draft_.code.size();
        return;
      case Statement::kBranchTargets:
        branch_tables_[statement.text] = statement.operands;
        return;
      case Statement::kLoc:
        return set_location(statement);
      case Statement::kInstruction:
        try {
          translate_instruction(statement);
        } catch (const Fault& fault) {
          errors_.emplace(statement.text, concat(": ", fault.what(), " (PTX line ",
                                                 statement.ptx_line, location_ < 0 ? "" : ", ",
                                                 program_.describe_location(location_), ")"));
        }
    }
  }

  void translate_instruction(const Statement& statement) {
    Decoder decoder(statement, {statement.text, statement.ptx_line, location_}, symbols_, draft_);
    const std::string_view name = decoder.name();
    if (name == "bra" || name == "brx" || name == "ret" || name == "call") decoder.take("uni");
    if (name == "bra") {
      emit_branch(decoder, decoder.operand(0).text);
    } else if (name == "exit" || (name == "ret" && call_stack_.size() == 1)) {
      decoder.emit(do_nothing, {}, {}).flow = Flow::kExit;
    } else if (name == "ret") {
      emit_branch(decoder, kReturnLabel);
    } else if (name == "brx" && decoder.take("idx") && !statement.guard) {
      emit_indexed_branch(decoder);
    } else if (name == "call" && !statement.guard) {
      inline_call(decoder);
    } else {
      decode_instruction(decoder);
    }
    decoder.finish();
  }

  DraftInstruction& emit_branch(Decoder& decoder, std::string_view label) {
    label_scopes_.back().branches.emplace_back(draft_.code.size(), label);
    DraftInstruction& branch = decoder.emit(do_nothing, {}, {});
    branch.flow = Flow::kBranch;
    return branch;
  }

  // brx.idx becomes a chain of comparisons.
  void emit_indexed_branch(Decoder& decoder) {
    const Reg index = decoder.source(0, kB32);
    uint32_t position = 0;
    for (const Operand& target : branch_tables_[decoder.operand(1).text]) {
      const Reg matches = decoder.compute(lanewise([](uint32_t a, uint32_t b) { return a == b; }),
                                          kPred, {index, decoder.constant(position++, kB32)});
      emit_branch(decoder, target.text).guard = matches;
    }
    decoder.emit(trap, {}, {});
  }

  // "call (results), function, (arguments)", in which either list may be missing.
  void inline_call(Decoder& decoder) {
    const bool has_results = decoder.operand(0).kind == Operand::kList;
    const size_t at = has_results ? 1 : 0;
    const std::string_view name = decoder.operand(at).text;
    const auto results = has_results ? decoder.items(0) : std::span<const Operand>();
    const auto arguments =
        at + 1 < decoder.num_operands() ? decoder.items(at + 1) : std::span<const Operand>();
    if (name == "__assertfail") {
      decoder.emit(fail_assertion, {}, {});
      return;
    }
    const auto callee = module_.functions.find(name);
    if (callee == module_.functions.end() || callee->second.body.empty()) {
      reject("unknown function ", name);
    }
    std::vector<std::pair<std::string_view, Symbol>> bindings;
    const auto match = [&](const std::vector<Declaration>& formal,
                           std::span<const Operand> actual) {
      if (formal.size() != actual.size()) reject("wrong number of arguments for ", name);
      for (size_t index = 0; index < formal.size(); ++index) {
        const auto symbol = symbols_.find(actual[index].text);
        if (!symbol || symbol->space != Space::kLocal) reject("unknown form of argument");
        bindings.emplace_back(formal[index].name, *symbol);
      }
    };
    match(callee->second.results, results);
    match(callee->second.parameters, arguments);
    symbols_.open_scope();
    for (const auto& [formal, symbol] : bindings) symbols_.bind(formal, symbol);
    const int caller_location = location_;
    translate_function(callee->second);
    location_ = caller_location;
    symbols_.close_scope();
  }

  void open_scope() {
    symbols_.open_scope();
    label_scopes_.emplace_back();
  }

  void close_scope() {
    symbols_.close_scope();
    const LabelScope scope = std::move(label_scopes_.back());
    label_scopes_.pop_back();
    for (const auto& [pc, label] : scope.branches) {
      if (const auto target = scope.labels.find(label); target != scope.labels.end()) {
        draft_.code[pc].offset = static_cast<int64_t>(target->second);
      } else if (label_scopes_.empty()) {
        reject("unknown label ", label);
      } else {
        label_scopes_.back().branches.emplace_back(pc, label);
      }
    }
  }

  // A .loc names only the nearest call site. The latest .loc for that site names the next one.
  void set_location(const Statement& statement) {
    const auto file = module_.files.find(statement.position.file);
    const auto caller = latest_location_.find(statement.inlined_at);
    program_.locations.push_back({file == module_.files.end() ? "?" : file->second,
                                  statement.position.line,
                                  caller == latest_location_.end() ? -1 : caller->second});
    location_ = static_cast<int>(program_.locations.size()) - 1;
    latest_location_[statement.position] = location_;
  }

  const Outline& module_;
  Program& program_;
  Draft draft_;
  Symbols symbols_;
  std::vector<const Function*> call_stack_;
  std::vector<LabelScope> label_scopes_;
  std::map<std::string_view, std::vector<Operand>> branch_tables_;
  std::map<SourcePosition, int> latest_location_;
  int location_ = -1;
  std::map<std::string_view, std::string> errors_;  // The first for each opcode.
};

}  // namespace

std::unique_ptr<Program> translate(const Outline& module, std::string_view kernel,
                                   const PlaceVariable& place_variable) {
  const auto& [name, function] = *module.functions.find(kernel);
  auto program = std::make_unique<Program>();
  program->name = name;
  program->max_threads = function.max_threads;
  try {
    Translator(module, place_variable, *program).translate_kernel(function);
  } catch (const Fault& fault) {
    throw Fault(fault.code, concat("kernel ", name, ": ", fault.what()));
  }
  return program;
}

}  // namespace graft::sim
