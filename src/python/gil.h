#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace graft {

// Releases the GIL for its lifetime. Python before 3.14 unwinds a daemon thread that asks for the
// GIL while the interpreter exits, and in a destructor that would abort the process. Such a thread
// sleeps instead, as it does from 3.14 on.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* thread_;
};

using ReleaseGil = nanobind::call_guard<WithoutGil>;

}  // namespace graft
