#include "ranks/mpi_job.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <system_error>
#include <thread>

#include "ranks/channel.h"
#include "ranks/remote_engine.h"

namespace graft {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A socket in a folder that only this user can enter.
class Listener {
 public:
  Listener() {
    try {
      std::string name = fs::temp_directory_path() / "graft-XXXXXX";
      if (mkdtemp(name.data()) == nullptr)
        throw std::system_error(errno, std::generic_category(), name);
      folder_ = name;
      socket_ = Channel::listen_at(address());
    } catch (const std::system_error& error) {
      rmdir(folder_.c_str());
      throw OptionError(fmt::format(
          "The ranks need a socket, but {}. Set TMPDIR to a writable folder with a short path.",
          error.what()));
    }
  }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() {
    close(socket_);
    unlink(address().c_str());
    unlink(hostfile().c_str());
    rmdir(folder_.c_str());
  }

  [[nodiscard]] fs::path address() const { return folder_ / "socket"; }
  [[nodiscard]] fs::path hostfile() const { return folder_ / "hosts"; }

  // Negative if nobody connects in a short while.
  [[nodiscard]] int try_accept() const {
    pollfd watched{socket_, POLLIN, 0};
    return poll(&watched, 1, 100) > 0 ? accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC) : -1;
  }

 private:
  fs::path folder_;
  int socket_ = -1;
};

std::vector<std::string> command_line(const EngineOptions& options,
                                      const std::optional<Seating>& seating,
                                      const Listener& listener) {
  const int num_processes = options.tensor_parallel_size + (seating && seating->has_relay ? 1 : 0);
  // Ranks choose their own cores, and have nothing to save before they are killed.
  std::vector<std::string> words = {"mpirun",
                                    "--allow-run-as-root",
                                    "--oversubscribe",
                                    "--bind-to",
                                    "none",
                                    "--mca",
                                    "odls_base_sigkill_timeout",
                                    "0",
                                    "-n",
                                    std::to_string(num_processes)};
  if (!options.hostfile.empty()) {
    std::ofstream(listener.hostfile())
        << (seating ? seating->hostfile : read_hostfile(options.hostfile));
    words.insert(words.end(), {"--hostfile", listener.hostfile()});
  }
  if (seating) {
    // Jobs that start or end together race to make and remove the folder that they would share.
    const fs::path session = listener.address().parent_path().string() + "-mpi";
    words.insert(words.end(), {"--mca", "orte_top_session_dir", session});
  }
  const fs::path program = options.rank_program.empty() ? "graft-rank" : options.rank_program;
  words.insert(words.end(), {program, listener.address()});
  if (seating) {
    if (seating->has_relay) words.emplace_back(kRelayWord);
    for (const Seat& seat : seating->seats) {
      words.push_back(fmt::format("{}/{}", seat.index, seat.count));
    }
  }
  return words;
}

}  // namespace

MpiJob::MpiJob(const EngineOptions& options, const std::optional<Seating>& seating) {
  const Listener listener;
  launch(command_line(options, seating, listener), flag_that_needs_mpi(seating));
  while ((socket_ = listener.try_accept()) < 0) {
    if (!has_exited()) continue;
    throw OptionError(
        "mpirun ended before the ranks had started; its reason is on standard error. It must be "
        "Open MPI's. A host file must list this machine first, and every host needs graft at the "
        "same path and ssh without a password.");
  }
}

void MpiJob::launch(std::vector<std::string> words, const char* flag) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  // In a process group of its own, a terminal's Ctrl-C reaches only the front end.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int error =
      posix_spawnp(&pid_, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error == 0) return;
  throw OptionError(fmt::format("{} above 1 needs Open MPI's mpirun: {}. {}", flag,
                                std::strerror(error), kHowToInstallMpi));
}

bool MpiJob::has_exited() {
  if (pid_ != 0 && waitpid(pid_, &wait_status_, WNOHANG) != 0) pid_ = 0;
  return pid_ == 0;
}

void MpiJob::end() {
  const std::lock_guard lock(mutex_);
  // When its socket is hung up, rank 0 sends mpirun a SIGTERM. A second SIGTERM would make mpirun
  // skip its cleanup, so first only wait (signal 0), and escalate if mpirun is still running.
  for (const int signal : {0, SIGTERM, SIGKILL}) {
    if (has_exited()) return;
    kill(pid_, signal);
    const auto deadline = std::chrono::steady_clock::now() + 3s;
    while (!has_exited() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(5ms);
    }
  }
}

bool MpiJob::has_crashed() {
  end();
  const std::lock_guard lock(mutex_);
  // mpirun exits as a shell does, with 128 plus the signal that ended a rank.
  const int signal = WIFEXITED(wait_status_) ? WEXITSTATUS(wait_status_) - 128 : 0;
  return std::ranges::count(std::array{SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}, signal) > 0;
}

}  // namespace graft
