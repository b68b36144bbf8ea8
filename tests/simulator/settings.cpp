#include "settings.h"

#include <charconv>
#include <cstdlib>
#include <optional>
#include <set>
#include <string_view>

#include "fault.h"

namespace graft::sim {
namespace {

constexpr Card kCards[] = {
    {"t4", "NVIDIA T4 (simulated)", 75, 40, 64, 8, 24},
    {"a100", "NVIDIA A100 (simulated)", 80, 108, 163, 8, 24},
    {"a10", "NVIDIA A10 (simulated)", 86, 72, 99, 8, 24},
    {"l4", "NVIDIA L4 (simulated)", 89, 58, 99, 8, 24},
    {"h100", "NVIDIA H100 (simulated)", 90, 132, 227, 16, 25},
    {"b200", "NVIDIA B200 (simulated)", 100, 148, 227, 16, 25},
    {"rtx5090", "NVIDIA GeForce RTX 5090 (simulated)", 120, 170, 99, 16, 25},
};

std::string text(const char* variable, const char* fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::optional<uint64_t> to_number(std::string_view digits) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end()) return std::nullopt;
  return value;
}

uint64_t number(const char* variable, const char* fallback) {
  const std::string digits = text(variable, fallback);
  if (const auto value = to_number(digits)) return *value;
  throw Fault(CUDA_ERROR_INVALID_VALUE, concat(variable, " is '", digits, "', not a number."));
}

Card find_card(const std::string& key) {
  std::string known;
  for (const Card& card : kCards) {
    if (key == card.key || key == concat("sm_", card.architecture)) return card;
    known += concat(" ", card.key, " (sm_", card.architecture, ")");
  }
  throw Fault(CUDA_ERROR_INVALID_VALUE, concat("GRAFT_SIM_CARD is '", key, "'. Known:", known));
}

// As in the real driver, the list ends at the first entry that names no device.
int count_visible(uint64_t num_devices) {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return static_cast<int>(num_devices);
  std::istringstream entries(list);
  std::set<uint64_t> visible;
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto index = to_number(entry);
    if (!index || *index >= num_devices) break;
    visible.insert(*index);
  }
  return static_cast<int>(visible.size());
}

}  // namespace

Settings Settings::from_environment() {
  const std::string wrong = text("GRAFT_SIM_WRONG_SUMS", "none");
  if (wrong != "none" && wrong != "mma" && wrong != "wgmma" && wrong != "all") {
    throw Fault(CUDA_ERROR_INVALID_VALUE,
                concat("GRAFT_SIM_WRONG_SUMS is '", wrong, "'. Known: none, mma, wgmma, all"));
  }
  return {.card = find_card(text("GRAFT_SIM_CARD", "h100")),
          .num_devices = count_visible(number("GRAFT_SIM_DEVICES", "1")),
          .memory_bytes = number("GRAFT_SIM_MEMORY_MB", "2048") << 20,
          .driver_version = static_cast<int>(number("GRAFT_SIM_DRIVER_VERSION", "13000")),
          .seed = number("GRAFT_SIM_SEED", "1"),
          .max_branches = number("GRAFT_SIM_MAX_BRANCHES", "100000000"),
          .check_races = number("GRAFT_SIM_RACES", "1") != 0,
          .exact_sums = number("GRAFT_SIM_EXACT", "0") != 0,
          .foreign_kernels = number("GRAFT_SIM_FOREIGN", "0") != 0,
          .failing_launch = number("GRAFT_SIM_FAIL_LAUNCH", "0"),
          .hanging_launch = number("GRAFT_SIM_HANG_LAUNCH", "0"),
          .failing_allocation = number("GRAFT_SIM_FAIL_ALLOCATION", "0"),
          .wrong_mma = wrong == "mma" || wrong == "all",
          .wrong_wgmma = wrong == "wgmma" || wrong == "all"};
}

Settings& settings() {
  static Settings current;
  return current;
}

}  // namespace graft::sim
