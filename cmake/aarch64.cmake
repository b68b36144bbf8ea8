# A toolchain file for 64-bit Arm Linux, with Debian's cross compiler and qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# No library need be installed for Arm: the headers of this machine's fmt will do.
set(GRAFT_LINK_FMT OFF CACHE BOOL "")
file(GLOB fmt_configs /usr/lib/*/cmake/fmt)
list(POP_FRONT fmt_configs fmt_config)
set(fmt_DIR ${fmt_config} CACHE PATH "")
