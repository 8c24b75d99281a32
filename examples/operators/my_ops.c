// my_add and my_relu, forward and backward. Broadcasting, promotion, strides and threads are the iterator's work.
#include "foregrad_op.h"

// S is the dtype in memory, and V the type that it is computed in.
#define ADD(S, V) \
    FG_LOOP(add_loops, S) { \
        v##V alpha = splat_##V(call->args[2].number); \
        FG_VECTORS(i, n) { \
            v##V a = load_##S(in[0] + i, 1, n), b = load_##S(in[1] + i, 1, n); \
            store_##S(out + i, 1, n, add_##V(a, mul_##V(alpha, b))); \
        } \
    }
FG_FLOATS(ADD)

FG_OPERATOR("my_add(Tensor self, Tensor other, *, float alpha=1) -> Tensor", .loops = add_loops,
            .derivatives = "self: grad; other: alpha * grad");
FG_OPERATOR("my_add.out(Tensor self, Tensor other, *, float alpha=1, Tensor(a!) out) -> Tensor(a!)",
            .loops = add_loops);
FG_OPERATOR("my_add_(Tensor(a!) self, Tensor other, *, float alpha=1) -> Tensor(a!)", .loops = add_loops);

#define RELU(S, V) \
    FG_LOOP(relu_loops, S) { \
        FG_VECTORS(i, n) store_##S(out + i, 1, n, maximum_##V(splat_##V(0), load_##S(in[0] + i, 1, n))); \
    } \
    FG_LOOP(relu_backward_loops, S) { \
        FG_VECTORS(i, n) { \
            v##V zero = splat_##V(0), grad = load_##S(in[0] + i, 1, n), output = load_##S(in[1] + i, 1, n); \
            store_##S(out + i, 1, n, where_##V(le_##V(output, zero), zero, grad)); \
        } \
    }
FG_FLOATS(RELU)

FG_OPERATOR("my_relu(Tensor self) -> Tensor", .loops = relu_loops,
            .derivatives = "self: my_relu_backward(grad, result)");

// The backward has derivatives too, so my_relu can be differentiated any number of times.
FG_OPERATOR("my_relu_backward(Tensor grad_output, Tensor output) -> Tensor", .loops = relu_backward_loops,
            .derivatives = "grad_output: my_relu_backward(grad, output); output: aten.zeros_like(output)");
