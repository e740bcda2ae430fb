// NCCL's arithmetic. Types and operations have the numbers of nccl.h.
#pragma once

#include <cstddef>
#include <vector>

namespace simgpu {

using Bytes = std::vector<char>;

enum ReduceOp : int { kSum, kProduct, kMaximum, kMinimum, kAverage, kBuiltInOps };

size_t item_size(int type);
bool can_reduce(int type);
// Multiplies each element by the one in `factor`.
Bytes scale(Bytes elements, const Bytes& factor, int type);
// Combines the ranks' elements in the order of the ranks, so that each rank gets the same bits.
Bytes reduce(std::vector<Bytes> ranks, int type, ReduceOp op);

}  // namespace simgpu
