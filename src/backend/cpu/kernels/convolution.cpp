#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/pieces.h"

namespace graft::cpu::GRAFT_ISA {

void convolve(const ConvTask& task) {
  for_each_piece(task.num_channels, [task](Piece piece) GRAFT_LAMBDA {
    F32 sum = task.bias == nullptr ? F32{} : piece.read(task.bias);
    for (int tap = 0; tap < task.width; ++tap) {
      sum = multiply_add(piece.read(task.taps + tap * task.tap_stride),
                         piece.read(task.inputs[tap]), sum);
    }
    piece.write(task.out, sum);
  });
  if (task.activation != nullptr) activate(*task.activation, task.out, nullptr, task.num_channels);
}

}  // namespace graft::cpu::GRAFT_ISA
