#include "base/mapping_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>

namespace graft {

// The signal handler cannot take a lock, so slots form a list that only grows, and are reused.
struct MappingGuard::Slot {
  std::atomic<bool> is_taken = true;
  std::atomic<bool> was_cut = false;
  std::atomic<const std::byte*> data = nullptr;  // set last and cleared first
  std::atomic<std::size_t> size = 0;
  Slot* next = nullptr;
};

namespace {

using Slot = MappingGuard::Slot;

// Global, since a signal handler can reach nothing else.
std::atomic<Slot*> first_slot = nullptr;
struct sigaction earlier_action;

bool replace_with_zeros(const void* address) {
  for (Slot* slot = first_slot; slot != nullptr; slot = slot->next) {
    const std::byte* data = slot->data;
    const std::size_t size = slot->size;
    const auto offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data);
    if (data == nullptr || offset >= size || data != slot->data) continue;
    slot->was_cut = true;
    return mmap(const_cast<std::byte*>(data), size, PROT_READ,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (info->si_code == BUS_ADRERR && replace_with_zeros(info->si_addr)) return;
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0) {
    earlier_action.sa_sigaction(number, info, context);
    return;
  }
  sigaction(number, &earlier_action, nullptr);
  static_cast<void>(raise(number));
}

void install_handler() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &earlier_action);
}

Slot* take_slot() {
  for (Slot* slot = first_slot; slot != nullptr; slot = slot->next) {
    if (!slot->is_taken.exchange(true)) return slot;
  }
  auto* slot = new Slot{.next = first_slot};
  while (!first_slot.compare_exchange_weak(slot->next, slot)) {
  }
  return slot;
}

}  // namespace

MappingGuard::MappingGuard(std::span<const std::byte> mapping) : slot_(take_slot()) {
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  slot_->was_cut = false;
  slot_->size = mapping.size();
  slot_->data = mapping.data();
}

MappingGuard::~MappingGuard() {
  slot_->data = nullptr;
  slot_->is_taken = false;
}

bool MappingGuard::was_cut() const { return slot_->was_cut; }

}  // namespace graft
