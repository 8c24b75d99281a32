// The one header that a C operator includes. docs/c-operators.md describes it.
#pragma once

#ifndef FG_LANES
#define FG_LANES FG_LANES32
#endif
#include "foregrad.h"
#include "interface.h"

// Defines an operator: its schema, then any of `.meta`, `.pointwise`, `.kernel`, `.loops`, `.cuda` and `.derivatives`.
#define FG_OPERATOR(...) FG_NUMBERED_OPERATOR(__COUNTER__, __VA_ARGS__)

// Makes the call raise, and returns from the function that it is in.
#define FG_CHECK(condition, ...) \
    do { \
        if (FG_UNLIKELY(!(condition))) { \
            call->services->fail(call, __VA_ARGS__); \
            return; \
        } \
    } while (0)

// For meta functions.

// The dtype that torch would promote the tensor inputs to.
FG_INLINE fg_dtype fg_promote(fg_call *call) { return call->services->promote(call); }

// The result has the inputs' broadcast shape, and comes from the loop for `inputs`, to which they are converted.
FG_INLINE void fg_broadcast(fg_call *call, fg_dtype inputs, fg_dtype result) {
    call->services->broadcast(call, inputs, result);
}

// The kernel finds a contiguous tensor of this type in `call->results[index]`.
FG_INLINE void fg_result(fg_call *call, int index, fg_dtype dtype, int rank, const i64 *sizes) {
    call->services->result(call, index, dtype, rank, sizes);
}

// For kernels, outside of tasks.

// Replaces an input in `call->args` by a contiguous copy, unless it is contiguous.
FG_INLINE void fg_contiguous(fg_call *call, int index) { call->services->contiguous(call, index); }

// Shares the items from 0 to `count` among threads. `cost` is about how many elements one item touches.
FG_INLINE void fg_split(const fg_call *call, i64 count, i64 cost, fg_range task) {
    call->services->split(call, count, cost, task);
}

// For `.cuda` functions.

// FG_LAUNCH("kernel", (blocks, threads), a, b) stands for kernel<<<blocks, threads>>>(a, b) on torch's current stream.
// The loader finds the kernels' names by the text that this leaves in the binary.
#define FG_LAUNCH(kernel, grid, ...) \
    do { \
        fg_value fg_values[] = {FG_UNROLL(FG_VALUES(__VA_ARGS__))}; \
        call->services->launch(call, "\1FG_LAUNCH\1" kernel "\1" __FILE__ ":" FG_QUOTED(__LINE__), FG_GRID grid, \
                               sizeof fg_values / sizeof *fg_values, fg_values); \
    } while (0)

// Blocks or threads in several dimensions.
FG_INLINE fg_dim3 fg_dims(i64 x, i64 y, i64 z) { return (fg_dim3){x, y, z}; }

FG_INLINE fg_dim3 fg_same_dims(fg_dim3 dims) { return dims; }
FG_INLINE fg_dim3 fg_one_dim(i64 x) { return fg_dims(x, 1, 1); }
#define FG_DIMS(n) _Generic(n, fg_dim3: fg_same_dims, default: fg_one_dim)(n)
#define FG_GRID(blocks, threads, ...) (fg_grid){FG_DIMS(blocks), FG_DIMS(threads), __VA_ARGS__}

FG_INLINE fg_value fg_of_tensor(fg_tensor t) { return (fg_value){t.handle ? t.dtype : FG_any, .data = t.data}; }
FG_INLINE fg_value fg_of_pointer(const fg_tensor *tensor) { return fg_of_tensor(*tensor); }
FG_INLINE fg_value fg_of_number(f64 number) { return (fg_value){FG_NUMBER, .number = number}; }
FG_INLINE fg_value fg_of_integer(i64 integer) { return (fg_value){FG_INTEGER, .integer = integer}; }
#define FG_VALUE(x) \
    _Generic(x, fg_tensor: fg_of_tensor, fg_tensor *: fg_of_pointer, const fg_tensor *: fg_of_pointer, \
             f32: fg_of_number, f64: fg_of_number, default: fg_of_integer)(x)

