// The one header that a C operator includes. docs/c-operators.md describes it.
#pragma once

#ifndef FG_LANES
#define FG_LANES FG_LANES32
#endif
#include "foregrad.h"
#include "interface.h"

// Defines an operator: its schema, then any of `.meta`, `.kernel`, `.loops` and `.derivatives`.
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

// The dispatcher gives a kernel no context, so each operator needs an entry point of its own.
#define FG_NUMBERED_OPERATOR(number, ...) FG_DEFINE_OPERATOR(number, __VA_ARGS__)
#define FG_DEFINE_OPERATOR(number, ...) \
    static fg_operator fg_operator_##number; \
    static void fg_boxed_##number(u64 *stack, u64 arguments, u64 returns) { \
        fg_operator_##number.run(&fg_operator_##number, stack); \
    } \
    __attribute__((constructor)) static void fg_list_##number(void) { \
        fg_operator_##number.next = fg_operators; \
        fg_operators = &fg_operator_##number; \
    } \
    static fg_operator fg_operator_##number = { \
        .boxed = fg_boxed_##number, .file = __FILE__, .line = __LINE__, .schema = __VA_ARGS__}
