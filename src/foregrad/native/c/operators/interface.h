// What an author's library and the runtime in runtime.c share. Neither links to the other, nor to torch.
#pragma once

#define FG_MAX_ARGUMENTS 32
#define FG_MAX_RESULTS 8
#define FG_MAX_RANK 64

// In the order of promotion. FG_any stands for "each input as it is".
typedef enum { FG_bool, FG_u8, FG_i8, FG_i16, FG_i32, FG_i64, FG_f16, FG_bf16, FG_f32, FG_f64, FG_any } fg_dtype;

typedef struct {
    void *data;                        // null in a meta function
    const long long *sizes, *strides;  // strides count elements
    long long numel;
    int rank;
    fg_dtype dtype;
    void *handle;  // null if a `Tensor?` is None
} fg_tensor;

typedef union {
    fg_tensor tensor;
    long long integer;  // `int` and `bool`
    double number;      // `float`
    struct { long long *items, length; } list;  // `int[]`
} fg_argument;

typedef struct { long long x, y, z; } fg_dim3;
typedef struct { fg_dim3 blocks, threads; long long shared_bytes; } fg_grid;

// An argument of a CUDA kernel. The kind of a tensor is its dtype, and FG_any if it is None.
enum { FG_INTEGER = FG_any + 1, FG_NUMBER };
typedef struct { int kind; union { const void *data; long long integer; double number; }; } fg_value;

typedef struct fg_call fg_call;
typedef void (*fg_loop)(const fg_call *call, long long count, void *out, const void *const *in);
typedef void (*fg_range)(const fg_call *call, long long begin, long long end);

typedef struct {
    fg_dtype (*promote)(fg_call *call);
    void (*broadcast)(fg_call *call, fg_dtype inputs, fg_dtype result);
    void (*result)(fg_call *call, int index, fg_dtype dtype, int rank, const long long *sizes);
    void (*contiguous)(fg_call *call, int index);
    void (*split)(const fg_call *call, long long count, long long cost, fg_range task);
    void (*launch)(fg_call *call, const char *site, fg_grid grid, int count, const fg_value *values);
    void (*fail)(const fg_call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
} fg_services;

struct fg_call {
    const fg_services *services;
    fg_argument args[FG_MAX_ARGUMENTS];  // in the schema's order
    fg_tensor results[FG_MAX_RESULTS];
};

typedef void (*fg_boxed)(unsigned long long *stack, unsigned long long arguments, unsigned long long returns);

// `_Operator` in toolkit/boxed.py.
typedef struct fg_operator {
    const char *schema;
    void (*meta)(fg_call *call);
    void (*kernel)(fg_call *call);
    void (*cuda)(fg_call *call);
    const fg_loop *loops;  // by dtype
    int pointwise;
    const char *derivatives;

    const char *file;
    int line;
    fg_boxed boxed, boxed_cuda;
    struct fg_operator *next;

    // The loader fills these in from the schema.
    void (*run)(const struct fg_operator *op, unsigned long long *stack, int on_gpu);
    // `Launcher` in toolkit/launches.py. It sets `*problem` to null if all went well.
    void (*launch)(const char *site, const char *kinds, const long long *words, const char **problem);
    const char *name;
    const char *kinds;  // a letter for each argument
    int result_count, returns_results;
    int homes[FG_MAX_RESULTS];  // the argument that each result is written to, or -1
} fg_operator;
