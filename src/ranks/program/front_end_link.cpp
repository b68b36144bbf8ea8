#include "ranks/program/front_end_link.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <system_error>
#include <thread>

#include "ranks/program/roles.h"

namespace graft {
namespace {

// For the process on the front end's machine, this is mpirun itself.
const pid_t kLauncher = getppid();

int connect_until_hang_up(const std::filesystem::path& address) {
  const int socket = Channel::connect_to(address);
  std::thread([watched = dup(socket)] {
    Channel(watched).wait_for_hang_up();
    if (getppid() == kLauncher) kill(kLauncher, SIGTERM);
    std::this_thread::sleep_for(std::chrono::seconds(2));
    _exit(1);
  }).detach();
  return socket;
}

// Passes messages both ways between a socket and the other end of the relay.
[[noreturn]] void bridge(const Peers& peers, int socket) {
  Channel channel(socket);
  std::thread([&] {
    while (true) channel.send(peers.receive_relayed());
  }).detach();
  while (const auto message = channel.receive()) peers.send_relayed(*message);
  await_end_of_job();
}

}  // namespace

int connect_to_front_end(const Peers& peers, const std::filesystem::path& address) {
  if (!peers.has_relay()) return connect_until_hang_up(address);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  std::thread([&peers, socket = ends[0]] { bridge(peers, socket); }).detach();
  return ends[1];
}

void await_end_of_job() {
  while (true) pause();
}

void relay(const Peers& peers, const std::filesystem::path& address) {
  bridge(peers, connect_until_hang_up(address));
}

}  // namespace graft
