// What the simulated driver exports besides the CUDA API. Find these functions with dlsym: the real
// driver has none of them. README.md describes the report.
#pragma once

#pragma GCC visibility push(default)
extern "C" {

// Sets every counter to zero. With `profile`, kernels that run from now on are profiled as well,
// which makes them slower.
void graft_sim_reset_counters(int profile);

// The counters, as JSON. Work is profiled when it runs, so synchronize first. The text is valid
// until this thread's next call.
const char* graft_sim_report();

// The message of the latest fault, or an empty string. It is valid until this thread's next call.
const char* graft_sim_last_fault();
}
#pragma GCC visibility pop
