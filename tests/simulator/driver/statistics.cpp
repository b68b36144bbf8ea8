#include "driver/statistics.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "counters.h"
#include "fault.h"

namespace graft::sim {
namespace {

// In the order of Counter.
constexpr const char* kCounterNames[] = {"host_syncs",   "uploads",          "uploaded_bytes",
                                         "downloads",    "downloaded_bytes", "memsets",
                                         "allocations",  "host_allocations", "launches",
                                         "graphs_built", "graph_launches",   "graph_kernels"};

constexpr std::pair<const char*, uint64_t Counts::*> kFields[] = {
    {"instructions", &Counts::instructions},    {"mma", &Counts::mma},
    {"shared_passes", &Counts::shared_passes},  {"bank_conflicts", &Counts::bank_conflicts},
    {"load_sectors", &Counts::load_sectors},    {"load_bytes", &Counts::load_bytes},
    {"store_sectors", &Counts::store_sectors},  {"store_bytes", &Counts::store_bytes},
    {"excess_sectors", &Counts::excess_sectors}};

// One instruction. It owns its text, since a profile can outlive its module.
struct Line {
  int ptx_line = 0;
  std::string opcode;
  std::string source;
  int64_t branch_target = -1;
  Counts counts;
};

struct Profile {
  uint64_t num_launches = 0;
  std::vector<Line> lines;
};

std::atomic<uint64_t> counters[std::size(kCounterNames)];
std::atomic<bool> profiling = false;
std::mutex profiles_mutex;
std::map<std::string, Profile> profiles;

void add(Counts& total, const Counts& more) {
  for (const auto& [name, field] : kFields) total.*field += more.*field;
}

Counts sum(std::span<const Line> lines) {
  Counts total;
  for (const Line& line : lines) add(total, line.counts);
  return total;
}

// The shortest loop that holds at least half as many mma as the loop with the most.
std::span<const Line> find_main_loop(std::span<const Line> lines) {
  std::vector<std::span<const Line>> loops;
  uint64_t most = 0;
  for (int64_t pc = 0; pc < std::ssize(lines); ++pc) {
    const int64_t target = lines[pc].branch_target;
    if (target < 0 || target > pc) continue;
    loops.push_back(lines.subspan(target, pc + 1 - target));
    most = std::max(most, sum(loops.back()).mma);
  }
  std::span<const Line> best;
  for (const auto loop : loops) {
    if (most > 0 && 2 * sum(loop).mma >= most && (best.empty() || loop.size() < best.size())) {
      best = loop;
    }
  }
  return best;
}

// Names of kernels, opcodes and source files need no escapes, so the JSON is written directly.
void write_counts(std::ostream& out, const Counts& counts) {
  for (const auto& [name, field] : kFields) out << ", \"" << name << "\": " << counts.*field;
}

void write_profile(std::ostream& out, const Profile& profile) {
  out << "{\"launches\": " << profile.num_launches;
  write_counts(out, sum(profile.lines));
  if (const auto loop = find_main_loop(profile.lines); !loop.empty()) {
    out << ", \"main_loop\": {\"first_ptx_line\": " << loop.front().ptx_line
        << ", \"last_ptx_line\": " << loop.back().ptx_line;
    write_counts(out, sum(loop));
    out << "}";
  }
  out << ", \"lines\": [";
  const char* separator = "";
  for (const Line& line : profile.lines) {
    if (std::ranges::all_of(kFields, [&](auto field) { return line.counts.*field.second == 0; })) {
      continue;
    }
    out << std::exchange(separator, ", ") << "{\"ptx_line\": " << line.ptx_line
        << ", \"opcode\": \"" << line.opcode << "\", \"source\": \"" << line.source << "\"";
    write_counts(out, line.counts);
    out << "}";
  }
  out << "]}";
}

}  // namespace

void count(Counter counter, uint64_t amount) { counters[static_cast<int>(counter)] += amount; }

bool is_profiling() { return profiling; }

void record_profile(const Program& program, const std::vector<Counts>& counts) {
  const std::lock_guard lock(profiles_mutex);
  // Two modules may each have a kernel of one name. The second then gets a prime after its name.
  std::string name(program.name);
  while (profiles.contains(name) && profiles[name].lines.size() != counts.size()) name += "'";
  Profile& profile = profiles[name];
  for (size_t pc = profile.lines.size(); pc < counts.size(); ++pc) {
    const Origin& origin = program.origins[pc];
    profile.lines.push_back(
        {origin.ptx_line, std::string(origin.opcode), program.describe_location(origin.location),
         program.code[pc].flow == Flow::kBranch ? program.code[pc].offset : -1});
  }
  ++profile.num_launches;
  for (size_t pc = 0; pc < counts.size(); ++pc) {
    Counts more = counts[pc];
    if (!program.origins[pc].counted) more.instructions = 0;
    add(profile.lines[pc].counts, more);
  }
}

}  // namespace graft::sim

using namespace graft::sim;

void graft_sim_reset_counters(int profile) {
  const std::lock_guard lock(profiles_mutex);
  for (auto& counter : counters) counter = 0;
  profiles.clear();
  profiling = profile != 0;
}

const char* graft_sim_report() {
  const std::lock_guard lock(profiles_mutex);
  std::ostringstream out;
  out << "{";
  for (size_t index = 0; index < std::size(counters); ++index) {
    out << "\"" << kCounterNames[index] << "\": " << counters[index] << ", ";
  }
  out << "\"kernels\": {";
  const char* separator = "";
  for (const auto& [name, profile] : profiles) {
    out << std::exchange(separator, ", ") << "\"" << name << "\": ";
    write_profile(out, profile);
  }
  out << "}}";
  thread_local std::string text;
  return (text = out.str()).c_str();
}
