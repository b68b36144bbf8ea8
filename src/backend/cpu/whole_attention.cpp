#include "backend/cpu/whole_attention.h"

#include <algorithm>
#include <vector>

namespace graft::cpu {
namespace {

// Some heads of some queries of one group. The queries are counted from the group's start.
struct HeadsTask {
  TokenRange group;
  TokenRange queries;
  int first_head;
  int end_head;
};

// Within a group the order is by head, so that a head's keys stay in the CPU cache.
std::vector<HeadsTask> split_whole_attention(const WholeAttentionOp& op) {
  constexpr int kMaxQueries = 2 * kWholeBlockQueries;
  constexpr std::size_t kMinScores = 8192;  // a shorter task is not worth handing out
  const int num_heads = op.q.cols / op.head_dim;
  std::vector<HeadsTask> tasks;
  for (const TokenRange& group : op.groups) {
    const int length = group.end - group.begin;
    if (length == 0) continue;
    const int queries = round_up(ceil_div(length, ceil_div(length, kMaxQueries)), kPanelRows);
    const auto heads = static_cast<int>(ceil_div(kMinScores, product(queries, length)));
    for (int head = 0; head < num_heads; head += heads) {
      for (int first = 0; first < length; first += queries) {
        tasks.push_back({group,
                         {first, std::min(length, first + queries)},
                         head,
                         std::min(num_heads, head + heads)});
      }
    }
  }
  return tasks;
}

}  // namespace

void run_whole_attention(const WholeAttentionOp& op, const KernelTable& kernels, ThreadPool& pool,
                         Arena& arena) {
  const Arena::Scope scope(arena);
  const int padded_dim = round_up(op.head_dim, kPanelRows);
  std::vector<float*> scratch(pool.num_threads());
  for (float*& memory : scratch) {
    memory = arena.allocate<float>(product(kWholeBlockQueries, 2 * padded_dim + kWholeSpanKeys));
  }
  const std::vector<HeadsTask> tasks = split_whole_attention(op);
  pool.run_in_shares(static_cast<int>(tasks.size()), [&](int index, int thread) {
    const auto& [group, queries, first_head, end_head] = tasks[index];
    const int length = group.end - group.begin;
    for (int head = first_head; head < end_head; ++head) {
      const std::size_t column = product(head, op.head_dim);
      const std::size_t kv_column = product(head / (op.q.cols / op.k.cols), op.head_dim);
      kernels.attend_whole(
          {.q = op.q.row(group.begin) + column,
           .k = op.k.row(group.begin) + kv_column,
           .v = op.v.row(group.begin) + kv_column,
           .out = op.out.row(group.begin) + column,
           .q_stride = op.q.cols,
           .kv_stride = op.k.cols,
           .head_dim = op.head_dim,
           .padded_dim = padded_dim,
           .first_query = queries.begin,
           .end_query = queries.end,
           .num_keys = length,
           .reach = std::min(op.reach.value_or(length), length),
           .scale = op.scale,
           .distance_bias = op.distance_bias.rows > 0 ? op.distance_bias.row(head) : nullptr,
           .max_bias_distance = op.distance_bias.cols / 2,
           .scratch = scratch[thread]});
    }
  });
}

}  // namespace graft::cpu
