#include "ranks/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

namespace graft {
namespace {

// set_up(socket, address, its size) returns whether it succeeded.
template <class SetUp>
int open_socket(const std::filesystem::path& path, const SetUp& set_up) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.native().size() >= sizeof address.sun_path) {
    throw std::system_error(std::make_error_code(std::errc::filename_too_long), path);
  }
  path.native().copy(address.sun_path, sizeof address.sun_path);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd >= 0 && set_up(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address)) return fd;
  const int error = errno;
  close(fd);
  throw std::system_error(error, std::generic_category(), path);
}

}  // namespace

int Channel::listen_at(const std::filesystem::path& path) {
  return open_socket(path, [](int fd, const sockaddr* address, socklen_t size) {
    return bind(fd, address, size) == 0 && listen(fd, 1) == 0;
  });
}

int Channel::connect_to(const std::filesystem::path& path) {
  return open_socket(path, [](int fd, const sockaddr* address, socklen_t size) {
    return connect(fd, address, size) == 0;
  });
}

Channel::~Channel() { close(socket_); }

void Channel::send(std::string_view message) {
  const std::uint64_t size = message.size();
  std::string frame(reinterpret_cast<const char*>(&size), sizeof size);
  frame += message;
  const std::lock_guard lock(send_mutex_);
  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t count = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    if (count > 0) rest.remove_prefix(count);
  }
}

bool Channel::read_exactly(void* out, std::size_t size_bytes) const {
  for (std::size_t done = 0; done < size_bytes;) {
    const ssize_t count = read(socket_, static_cast<char*>(out) + done, size_bytes - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

std::optional<std::string> Channel::receive() const {
  std::uint64_t size = 0;
  if (!read_exactly(&size, sizeof size)) return std::nullopt;
  std::string message(size, '\0');
  if (!read_exactly(message.data(), size)) return std::nullopt;
  return message;
}

void Channel::limit_silence(double seconds) const {
  const auto microseconds = static_cast<std::int64_t>(std::clamp(seconds, 1e-3, 1e9) * 1e6);
  const timeval limit{microseconds / 1'000'000, microseconds % 1'000'000};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

void Channel::hang_up() const { shutdown(socket_, SHUT_RDWR); }

bool Channel::has_hung_up() const {
  pollfd watched{socket_, POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

void Channel::wait_for_hang_up() const {
  pollfd watched{socket_, POLLRDHUP, 0};
  while (poll(&watched, 1, -1) < 1) continue;
}

}  // namespace graft