// A macro cannot call itself, so each scan of FG_UNROLL's argument takes one more value.
#define FG_VALUES(x, ...) FG_VALUE(x), __VA_OPT__(FG_NEXT_VALUES FG_PARENTHESES(__VA_ARGS__))
#define FG_NEXT_VALUES() FG_VALUES
#define FG_PARENTHESES ()
#define FG_UNROLL(...) FG_SCAN8(FG_SCAN8(FG_SCAN8(FG_SCAN8(__VA_ARGS__))))
#define FG_SCAN8(...) FG_SCAN(FG_SCAN(FG_SCAN(FG_SCAN(FG_SCAN(FG_SCAN(FG_SCAN(__VA_ARGS__)))))))
#define FG_SCAN(...) __VA_ARGS__
#define FG_QUOTED(number) FG_QUOTE(number)
#define FG_QUOTE(number) #number

// Loops.

typedef u8 fg_bool, fg_u8;
typedef i8 fg_i8;
typedef i16 fg_i16;
typedef i32 fg_i32;
typedef i64 fg_i64;
typedef u16 fg_f16, fg_bf16;
typedef f32 fg_f32;
typedef f64 fg_f64;
typedef void fg_any;

// Heads the loop of `name` for the dtype S. It computes `count` adjacent elements of `out` from those of each `in[k]`.
#define FG_LOOP(name, S) \
    static fg_loop name[FG_any + 1]; \
    static void fg_loop_##name##_##S(const fg_call *call, i64 count, fg_##S *out, const fg_##S *const *in); \
    __attribute__((constructor)) static void fg_list_##name##_##S(void) { \
        name[FG_##S] = (fg_loop)fg_loop_##name##_##S; \
    } \
    static void fg_loop_##name##_##S(const fg_call *call, i64 count, fg_##S *out, const fg_##S *const *in)

// Steps through a loop's elements. The vector that starts at `i` has `n` of them.
#define FG_VECTORS(i, n) FG_VECTORS_OF(i, n, out, in[0])

// Prefetching the result and one input saves a tenth of the time on large broadcast operands.
#define FG_VECTORS_OF(i, n, result, input) \
    for (i64 i = 0, n; (n = count - i < FG_LANES ? count - i : FG_LANES) > 0; \
         i += FG_LANES, __builtin_prefetch(result + i + 512), __builtin_prefetch(input + i + 512))

// These expand F(S, V) for each dtype S of a family, where V is the type that S is computed in.
#define FG_FLOATS(F) F(f16, f32) F(bf16, f32) F(f32, f32) F(f64, f64)
#define FG_INTEGERS(F) F(u8, i32) F(i8, i32) F(i16, i32) F(i32, i32) F(i64, i64)

// The library's operators, last first. It is weak so that all of the library's files share it.
__attribute__((weak)) fg_operator *fg_operators;

// The dispatcher gives a kernel no context, so each operator needs entry points of its own.
#define FG_NUMBERED_OPERATOR(number, ...) FG_DEFINE_OPERATOR(number, __VA_ARGS__)
#define FG_DEFINE_OPERATOR(number, ...) \
    static fg_operator fg_operator_##number; \
    static void fg_boxed_##number(u64 *stack, u64 arguments, u64 returns) { \
        fg_operator_##number.run(&fg_operator_##number, stack, 0); \
    } \
    static void fg_boxed_cuda_##number(u64 *stack, u64 arguments, u64 returns) { \
        fg_operator_##number.run(&fg_operator_##number, stack, 1); \
    } \
    __attribute__((constructor)) static void fg_list_##number(void) { \
        fg_operator_##number.next = fg_operators; \
        fg_operators = &fg_operator_##number; \
    } \
    static fg_operator fg_operator_##number = { \
        .boxed = fg_boxed_##number, .boxed_cuda = fg_boxed_cuda_##number, .file = __FILE__, .line = __LINE__, \
        .schema = __VA_ARGS__}
