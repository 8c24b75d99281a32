// my_add on a GPU, with no CUDA toolkit. The kernel is in my_add.cu.
#include "foregrad_op.h"

// The operator is pointwise, so the inputs arrive with the result's shape, dtype and layout.
static void add_cuda(fg_call *call) {
    fg_argument *args = call->args;
    fg_tensor out = call->results[0];
    i64 blocks = (out.numel + 255) / 256;
    FG_LAUNCH("add<scalar_t>", (blocks, 256), args[0].tensor, args[1].tensor, args[2].number, out, out.numel);
}

FG_OPERATOR("my_add(Tensor self, Tensor other, *, float alpha=1) -> Tensor", .pointwise = 1, .cuda = add_cuda,
            .derivatives = "self: grad; other: alpha * grad");
FG_OPERATOR("my_add.out(Tensor self, Tensor other, *, float alpha=1, Tensor(a!) out) -> Tensor(a!)", .pointwise = 1,
            .cuda = add_cuda);
FG_OPERATOR("my_add_(Tensor(a!) self, Tensor other, *, float alpha=1) -> Tensor(a!)", .pointwise = 1, .cuda = add_cuda);
