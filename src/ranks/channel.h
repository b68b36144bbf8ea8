#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace graft {

// Whole messages over a Unix socket, between the front end and rank 0.
class Channel {
 public:
  // Both return a socket, and throw std::system_error.
  static int listen_at(const std::filesystem::path& path);
  static int connect_to(const std::filesystem::path& path);

  explicit Channel(int connected_socket) : socket_(connected_socket) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  // Thread-safe. A message to a peer that has gone is dropped.
  void send(std::string_view message);
  // Call from one thread only. Returns nullopt once either side has hung up.
  [[nodiscard]] std::optional<std::string> receive() const;
  // Makes receive() also return nullopt when no byte has come for this long.
  void limit_silence(double seconds) const;

  void hang_up() const;
  [[nodiscard]] bool has_hung_up() const;
  void wait_for_hang_up() const;

 private:
  bool read_exactly(void* out, std::size_t size_bytes) const;

  int socket_;
  std::mutex send_mutex_;
};

}  // namespace graft
