// Instructions that C++ on the host cannot express. The expected values are worked out from the
// definitions in NVIDIA's PTX manual.
#include "counters.h"
#include "tests/gpu.h"

namespace graft::sim {
namespace {

// Runs `code` in one block. It has its thread's number in `t`, and leaves a result in `d`.
CUresult run_code(const std::string& code, unsigned num_threads, CUdeviceptr out) {
  const std::string ptx = R"(
    .version 8.0
    .target sm_80
    .address_size 64
    .entry test(.param .u64 out) {
      .reg .b32 t, a, b, d;
      .reg .b16 h;
      .reg .b64 w, address;
      .reg .pred p, q;
      .shared .align 16 .b8 tile[256];
      mov.u32 t, %tid.x;
      ld.param.u64 address, [out];
      mad.wide.u32 address, t, 4, address;
      )" + code + R"(
      st.global.b32 [address], d;
    })";
  return run(load_kernel(ptx, "test"), {.threads = num_threads}, out);
}

struct Case {
  const char* code;
  uint32_t expected;
  unsigned thread = 0;
};

constexpr Case kCases[] = {
    {"", 0xFFFFFFFF},  // A register that was never written holds a NaN.
    {"prmt.b32 d, 0x33221100, 0x77665584, 0xC570;", 0xFF557700},
    {"lop3.b32 d, 0xF0F0, 0xCCCC, 0xAAAA, 0x6A;", 0x6A6A},
    {"bfe.s32 d, 0x0A00, 8, 4;", 0xFFFFFFFA},
    {"bfe.u32 d, 0xF0000000, 30, 8;", 3},
    {"bfe.s32 d, 0x80000000, 40, 1;", 0xFFFFFFFF},
    {"bfi.b32 d, 0xAB, 0x11111111, 28, 8;", 0xB1111111},
    {"shf.l.wrap.b32 d, 0xF0000000, 1, 36;", 0x1F},
    {"shf.r.clamp.b32 d, 1, 2, 40;", 2},
    {"bmsk.clamp.b32 d, 28, 8;", 0xF0000000},
    {"shl.b32 d, 1, 32;", 0},
    {"shr.s32 d, -8, 99;", 0xFFFFFFFF},
    {"brev.b32 d, 6;", 0x60000000},
    {"clz.b64 d, 1;", 63},
    {"popc.b64 d, -2;", 63},
    {"bfind.s32 d, -5;", 2},
    {"bfind.shiftamt.u32 d, 0x100;", 23},
    {"bfind.u32 d, 0;", 0xFFFFFFFF},
    {"dp4a.s32.u32 d, 0x01FF, 0x02FF, 1000;", 747},
    {"mul.hi.s32 d, -2, 3;", 0xFFFFFFFF},
    {"sub.cc.u32 a, 1, 2; subc.u32 d, 10, 3;", 6},
    {"mov.b64 w, {1, 2}; mov.b64 {_, d}, w;", 2},
    {"cvt.sat.s8.s32 d, 300;", 127},
    {"cvt.sat.u16.s32 d, -1;", 0},
    {"cvt.rni.s32.f32 d, 2.5;", 2},
    {"cvt.rzi.s32.f32 d, 0f7F800000;", 0x7FFFFFFF},
    {"cvt.rzi.u32.f32 d, -1.0;", 0},
    {"cvt.rzi.s32.f32 d, 0f7FC00000;", 0},
    {"cvt.rz.f32.s32 d, 0x7FFFFFFF;", 0x4EFFFFFF},
    {"cvt.rp.f32.f64 d, 0d3FF0000000000001;", 0x3F800001},
    {"cvt.sat.f32.f32 d, 1.5;", 0x3F800000},
    {"cvt.rn.f16x2.f32 d, 1.0, -2.0;", 0x3C00C000},
    {"cvt.rn.relu.satfinite.f16x2.f32 d, 100000.0, -2.0;", 0x7BFF0000},
    {"add.rp.f32 d, 1.0, 0f00000001;", 0x3F800001},
    {"fma.rm.f32 d, 0f3F800001, 0fBF800001, 0.0;", 0xBF800003},
    {"add.rn.ftz.f32 d, 0f00000001, 0f00800000;", 0x00800000},
    {"mul.rn.f32 d, 0f7F800000, 0.0;", 0x7FFFFFFF},
    {"max.f32 d, 0f7FC00000, -1.0;", 0xBF800000},
    {"max.NaN.f32 d, 0f7FC00000, -1.0;", 0x7FFFFFFF},
    {"min.f32 d, 0f00000000, 0f80000000;", 0x80000000},
    {"max.f32 d, 0f80000000, 0f00000000;", 0},
    {"ex2.approx.ftz.f32 d, -130.0;", 0},
    {"ex2.approx.f32 d, 0fFF800000;", 0},
    {"ex2.approx.f32 d, 0.0;", 0x3F800000},
    // 3 * 683 = 2049 is a tie between two halves, which a tiny addend of either sign breaks.
    // Rounding to float32 first would lose the addend.
    {"fma.rn.f16x2 d, 0x42004200, 0x61566156, 0x00018001;", 0x68016800},
    {"set.gt.f16x2.f16x2 d, 0x40000000, 0x3C003C00;", 0x3C000000},
    {"setp.lt.and.s32 p|q, 2, 1, 1; selp.b32 a, 1, 0, p; selp.b32 d, 2, a, q;", 2},
    {"testp.subnormal.f32 p, 0f00000001; selp.b32 d, 1, 0, p;", 1},
    {"mov.b32 d, 1; { .reg .b32 d; mov.b32 d, 2; }", 1},
    {"list: .branchtargets even, odd; and.b32 a, t, 1; mov.b32 d, 0; brx.idx a, list;"
     "odd: add.s32 d, d, 1; even: add.s32 d, d, 10;",
     11, 3},
    {"shfl.sync.up.b32 d, t, 2, 0x1800, -1;", 9, 9},
    {"shfl.sync.up.b32 d, t, 2, 0x1800, -1;", 8, 10},
    {"shfl.sync.down.b32 a|p, t, 1, 31, -1; selp.b32 d, a, 99, p;", 99, 31},
    {"shfl.sync.idx.b32 d, t, 3, 0x101F, -1;", 19, 30},
    {"setp.lt.u32 p, t, 16; @p shfl.sync.idx.b32 d, t, 20, 31, 0xFFFF;", 0xFFFFFFFF},
    {"setp.lt.u32 p, t, 3; vote.sync.ballot.b32 d, !p, -1;", 0xFFFFFFF8},
    {"setp.lt.u32 p, t, 3; vote.sync.uni.pred q, p, -1; selp.b32 d, 1, 0, q;", 0},
    {"and.b32 a, t, 3; match.any.sync.b32 d, a, -1;", 0x22222222, 5},
    {"sub.s32 a, t, 5; redux.sync.min.s32 d, a, -1;", 0xFFFFFFFB},
    {"redux.sync.add.u32 d, t, -1;", 496},
    {"setp.gt.u32 p, t, 3; @p bra done; activemask.b32 d; done:", 15},
    // The lanes that jump ahead and back must be waited for.
    {"setp.gt.u32 p, t, 3; mov.b32 a, 0; @p bra cold; join: redux.sync.add.u32 d, a, -1; bra done;"
     "cold: mov.b32 a, 1; bra join; done:",
     28},
    {"setp.lt.u32 p, t, 40; bar.red.popc.u32 d, 0, p;", 40},
    {"setp.gt.u32 p, t, 4; @p ret; bar.red.and.pred q, 0, !p; selp.b32 d, 1, 0, q;", 1},
    {"st.shared.b32 [tile], 0; bar.sync 0; atom.shared.inc.u32 a, [tile], 9; bar.sync 1, 64;"
     "ld.shared.b32 d, [tile];",
     4},
    {"st.global.b32 [address], 5; atom.global.cas.b32 a, [address], 5, 7; red.max.s32 [address], "
     "-1;"
     "ld.b32 b, [address]; mad.lo.s32 d, a, 10, b;",
     57},
    {"mov.b32 a, tile; mad.lo.s32 a, t, 4, a; st.global.b32 [address], 0x44332211;"
     "cp.async.ca.shared.global [a], [address], 4, 2; cp.async.wait_all; ld.shared.b32 d, [a];",
     0x2211},
    {"mad.lo.s32 a, t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 d, a;", 0x00190011,
     5},
};

TEST(Instructions, FollowTheManual) {
  for (const auto& [code, expected, thread] : kCases) {
    const Gpu gpu;
    const CUdeviceptr out = allocate(64 * sizeof(uint32_t));
    const CUresult result = run_code(code, 64, out);
    EXPECT_EQ(result, CUDA_SUCCESS) << code;
    if (result == CUDA_SUCCESS) {
      EXPECT_EQ(download<uint32_t>(out, 64)[thread], expected) << code;
    }
  }
}

TEST(Instructions, ThatAreUnknownRejectTheKernelEvenIfUnreachable) {
  for (const auto& [code, cause] :
       {std::pair{"ret; discard.global.L2 [tile], 128;", "unknown instruction"},
        std::pair{"add.sat.s32 d, t, t;", "unknown modifier .sat"},
        std::pair{"add.s32 d, t, t, t;", "too many operands"},
        std::pair{"mov.u32 d, %clock;", "unknown name '%clock'"},
        std::pair{"mul.f32 d, a, b;", "may fuse"}, std::pair{"add.f32 d, a, b;", "may fuse"}}) {
    const Gpu gpu;
    EXPECT_EQ(run_code(code, 1, allocate(4)), CUDA_ERROR_INVALID_PTX) << code;
    EXPECT_THAT(graft_sim_last_fault(), testing::HasSubstr(cause));
    EXPECT_THAT(graft_sim_last_fault(), testing::HasSubstr("PTX line 14"));
  }
}

}  // namespace
}  // namespace graft::sim
