#include "engine/pooling/input_stepper.h"

#include <algorithm>
#include <new>
#include <tuple>

namespace graft {

void append_input(std::span<const TokenId> tokens, std::span<const TokenId> types,
                  TokenRange outputs, const LoraAdapter* adapter, Step& step) {
  const int first_row = step.rows.count();
  const auto count = static_cast<int>(tokens.size());
  step.inputs.push_back({first_row, first_row + count});
  step.rows.append(count, adapter);
  step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
  step.token_types.insert(step.token_types.end(), types.begin(), types.end());
  step.token_types.resize(step.tokens.size());
  for (int index = 0; index < count; ++index) step.positions.push_back({index, index, index});
  for (int index = outputs.begin; index < outputs.end; ++index)
    step.output_indexes.push_back(first_row + index);
  step.output_rows.append(outputs.end - outputs.begin, adapter);
}

void InputStepper::abort(RequestId id) {
  if (const auto input = queue_.remove(id)) end(*input, FinishReason::kAbort);
}

std::optional<std::string> InputStepper::set_activity(Activity activity) {
  collect();
  if (activity == Activity::kAsleep) backend_.trim_memory();
  is_running_ = activity == Activity::kRunning;
  return std::nullopt;
}

bool InputStepper::step() {
  launching_.inputs = queue_.take_step();
  const bool is_busy = !launching_.inputs.empty() || !in_flight_.inputs.empty();
  try {
    if (!launching_.inputs.empty()) launching_.results = launch(launching_.inputs);
  } catch (const std::bad_alloc& error) {
    if (followers_ != nullptr) throw;  // they would wait forever for the rest of the step
    backend_.submit();
    const std::string message = out_of_memory_message(error, backend_.traits().is_asynchronous);
    for (const auto& input : std::exchange(launching_.inputs, {}))
      end(*input, FinishReason::kError, message);
  }
  collect();
  in_flight_ = std::exchange(launching_, {});
  return is_busy;
}

void InputStepper::finish_unless_overlapped() {
  if (!backend_.traits().is_asynchronous) collect();
}

Pending<std::vector<PooledResult>> InputStepper::launch(const InputQueue::Inputs& inputs) {
  const Clock::time_point now = Clock::now();
  std::vector<Chunk> chunks;
  for (const auto& input : inputs) {
    input->start_time = now;
    input->copy_prompt();
    chunks.push_back({input.get(), 0, input->num_tokens()});
  }
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) { return row_order_of(*chunk.sequence); });
  const Arena::Scope step_memory(backend_.arena());
  Step step{.rows = {&backend_}, .output_rows = {&backend_}};
  for (const Chunk& chunk : chunks) {
    const Sequence& input = *chunk.sequence;
    append_input(input.tokens, input.pooling->token_types, input.pooling->pooled,
                 input.adapter.get(), step);
  }
  check_weights_();
  if (followers_ != nullptr) followers_->forward(step);
  Pending<std::vector<PooledResult>> results = pooler_.launch(chunks, model_.forward(step));
  backend_.submit();
  check_weights_();
  return results;
}

void InputStepper::collect() {
  if (in_flight_.inputs.empty()) return;
  for (auto& [input, part] : in_flight_.results()) {
    totals_.num_computed_tokens += input->num_tokens();
    if (part.is_finite) {
      input->pooling->add(part);
      input->pooling->finish(end(*input, FinishReason::kStop));
    } else {
      end(*input, FinishReason::kError, kNotFiniteMessage);
    }
  }
  ++totals_.num_steps;
  in_flight_ = {};
}

Output& InputStepper::end(const Sequence& input, FinishReason reason, const std::string& error) {
  return outputs_.emplace_back(
      Output{.request_id = input.id,
             .finish_reason = reason,
             .error = error,
             .queued_seconds =
                 seconds_between(input.arrival_time, input.start_time.value_or(Clock::now()))});
}

void InputStepper::end_all(FinishReason reason, const std::string& error) {
  for (Flight* flight : {&in_flight_, &launching_}) {
    const Flight ended = std::exchange(*flight, {});
    for (const auto& input : ended.inputs) end(*input, reason, error);
  }
  for (const auto& input : queue_.take_all()) end(*input, reason, error);
}

const EngineStats& InputStepper::count() {
  totals_.num_running = static_cast<int>(in_flight_.inputs.size());
  totals_.num_waiting = queue_.size();
  return totals_;
}

}  // namespace graft
