#include "ptx/fatbin.h"

#include <cstdlib>
#include <cstring>
#include <vector>

#include "fault.h"
#include "settings.h"

namespace graft::sim {
namespace {

constexpr char kFatbinMagic[] = "\x50\xED\x55\xBA";
constexpr uint16_t kPtxEntry = 1;

// The file and each of its entries begin with a header, and a payload follows it.
struct FileHeader {
  uint32_t magic;
  uint16_t version;
  uint16_t header_bytes;
  uint64_t payload_bytes;
};

struct EntryHeader {
  uint16_t kind;
  uint16_t version;
  uint32_t header_bytes;
  uint64_t payload_bytes;
  uint32_t compressed_bytes;
};

template <typename Header>
Header read_header(const char* bytes) {
  Header header;
  std::memcpy(&header, bytes, sizeof header);
  return header;
}

std::vector<std::string_view> list_ptx(const char* image) {
  if (std::strncmp(image, kFatbinMagic, 4) != 0) return {image};
  const auto file = read_header<FileHeader>(image);
  const char* entries = image + file.header_bytes;
  std::vector<std::string_view> texts;
  for (uint64_t at = 0; at < file.payload_bytes;) {
    const auto entry = read_header<EntryHeader>(entries + at);
    if (entry.header_bytes < sizeof entry) throw Fault(CUDA_ERROR_INVALID_IMAGE, "broken fatbin");
    const char* payload = entries + at + entry.header_bytes;
    if (entry.kind == kPtxEntry && entry.compressed_bytes == 0) {
      texts.emplace_back(payload, strnlen(payload, entry.payload_bytes));
    }
    at += entry.header_bytes + entry.payload_bytes;
  }
  if (texts.empty()) {
    throw Fault(CUDA_ERROR_INVALID_IMAGE,
                "the fatbin has no readable PTX. Build it with code=compute_XX and --no-compress.");
  }
  return texts;
}

// Reads the number after `directive`. `suffix` is the character that follows the number.
int number_after(std::string_view ptx, std::string_view directive, char& suffix) {
  const size_t at = ptx.find(directive);
  if (at == std::string_view::npos) {
    throw Fault(CUDA_ERROR_INVALID_IMAGE, "the image is neither a fatbin nor PTX");
  }
  char* end = nullptr;
  const int value = static_cast<int>(std::strtol(&ptx[at] + directive.size(), &end, 10));
  suffix = *end;
  return value;
}

}  // namespace

int target_of(std::string_view ptx) {
  char suffix = 0;
  return number_after(ptx, ".target sm_", suffix);
}

std::string_view select_ptx(const void* image) {
  const int card = settings().card.architecture;
  std::string_view best;
  int best_target = 0;
  char suffix = 0;
  for (const std::string_view ptx : list_ptx(static_cast<const char*>(image))) {
    const int target = number_after(ptx, ".target sm_", suffix);
    if ((suffix == 'a' ? target == card : target <= card) && target >= best_target) {
      best = ptx;
      best_target = target;
    }
  }
  if (best.empty()) throw Fault(CUDA_ERROR_NO_BINARY_FOR_GPU, "");
  // CUDA 12 writes PTX 8, and CUDA 13 writes PTX 9. Each needs a driver of its own major version.
  if (number_after(best, ".version ", suffix) + 4 > settings().driver_version / 1000) {
    throw Fault(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "");
  }
  return best;
}

}  // namespace graft::sim
