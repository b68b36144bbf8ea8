#include "checkpoint/pickle.h"

#include <map>
#include <utility>

#include "checkpoint/byte_reader.h"

namespace graft {
namespace {

using Kind = Pickled::Kind;

// A tensor takes about thirty opcodes.
constexpr int kMaxOpcodes = 4'000'000;

// As Python's pickletools names them.
enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Parser {
 public:
  Parser(ByteReader reader, std::deque<Pickled>& values) : reader_(reader), values_(values) {}

  const Pickled* parse() {
    for (int count = 0; count < kMaxOpcodes; ++count) {
      const auto opcode = static_cast<Opcode>(reader_.read<std::uint8_t>());
      if (opcode == Opcode::kStop) return pop();
      if (!read_leaf(opcode) && !combine(opcode) && !skip_bookkeeping(opcode)) {
        reader_.fail(
            fmt::format("its pickle has the opcode {:#04x}, which no file of tensors needs",
                        static_cast<int>(opcode)));
      }
    }
    reader_.fail("its pickle is longer than any list of tensors");
  }

  [[nodiscard]] std::size_t remaining() const { return reader_.remaining(); }

 private:
  // read_leaf(), combine() and skip_bookkeeping() each return whether they handled the opcode.

  bool read_leaf(Opcode opcode) {
    switch (opcode) {
      case Opcode::kNone:
        return push({});
      case Opcode::kBinFloat:
        reader_.skip(8);
        return push({});
      case Opcode::kNewTrue:
        return push({Kind::kInteger, 1});
      case Opcode::kNewFalse:
        return push({Kind::kInteger, 0});
      case Opcode::kBinInt:
        return push({Kind::kInteger, reader_.read<std::int32_t>()});
      case Opcode::kBinInt1:
        return push({Kind::kInteger, reader_.read<std::uint8_t>()});
      case Opcode::kBinInt2:
        return push({Kind::kInteger, reader_.read<std::uint16_t>()});
      case Opcode::kLong1:
        return push({Kind::kInteger, read_long()});
      case Opcode::kBinUnicode:
        return push_text(reader_.read<std::uint32_t>());
      case Opcode::kShortBinUnicode:
        return push_text(reader_.read<std::uint8_t>());
      case Opcode::kEmptyTuple:
      case Opcode::kEmptyList:
        return push({Kind::kSequence});
      case Opcode::kEmptyDict:
        return push({Kind::kDict});
      case Opcode::kGlobal: {
        const std::string_view module = read_line();
        return push({.kind = Kind::kGlobal, .text = read_line(), .module = module});
      }
      default:
        return false;
    }
  }

  bool combine(Opcode opcode) {
    switch (opcode) {
      case Opcode::kTuple:
        return push_tuple(pop_mark());
      case Opcode::kTuple1:
        return push_tuple(1);
      case Opcode::kTuple2:
        return push_tuple(2);
      case Opcode::kTuple3:
        return push_tuple(3);
      case Opcode::kAppend:
        return add_items(1);
      case Opcode::kSetItem:
        return add_items(2);
      case Opcode::kAppends:
      case Opcode::kSetItems:
        return add_items(pop_mark());
      case Opcode::kBinPersId:
        return push({.kind = Kind::kPersistentId, .arguments = pop()});
      case Opcode::kNewObj:
      case Opcode::kReduce: {
        const Pickled* arguments = pop();
        return push({.kind = Kind::kCall, .callee = pop(), .arguments = arguments});
      }
      case Opcode::kStackGlobal:
        return push({.kind = Kind::kGlobal, .text = pop()->text, .module = pop()->text});
      default:
        return false;
    }
  }

  bool skip_bookkeeping(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProto:
        reader_.skip(1);
        return true;
      case Opcode::kFrame:
        reader_.skip(8);
        return true;
      case Opcode::kMark:
        marks_.push_back(stack_.size());
        return true;
      case Opcode::kBuild:
        pop();
        return true;  // attributes, such as a state dict's _metadata
      case Opcode::kMemoize:
        return remember(memo_.size());
      case Opcode::kBinPut:
        return remember(reader_.read<std::uint8_t>());
      case Opcode::kLongBinPut:
        return remember(reader_.read<std::uint32_t>());
      case Opcode::kBinGet:
        return recall(reader_.read<std::uint8_t>());
      case Opcode::kLongBinGet:
        return recall(reader_.read<std::uint32_t>());
      default:
        return false;
    }
  }

  std::int64_t read_long() {
    const auto bytes = reader_.take(reader_.read<std::uint8_t>());
    if (bytes.size() > 8) reader_.fail("its pickle has a number of more than 64 bits");
    std::int64_t value = !bytes.empty() && bytes.back() >= std::byte{0x80} ? -1 : 0;
    for (std::size_t i = bytes.size(); i-- > 0;)
      value = value << 8 | std::to_integer<int>(bytes[i]);
    return value;
  }

  std::string_view read_line() {
    const std::size_t length = ByteReader(reader_).read_text(reader_.remaining()).find('\n');
    const std::string_view line = reader_.read_text(length);
    reader_.skip(1);
    return line;
  }

  void require(bool is_valid) const {
    if (!is_valid) reader_.fail("its pickle uses a value that it has not made");
  }

  bool push(Pickled value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }
  bool push_text(std::size_t size_bytes) {
    return push({.kind = Kind::kText, .text = reader_.read_text(size_bytes)});
  }
  bool push_tuple(std::size_t count) {
    return push({.kind = Kind::kSequence, .items = pop(count)});
  }

  Pickled* top() {
    require(!stack_.empty());
    return stack_.back();
  }
  const Pickled* pop() { return pop(1).front(); }
  std::vector<const Pickled*> pop(std::size_t count) {
    require(count <= stack_.size());
    std::vector<const Pickled*> popped(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                       stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }
  // Returns how many values lie above the mark.
  std::size_t pop_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  bool add_items(std::size_t count) {
    for (const Pickled* item : pop(count)) top()->items.push_back(item);
    return true;
  }
  bool remember(std::size_t key) {
    memo_[key] = top();
    return true;
  }
  bool recall(std::size_t key) {
    require(memo_.contains(key));
    stack_.push_back(memo_[key]);
    return true;
  }

  ByteReader reader_;
  std::deque<Pickled>& values_;
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::size_t, Pickled*> memo_;
};

}  // namespace

Pickle::Pickle(std::span<const std::byte> bytes, std::string_view file_name) {
  Parser parser({bytes, file_name}, values_);
  root_ = parser.parse();
  size_bytes_ = bytes.size() - parser.remaining();
}

}  // namespace graft
