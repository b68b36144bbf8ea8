// The driver API for streams and events.
#include "driver/context.h"
#include "driver/device_memory.h"
#include "driver/statistics.h"

namespace graft::sim {

struct Event {
  struct Mark {
    std::shared_ptr<Stream> stream;  // Null until the event is recorded.
    Stream::Ticket ticket = 0;
  };

  Mark read() {
    const std::lock_guard lock(mutex);
    return mark;
  }

  std::mutex mutex;
  Mark mark;
  std::atomic<bool> was_polled = false;
};

}  // namespace graft::sim

using namespace graft::sim;

namespace {

void wait_on_host(Context& context, const Event::Mark& mark) {
  count(Counter::kHostSyncs);
  if (mark.stream) mark.stream->wait(mark.ticket);
  context.memory->trim_pools();
}

}  // namespace

// No stream waits for the default stream, whatever its flags.
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return call_in_context(
      [&](Context& context) { context.streams.add(stream, std::make_shared<Stream>(context)); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call_in_context([&](Context& context) {
    const auto removed = context.streams.remove(stream);
    removed->advance(removed->end());
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call_in_context([&](Context& context) {
    const auto queue = context.stream(stream);
    wait_on_host(context, {queue, queue->end()});
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call_in_context([&](Context& context) {
    Stream& queue = *context.stream(stream);
    queue.submit([&queue, mark = context.events.find(event)->read()] {
      if (mark.stream && !mark.stream->advance(mark.ticket)) queue.hang();
    });
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return call_in_context([&](Context& context) {
    context.stream(stream)->submit([=, &context] {
      ++context.memory->num_host_writes;
      function(argument);
    });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return call_in_context(
      [&](Context& context) { context.events.add(event, std::make_shared<Event>()); });
}

CUresult cuEventDestroy(CUevent event) {
  return call_in_context([&](Context& context) { context.events.remove(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call_in_context([&](Context& context) {
    const auto queue = context.stream(stream);
    const auto recorded = context.events.find(event);
    const std::lock_guard lock(recorded->mutex);
    recorded->mark = {queue, queue->end()};
    recorded->was_polled = false;
  });
}

// The first query finds the work not ready, and the second runs it, so a caller meets both answers.
CUresult cuEventQuery(CUevent event) {
  return call_in_context([&](Context& context) {
    const auto polled = context.events.find(event);
    const auto [stream, ticket] = polled->read();
    if (!stream || stream->has_reached(ticket)) return;
    if (!polled->was_polled.exchange(true) || !stream->advance(ticket)) {
      throw Fault(CUDA_ERROR_NOT_READY, "");
    }
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call_in_context(
      [&](Context& context) { wait_on_host(context, context.events.find(event)->read()); });
}
