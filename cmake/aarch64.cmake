# A toolchain file for 64-bit Arm Linux, with Debian's cross compiler and qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
# The loader must find its own C library. With that of libc6:arm64, a program with threads hangs.
set(CMAKE_CROSSCOMPILING_EMULATOR
  qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH=/usr/aarch64-linux-gnu/lib)

# The host's headers will do for the header-only libraries, and so for fmt.
set(GRAFT_LINK_FMT OFF CACHE BOOL "")
file(GLOB fmt_configs /usr/lib/*/cmake/fmt)
list(POP_FRONT fmt_configs fmt_config)
set(fmt_DIR ${fmt_config} CACHE PATH "")
# PCRE2 is the exception. The linker finds Debian's libpcre2-dev:arm64 by this name.
set(PCRE2_LIBRARY pcre2-8 CACHE STRING "")
