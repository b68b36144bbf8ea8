#include "backend/cuda/fatbins.h"

// The build writes fatbin_list.inc, with one GRAFT_FATBIN(name, path) for each file of kernels.
// clang-format off
#define GRAFT_FATBIN(name, path)                          \
  asm(".pushsection .rodata\n"                            \
      ".balign 16\n"                                      \
      "graft_fatbin_" #name ": .incbin \"" path "\"\n"    \
      ".popsection\n");                                   \
  extern "C" [[gnu::visibility("hidden")]] const char graft_fatbin_##name[];
// clang-format on
#include "fatbin_list.inc"
#undef GRAFT_FATBIN

namespace graft::cuda {

std::vector<Fatbin> embedded_fatbins() {
  return {
#define GRAFT_FATBIN(name, path) {#name, graft_fatbin_##name},
#include "fatbin_list.inc"
#undef GRAFT_FATBIN
  };
}

}  // namespace graft::cuda
